// Package ledger defines Entry, one row of the cost ledger, with its additive Counts and its binary encoding. The
// pipeline creates entries, and package rollup aggregates them. An entry contains no message content.
package ledger

import (
	"slices"

	"github.com/secateur/secateur/internal/wire"
)

// The values of Entry.Group. The group is empty for a session that started with neither `observe` nor `holdout` set.
const (
	GroupObserved = "observed"
	GroupControl  = "control"
	GroupTreated  = "treated"
)

// Entry is the ledger row of one request or outcome, or the sum of several rows.
type Entry struct {
	// Session is empty in a log record, because the record's subject identifies the session. RootSession is the main
	// session of a sub-agent session.
	Session, RootSession string
	Tenant, Model        string
	// Holdout is the holdout fraction that applied when the session was assigned to GroupControl or GroupTreated.
	Group           string
	HoldoutFraction float64
	// FirstRequestMs and LastRequestMs are the Unix timestamps of the earliest and the latest request.
	FirstRequestMs, LastRequestMs int64
	// Branch, Round and Reason describe the last request. Round is the number of the latest active round, or 0 if there
	// is none.
	Branch, Round uint64
	Reason        wire.Reason
	// DisabledCapabilities lists the capabilities that the session disabled during this entry's requests.
	DisabledCapabilities []string
	Counts
}

// Counts holds the additive fields of an Entry. Costs cover input only, in US dollars.
type Counts struct {
	// RequestCount counts the requests with reported usage. The cost and token fields cover only these requests.
	RequestCount int64
	// MissingUsageCount is 1 in the entry of a request, and -1 in the entry of the request's usage or failure.
	MissingUsageCount int64
	// UnknownPriceCount is the part of RequestCount that was priced at the model table's default price.
	UnknownPriceCount  int64
	Cost, BaselineCost float64
	// PredictedCost is the cost that an observed request would have had under the configured mode.
	PredictedCost float64

	// PromptTokens includes ReadTokens and WriteTokens. WriteTokens includes LongWriteTokens.
	PromptTokens, ReadTokens, WriteTokens, LongWriteTokens, OutputTokens int64
	// BaselineTokens and PredictedTokens are the prompt sizes behind BaselineCost and PredictedCost.
	BaselineTokens, PredictedTokens int64

	RoundCount, TurnCount, RepeatedCallCount, RecallCount, CompactionCount int64
	// ErrorCount counts failed requests, DegradedCount requests that were sent without the pool, and RecoveredCount
	// requests that succeeded through a fallback after a rejection.
	ErrorCount, DegradedCount, RecoveredCount int64
}

// ComputeSaving returns BaselineCost minus Cost. The result is negative if Secateur increased the cost.
func (c *Counts) ComputeSaving() float64 { return c.BaselineCost - c.Cost }

// listIntegerFields returns the integer fields in their stored order. Adding a field here or in listCostFields requires
// a new formatVersion.
func (c *Counts) listIntegerFields() [18]*int64 {
	return [...]*int64{
		&c.RequestCount, &c.MissingUsageCount, &c.UnknownPriceCount,
		&c.PromptTokens, &c.ReadTokens, &c.WriteTokens, &c.LongWriteTokens, &c.OutputTokens, &c.BaselineTokens, &c.PredictedTokens,
		&c.RoundCount, &c.TurnCount, &c.RepeatedCallCount, &c.RecallCount, &c.CompactionCount, &c.ErrorCount, &c.DegradedCount, &c.RecoveredCount,
	}
}

func (c *Counts) listCostFields() [3]*float64 {
	return [...]*float64{&c.Cost, &c.BaselineCost, &c.PredictedCost}
}

// Add adds each field of addend to the same field of c.
func (c *Counts) Add(addend *Counts) {
	integerFields, costFields := addend.listIntegerFields(), addend.listCostFields()
	for i, sum := range c.listIntegerFields() {
		*sum += *integerFields[i]
	}
	for i, sum := range c.listCostFields() {
		*sum += *costFields[i]
	}
}

// Merge adds source, an entry of the same session, to e.
func (e *Entry) Merge(source *Entry) {
	e.Add(&source.Counts)
	// The reason of a backfilled request does not explain why the session is unpruned, so any other reason takes
	// precedence.
	hasNewerReason := source.LastRequestMs >= e.LastRequestMs && source.Reason != wire.ReasonBackfill
	if hasNewerReason || e.Reason == wire.ReasonBackfill {
		e.Branch, e.Round, e.Reason = source.Branch, source.Round, source.Reason
	}
	e.FirstRequestMs, e.LastRequestMs = min(e.FirstRequestMs, source.FirstRequestMs), max(e.LastRequestMs, source.LastRequestMs)
	for _, capability := range source.DisabledCapabilities {
		if !slices.Contains(e.DisabledCapabilities, capability) {
			e.DisabledCapabilities = append(slices.Clip(e.DisabledCapabilities), capability)
		}
	}
}
