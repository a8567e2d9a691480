// Package checker verifies the invariants of a fault-injection run. A [Run] holds the observations: the [Call] values
// of each [Session], the stored logs, the injected faults and the losses that the product reported. [Run.Check] returns
// the [Figures] of the run and each [Violation] of a [Rule].
package checker

import (
	"fmt"
	"time"

	"github.com/secateur/secateur/internal/wire"
)

// MinCallGap is the minimum time between two calls of a session, so that a millisecond timestamp in the log identifies
// one call.
const MinCallGap = 2 * time.Millisecond

// BucketStream is the Stream of a DataFault that deleted the snapshot bucket, and the Kind of its LossReport.
const BucketStream = "bucket"

// Run holds all observations of one fault-injection run.
type Run struct {
	// CacheTTL is the time for which the proxies consider a prompt cache warm.
	CacheTTL time.Duration
	Sessions []*Session
	// DataFaults are in chronological order.
	DataFaults []DataFault
	// KillTimes are the times at which a node was killed, possibly during a write.
	KillTimes      []time.Time
	LossReports    []LossReport
	ReplayProblems []ReplayProblem
}

// DataFault is a fault that may have destroyed data that Stream stored since its previous DataFault.
type DataFault struct {
	Stream     string
	InjectedAt time.Time
}

// LossReport is a data loss as the product logs it. ReportedAt has a resolution of one second.
type LossReport struct {
	Kind       string    `json:"kind"`
	SessionID  string    `json:"session"`
	Stream     string    `json:"stream"`
	Detail     string    `json:"detail"`
	ReportedAt time.Time `json:"time"`
}

// ReplayProblem is a problem that a replayer reported for a session.
type ReplayProblem struct{ SessionID, Detail string }

// Session holds the observations of one session.
type Session struct {
	ID string
	// Route is the name of the provider API that the session uses. IsAuto is true in mode auto, whose rounds may
	// invalidate a warm cache.
	Route  string
	IsAuto bool
	// Calls are in chronological order and do not overlap.
	Calls []*Call

	// LogStream stores the session's log, and BlobStream its totals. Commits and Rounds come from replaying the log
	// from its start.
	LogStream, BlobStream string
	Commits               []Commit
	Rounds                []Round
	// ReplayError is the error that ended the replay before the end of the log, or "".
	ReplayError string
	Events      []Event
	// ClearingTimes are the timestamps of server-side clearing events that have no round in the log, such as after a
	// data loss.
	ClearingTimes []time.Time
	// MissingBodyCount is the number of messages that the log references and whose bodies cannot be read.
	MissingBodyCount int
	// LedgerEntries are the per-request entries, and LedgerTotal is the total that the ledger reports for the session.
	LedgerEntries []LedgerEntry
	LedgerTotal   Usage

	// LiveViews has each conversation's edits from the workers that served the run. ReplayedViews has the edits from a
	// new worker after the bucket was deleted and rebuilt, or is nil.
	LiveViews, ReplayedViews []Edits
}

// Edit identifies a message that was modified before it reached the provider.
type Edit struct {
	Index  int
	Digest wire.Digest
}

// Edits is a list sorted by Index.
type Edits []Edit

func (edits Edits) listIndexes() (indexes []int) {
	for _, edit := range edits {
		indexes = append(indexes, edit.Index)
	}
	return indexes
}

// Call is one model request, as observed by the agent and the provider.
type Call struct {
	Kind           string
	ConversationID int
	// History has the message digests without the cache breakpoint, which the proxy also removes before it calls the
	// pool.
	History            []wire.Digest
	StartTime, EndTime time.Time
	// ProxyPID identifies the proxy process that served the call.
	ProxyPID int
	Reason   wire.Reason
	// AttemptCount is the number of request bodies that reached the provider, and Edits are the edits in the last body.
	AttemptCount int
	Edits        Edits
	IsAccepted   bool
	// Capabilities lists the capabilities used in the last attempt, and BilledUsage is the provider's charge for that
	// attempt.
	Capabilities []string
	BilledUsage  Usage
	// Failure describes any error except one that the test injected at the provider.
	Failure string
}

// IsDegraded reports whether the proxy served the call without a response from the pool.
func (c *Call) IsDegraded() bool { return c.Reason == "degraded" }

func (c *Call) String() string {
	return fmt.Sprintf("%s %s of conversation %d, %d messages, proxy %d: %s in %s, edits %v, %d attempts, accepted %t %s", c.StartTime.Format("04:05.000"),
		c.Kind, c.ConversationID, len(c.History), c.ProxyPID, c.Reason, c.EndTime.Sub(c.StartTime).Round(time.Millisecond), c.Edits.listIndexes(), c.AttemptCount, c.IsAccepted, c.Failure)
}

// containsTime reports whether timestamp, which a proxy assigned to a request, is within the call, at millisecond
// resolution.
func (c *Call) containsTime(timestamp time.Time) bool {
	return timestamp.UnixMilli() >= c.StartTime.UnixMilli() && timestamp.UnixMilli() <= c.EndTime.UnixMilli()
}

// Commit is a branch's state after a request.
type Commit struct {
	RequestedAt, StoredAt time.Time
	Branch                uint64
	Reason                wire.Reason
	// HistoryDigest is the result of CombineDigests for the branch's messages.
	HistoryDigest wire.Digest
	// EditedIndexes holds the indexes of the messages with a replacement, in ascending order.
	EditedIndexes []int
	// DisabledCapabilities lists the capabilities that the session has disabled.
	DisabledCapabilities []wire.DisabledCapability
}

// Round is a pruning round that is committed in the log.
type Round struct {
	Epoch    int64
	Number   uint64
	StoredAt time.Time
}

// Event is a stored audit event.
type Event struct {
	Epoch      int64
	Round      uint64
	IsRollback bool
	Branch     uint64
}

// CombineDigests hashes a list of digests into one order-dependent digest. The multiplier is the 64-bit golden ratio
// constant.
func CombineDigests(digests []wire.Digest) (combinedDigest wire.Digest) {
	for _, digest := range digests {
		combinedDigest = combinedDigest*0x9e3779b97f4a7c15 + digest
	}
	return combinedDigest
}
