package checker

import (
	"slices"
	"time"
)

func (r LossReport) isReportedSince(startTime time.Time) bool {
	return !r.ReportedAt.Before(startTime.Truncate(time.Second))
}

// findFaultAfter returns the first DataFault of stream after startTime, and the time of the stream's next fault, which
// is zero if there is none.
func (rc *runChecker) findFaultAfter(stream string, startTime time.Time) (fault DataFault, nextFaultTime time.Time, found bool) {
	for _, dataFault := range rc.DataFaults {
		switch {
		case dataFault.Stream != stream || !dataFault.InjectedAt.After(startTime):
		case found:
			return fault, dataFault.InjectedAt, true
		default:
			fault, found = dataFault, true
		}
	}
	return fault, time.Time{}, found
}

// findTruncation is findFaultAfter for a fault that can have destroyed data written between startTime and endTime. A
// fault truncates the log, so the log must have no commit that was stored between endTime and the fault.
func (rc *runChecker) findTruncation(startTime, endTime time.Time) (fault DataFault, nextFaultTime time.Time, found bool) {
	fault, nextFaultTime, found = rc.findFaultAfter(rc.LogStream, startTime)
	return fault, nextFaultTime, found && !slices.ContainsFunc(rc.Commits, func(commit Commit) bool {
		return commit.StoredAt.After(endTime) && commit.StoredAt.Before(fault.InjectedAt)
	})
}

// hasSessionReport reports whether the product has reported a loss of this kind for the current session since
// startTime.
func (rc *runChecker) hasSessionReport(kind string, startTime time.Time) bool {
	return slices.ContainsFunc(rc.LossReports, func(report LossReport) bool {
		return report.Kind == kind && report.SessionID == rc.ID && report.isReportedSince(startTime)
	})
}

// hasStreamReport reports whether the product has reported a loss for the entire stream of fault, between fault and
// nextFaultTime.
func (rc *runChecker) hasStreamReport(fault DataFault, nextFaultTime time.Time) bool {
	return slices.ContainsFunc(rc.LossReports, func(report LossReport) bool {
		isAboutStream := report.SessionID == "" && (report.Stream == fault.Stream || report.Kind == fault.Stream)
		return isAboutStream && report.isReportedSince(fault.InjectedAt) && (nextFaultTime.IsZero() || report.ReportedAt.Before(nextFaultTime))
	})
}

func (rc *runChecker) hasReportedLossBetween(startTime, endTime time.Time) bool {
	fault, nextFaultTime, found := rc.findFaultAfter(rc.LogStream, startTime)
	return found && fault.InjectedAt.Before(endTime) && (rc.hasSessionReport("records", fault.InjectedAt) || rc.hasStreamReport(fault, nextFaultTime))
}

// checkLoss classifies missing data that was stored between startTime and endTime. The loss is a violation unless a
// disk fault explains it and the product has reported it.
func (rc *runChecker) checkLoss(dataKind string, startTime, endTime time.Time, describeLoss func() string) {
	switch fault, nextFaultTime, found := rc.findTruncation(startTime, endTime); {
	case !found:
		rc.reportViolation(RuleNoDataLoss, "data loss without a disk fault: %s", describeLoss())
	case rc.hasSessionReport("records", fault.InjectedAt):
		rc.Counts["lost "+dataKind+", reported by session"]++
	case rc.hasStreamReport(fault, nextFaultTime):
		rc.Counts["lost "+dataKind+", reported by stream only"]++
	default:
		rc.reportViolation(RuleLossReported, "unreported data loss after the fault at %s: %s", fault.InjectedAt.Format("04:05.000"), describeLoss())
	}
}

func (rc *runChecker) checkBodies() {
	switch {
	case rc.MissingBodyCount == 0:
	case rc.hasSessionReport("bodies", time.Time{}):
		rc.Counts["lost bodies, reported by session"] += rc.MissingBodyCount
	default:
		rc.reportViolation(RuleLossReported, "unreported data loss: %d message bodies cannot be read", rc.MissingBodyCount)
	}
}

// checkReports requires a report for each deletion of the bucket, and no report for a stream without a DataFault. The
// exception is a torn write, reported within 30 seconds after a node was killed.
func (rc *runChecker) checkReports() {
	for _, dataFault := range rc.DataFaults {
		if dataFault.Stream != BucketStream {
			continue
		}
		if fault, nextFaultTime, _ := rc.findFaultAfter(BucketStream, dataFault.InjectedAt.Add(-1)); rc.hasStreamReport(fault, nextFaultTime) {
			rc.Counts["lost buckets, reported"]++
		} else {
			rc.reportViolation(RuleLossReported, "unreported data loss: the bucket was deleted at %s", dataFault.InjectedAt.Format("04:05.000"))
		}
	}
	for _, report := range rc.LossReports {
		isEarlierStreamFault := func(dataFault DataFault) bool {
			return dataFault.Stream == report.Stream && dataFault.InjectedAt.Before(report.ReportedAt.Add(time.Second))
		}
		explainsTornWrite := func(killTime time.Time) bool {
			return report.Kind == "file" && report.isReportedSince(killTime) && report.ReportedAt.Sub(killTime) < 30*time.Second
		}
		switch {
		case report.Kind == BucketStream || slices.ContainsFunc(rc.DataFaults, isEarlierStreamFault):
		case slices.ContainsFunc(rc.KillTimes, explainsTornWrite):
			rc.Counts["reports of a torn write after a kill"]++
		default:
			rc.reportViolation(RuleNoDataLoss, "loss report %+v has no corresponding disk fault", report)
		}
	}
}
