package pipeline

import (
	"cmp"
	"slices"

	"github.com/zeebo/xxh3"

	"github.com/secateur/secateur/internal/ledger"
	"github.com/secateur/secateur/internal/wire"
)

// maxModelRequests bounds the requests whose usage can still be recorded. An older request stays counted as missing.
const maxModelRequests = 32

// modelRequest holds the data that the ledger needs when a request's outcome arrives.
type modelRequest struct {
	_msgpack struct{} `msgpack:",as_array"` //nolint:unused // read by msgpack
	// IDHash is a hash of the request's ID, or 0 if the request has no ID.
	IDHash, Revision, BranchID, RoundNumber uint64
	TimestampMs                             int64
	Reason                                  wire.Reason
	// RecalledChars is the size that recall results added to the history.
	RecalledChars int64
	Flags         requestFlags
	// Pricing is nil in a record, where the session's pricing applies.
	Pricing *pricing
}

type requestFlags uint8

const (
	// flagLongTTLRequested and flagLongTTLSent give the TTL of cache writes when the provider does not report writes by
	// TTL.
	flagLongTTLRequested requestFlags = 1 << iota
	flagLongTTLSent
	// flagRecallOnly identifies a request that would not exist without Secateur.
	flagRecallOnly
	// flagUsageRecorded identifies a backfill request that is retained after its outcome, because a gateway may resend
	// both.
	flagUsageRecorded
)

// modelRequests is the ledger's part of a session: the requests that await their usage.
type modelRequests struct {
	// Pricing is the pricing of the latest request.
	Pricing  *pricing        `json:"tariff,omitempty"`
	Requests []*modelRequest `json:"tickets,omitempty"`
}

// requestChange is a record's change to modelRequests.
type requestChange struct {
	// RemovedRevision identifies a request to remove. RetainedRevision identifies a request to retain with
	// flagUsageRecorded.
	RemovedRevision  uint64        `json:"closes,omitempty"`
	RetainedRevision uint64        `json:"keeps,omitempty"`
	Pricing          *pricing      `json:"tariff,omitempty"`
	NewRequest       *modelRequest `json:"opens,omitempty"`
}

func (m *modelRequests) applyRequestChange(change *requestChange) {
	if revision := cmp.Or(change.RemovedRevision, change.RetainedRevision); revision != 0 {
		m.completeRequest(revision, change.RetainedRevision != 0)
	}
	if m.Pricing = cmp.Or(change.Pricing, m.Pricing); change.NewRequest != nil {
		newRequest := *change.NewRequest
		newRequest.Pricing = m.Pricing
		m.Requests = appendLatest(m.Requests, &newRequest, maxModelRequests)
	}
}

func (m *modelRequests) completeRequest(revision uint64, shouldRetain bool) {
	if i := slices.IndexFunc(m.Requests, func(trackedRequest *modelRequest) bool { return trackedRequest.Revision == revision }); i >= 0 {
		completedRequest := m.Requests[i]
		if m.Requests = slices.Concat(m.Requests[:i], m.Requests[i+1:]); shouldRetain {
			retainedRequest := *completedRequest
			retainedRequest.Flags |= flagUsageRecorded
			m.Requests = append(m.Requests, &retainedRequest)
		}
	}
}

// addRequestChange applies change and merges it into the current mutation. A mutation completes at most one request and
// then adds at most one.
func (tx *transaction) addRequestChange(change requestChange) {
	tx.applyMutation(mutation{RequestChange: &change})
	if earlierChange := tx.currentMutation.RequestChange; earlierChange != nil {
		change.RemovedRevision, change.RetainedRevision = earlierChange.RemovedRevision, earlierChange.RetainedRevision
	}
	tx.currentMutation.RequestChange = &change
}

func hashRequestID(id string) uint64 {
	if id == "" {
		return 0
	}
	return xxh3.HashString(id) | 1
}

func (m *modelRequests) findLatestRequest(isMatch func(*modelRequest) bool) *modelRequest {
	for _, trackedRequest := range slices.Backward(m.Requests) {
		if isMatch(trackedRequest) {
			return trackedRequest
		}
	}
	return nil
}

