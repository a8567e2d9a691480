package checker

import (
	"math"
	"slices"
	"time"
)

// Usage is the token usage of a set of requests, with the cost of their input in dollars.
type Usage struct {
	RequestCount                                                         int64
	CostUSD                                                              float64
	PromptTokens, ReadTokens, WriteTokens, LongWriteTokens, OutputTokens int64
}

// LedgerEntry is the ledger's entry for the request that a proxy timestamped with RequestedAt.
type LedgerEntry struct {
	RequestedAt time.Time
	Usage
}

// costTolerance is the relative rounding error of a price that is stored in 32 bits.
const costTolerance = 1e-6

func (u *Usage) add(addend Usage) {
	*u = Usage{
		u.RequestCount + addend.RequestCount, u.CostUSD + addend.CostUSD,
		u.PromptTokens + addend.PromptTokens, u.ReadTokens + addend.ReadTokens, u.WriteTokens + addend.WriteTokens, u.LongWriteTokens + addend.LongWriteTokens, u.OutputTokens + addend.OutputTokens,
	}
}

func (u *Usage) equals(actual Usage) bool {
	isCostEqual := math.Abs(u.CostUSD-actual.CostUSD) <= costTolerance*u.CostUSD
	actual.CostUSD = u.CostUSD
	return isCostEqual && *u == actual
}

func (u *Usage) exceeds(limit Usage) bool {
	return u.RequestCount > limit.RequestCount || u.PromptTokens > limit.PromptTokens || u.CostUSD > limit.CostUSD*(1+costTolerance)
}

// checkLedger compares each ledger entry with the usage that the provider billed for its call, and the ledger's total
// with the sums of both.
func (rc *runChecker) checkLedger() {
	var billedTotal, entryTotal Usage
	hasEntry := make([]bool, len(rc.Calls))
	for _, entry := range rc.LedgerEntries {
		entryTotal.add(entry.Usage)
		switch callIndex := slices.IndexFunc(rc.Calls, func(call *Call) bool { return call.containsTime(entry.RequestedAt) }); {
		case callIndex < 0:
			rc.reportViolation(RuleLedger, "ledger entry %+v matches no call", entry)
		case hasEntry[callIndex]:
			rc.reportViolation(RuleLedger, "call %d has two ledger entries%s", callIndex, rc.formatRecentCalls(callIndex))
		case !rc.Calls[callIndex].BilledUsage.equals(entry.Usage):
			rc.reportViolation(RuleLedger, "call %d: billed usage %+v differs from ledger entry %+v%s", callIndex, rc.Calls[callIndex].BilledUsage, entry.Usage, rc.formatRecentCalls(callIndex))
			hasEntry[callIndex] = true
		default:
			rc.Counts[CountLedgerMatches]++
			hasEntry[callIndex] = true
		}
	}
	for callIndex, call := range rc.Calls {
		if billedTotal.add(call.BilledUsage); call.IsAccepted && !hasEntry[callIndex] {
			rc.Counts["ledger: missing, "+rc.classifyMissingEntry(call)]++
		}
	}
	switch {
	case rc.LedgerTotal.exceeds(billedTotal):
		rc.reportViolation(RuleLedger, "ledger total %+v exceeds the billed usage %+v", rc.LedgerTotal, billedTotal)
	case entryTotal.equals(rc.LedgerTotal):
	case rc.hasDataFaultSince(rc.Calls[0].StartTime):
		rc.Counts["ledger: totals that differ from their entries after a disk fault"]++
	default:
		rc.reportViolation(RuleLedger, "ledger total = %+v, expected the sum of the entries, %+v", rc.LedgerTotal, entryTotal)
	}
}

func (rc *runChecker) classifyMissingEntry(call *Call) string {
	switch {
	case len(rc.findCommits(call)) > 0:
		return "and shown as missing usage"
	case call.IsDegraded():
		return "of a degraded request that the log lacks"
	}
	return "of a lost response"
}

func (rc *runChecker) hasDataFaultSince(startTime time.Time) bool {
	return slices.ContainsFunc(rc.DataFaults, func(fault DataFault) bool {
		return (fault.Stream == rc.LogStream || fault.Stream == rc.BlobStream) && fault.InjectedAt.After(startTime)
	})
}