// recordRequest counts a request as missing until its outcome arrives.
func (tx *transaction) recordRequest(request *Request, previousSession *session, decision *requestDecision) {
	idHash, hasHistoryGrown := hashRequestID(decision.ID), tx.HistoryRevision == tx.revision
	isDuplicate := func(trackedRequest *modelRequest) bool {
		if trackedRequest.IDHash != idHash {
			return false
		}
		hasSameGatewayTimestamp := trackedRequest.TimestampMs == decision.TimestampMs && !decision.HasWorkerTimestamp
		isPendingOnBranch := trackedRequest.BranchID == tx.ID && trackedRequest.Flags&flagUsageRecorded == 0
		return hasSameGatewayTimestamp || isPendingOnBranch && !hasHistoryGrown
	}
	// A prompt that overflowed the context window is resent only if a round shortened it.
	isPruned := decision.Reason == wire.ReasonPruned && tx.session.Group != GroupObserved
	isUnsent := request.Wire.Branch != nil && request.Wire.Branch.Overflow != nil && !isPruned
	if isUnsent || idHash != 0 && tx.session.findLatestRequest(isDuplicate) != nil {
		return
	}
	trackedRequest := &modelRequest{IDHash: idHash, Revision: tx.revision, BranchID: tx.ID, TimestampMs: decision.TimestampMs, Reason: decision.Reason, RecalledChars: tx.recalledChars}
	if len(tx.Checkpoints) > 0 {
		trackedRequest.RoundNumber = tx.Checkpoints[len(tx.Checkpoints)-1].Number
	}
	if config := request.Settings; config.Model.SelectWritePrice(cmp.Or(config.CacheTTLMs, config.TTLMs)) > config.Model.WritePrice {
		if trackedRequest.Flags = flagLongTTLRequested; !tx.BreakpointPlan.hasAny(shortTTLSuffix) {
			trackedRequest.Flags |= flagLongTTLSent
		}
	}
	counts := tx.countAgentActivity(previousSession, hasHistoryGrown)
	if tx.isRecallOnlyReply() {
		trackedRequest.Flags |= flagRecallOnly
	}
	tx.addRequestChange(requestChange{NewRequest: trackedRequest, Pricing: tx.session.Pricing.detectChange(request)})
	counts.MissingUsageCount, counts.RoundCount = 1, boolToCount(isPruned)
	tx.addLedgerEntry(trackedRequest, tx.session.Pricing, counts)
}

func boolToCount(condition bool) int64 { return int64(selectFlag(condition, 1)) }

func (tx *transaction) addLedgerEntry(trackedRequest *modelRequest, requestPricing *pricing, counts ledger.Counts) *ledger.Entry {
	entry := ledger.Entry{
		RootSession: tx.session.RootSessionID, Tenant: requestPricing.Tenant, Model: requestPricing.Model, Group: string(tx.session.Group), HoldoutFraction: tx.session.HoldoutFraction,
		FirstRequestMs: trackedRequest.TimestampMs, LastRequestMs: trackedRequest.TimestampMs, Branch: trackedRequest.BranchID, Round: trackedRequest.RoundNumber, Reason: trackedRequest.Reason, Counts: counts,
	}
	if tx.session.Group == GroupObserved {
		entry.Reason = wire.ReasonObserved
	}
	tx.ledgerEntries = append(tx.ledgerEntries, entry)
	return &tx.ledgerEntries[len(tx.ledgerEntries)-1]
}

// findModelRequest returns the request that outcome refers to, or nil.
func (tx *transaction) findModelRequest(outcome *wire.Outcome, decision *requestDecision) *modelRequest {
	idHash := hashRequestID(outcome.ID)
	return tx.session.findLatestRequest(func(trackedRequest *modelRequest) bool {
		return idHash != 0 && trackedRequest.IDHash == idHash || trackedRequest.Revision == decision.Revision
	})
}

// recordFailure counts a request that the provider did not serve, at most once.
func (tx *transaction) recordFailure(outcome *wire.Outcome) {
	if trackedRequest := tx.findModelRequest(outcome, tx.findDecision(outcome.ID)); trackedRequest != nil && trackedRequest.Flags&flagUsageRecorded == 0 {
		tx.addRequestChange(requestChange{RemovedRevision: trackedRequest.Revision})
		tx.addLedgerEntry(trackedRequest, cmp.Or(trackedRequest.Pricing, &defaultPricing), ledger.Counts{MissingUsageCount: -1, ErrorCount: 1})
	}
}

// recordUsage adds a ledger entry for the usage that countUsage computed. previouslyDisabled lists the capabilities
// that were disabled before this outcome.
func (tx *transaction) recordUsage(outcome *wire.Outcome, decision *requestDecision, startedAtMs int64, previouslyDisabled []wire.DisabledCapability) {
	counts := ledger.Counts{MissingUsageCount: -1, RequestCount: 1, DegradedCount: boolToCount(decision.Reason == wire.ReasonBackfill)}
	trackedRequest := tx.findModelRequest(outcome, decision)
	switch {
	case trackedRequest == nil && outcome.Branch != nil && decision.Revision == 0, trackedRequest != nil && trackedRequest.Flags&flagUsageRecorded != 0:
		return // possibly a duplicate whose hash has already left CountedRequestHashes
	case trackedRequest == nil:
		// The request failed earlier, or a gateway that allows no branches sent it without the pool.
		counts.MissingUsageCount, counts.DegradedCount = 0, boolToCount(decision.Revision == 0)
		trackedRequest = &modelRequest{BranchID: tx.ID, TimestampMs: startedAtMs, Reason: cmp.Or(decision.Reason, wire.ReasonBackfill), Pricing: tx.session.Pricing}
	case counts.DegradedCount > 0:
		tx.addRequestChange(requestChange{RetainedRevision: trackedRequest.Revision})
	default:
		tx.addRequestChange(requestChange{RemovedRevision: trackedRequest.Revision})
	}
	if branchOutcome := outcome.Branch; branchOutcome != nil {
		hasAddedDropBlock := branchOutcome.DropBlock && !tx.DropBlock && counts.DegradedCount == 0
		counts.RecoveredCount = boolToCount(branchOutcome.IsRejected || hasAddedDropBlock)
	}
	requestPricing := cmp.Or(trackedRequest.Pricing, &defaultPricing)
	tx.computeCosts(trackedRequest, requestPricing, &counts)
	entry := tx.addLedgerEntry(trackedRequest, requestPricing, counts)
	for _, disabledCapability := range tx.session.listDisabledCapabilities() {
		if !slices.Contains(previouslyDisabled, disabledCapability) {
			entry.DisabledCapabilities = append(entry.DisabledCapabilities, string(disabledCapability.Capability))
		}
	}
}

// computeCosts sets the costs and token counts of a request in counts.
func (tx *transaction) computeCosts(trackedRequest *modelRequest, requestPricing *pricing, counts *ledger.Counts) {
	billedUsage, baselineUsage := tx.usage, tx.baselineUsage
	isBilledLongTTL := trackedRequest.Flags&flagLongTTLSent != 0
	switch tx.session.Group {
	case GroupObserved:
		isBilledLongTTL = trackedRequest.Flags&flagLongTTLRequested != 0
		counts.PredictedCost, counts.PredictedTokens = requestPricing.computeCost(tx.predictedUsage, trackedRequest.Flags&flagLongTTLSent != 0), clampTokens(tx.predictedUsage.PromptTokens)
	case GroupControl:
	default:
		if baselineUsage = subtractTokens(baselineUsage, tx.TokenEstimator.estimateTokens(trackedRequest.RecalledChars)); trackedRequest.Flags&flagRecallOnly != 0 {
			baselineUsage = new(wire.Usage)
		}
	}
	counts.Cost, counts.BaselineCost, counts.UnknownPriceCount = requestPricing.computeCost(billedUsage, isBilledLongTTL), requestPricing.computeCost(baselineUsage, trackedRequest.Flags&flagLongTTLRequested != 0), boolToCount(!requestPricing.IsKnown)
	counts.PromptTokens, counts.ReadTokens, counts.WriteTokens = clampTokens(billedUsage.PromptTokens), clampTokens(billedUsage.CacheReadTokens), clampTokens(billedUsage.CacheWriteTokens)
	counts.LongWriteTokens, counts.OutputTokens = clampTokens(countLongWriteTokens(billedUsage, isBilledLongTTL)), clampTokens(billedUsage.OutputTokens)
	counts.BaselineTokens = clampTokens(baselineUsage.PromptTokens)
}

// maxTokenCount prevents an invalid count from a gateway from overflowing the totals.
const maxTokenCount = 1 << 36

func clampTokens(tokens int64) int64 { return min(max(0, tokens), maxTokenCount) }

// subtractTokens returns usage with tokens removed from the middle of its prompt.
func subtractTokens(usage *wire.Usage, tokens int64) *wire.Usage {
	if tokens = min(tokens, usage.PromptTokens); tokens <= 0 {
		return usage
	}
	reducedUsage, readTokens := *usage, min(tokens, usage.CacheReadTokens)
	reducedUsage.PromptTokens, reducedUsage.CacheReadTokens = usage.PromptTokens-tokens, usage.CacheReadTokens-readTokens
	reducedUsage.CacheWriteTokens = max(0, usage.CacheWriteTokens-(tokens-readTokens))
	return &reducedUsage
}
