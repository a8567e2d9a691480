package pipeline

import (
	"cmp"
	"reflect"
	"slices"

	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/wire"
)

// maxDecisions is the number of decisions kept per branch: enough to match an outcome to its request and to show an
// operator recent activity.
const maxDecisions = 8

// requestDecision records how a request was answered.
type requestDecision struct {
	ID          string          `json:"id,omitempty"`
	RequestHash uint64          `json:"hash,omitempty"`
	Revision    uint64          `json:"revision"`
	Version     uint64          `json:"version"`
	TimestampMs int64           `json:"at"`
	CacheTTLMs  int64           `json:"cacheTtl,omitempty"`
	ColdAtMs    int64           `json:"coldAt,omitempty"`
	Reason      wire.Reason     `json:"reason"`
	CharsBefore int64           `json:"before"`
	CharsAfter  int64           `json:"after"`
	Payback     *paybackMetrics `json:"payback,omitempty"`
	// Warnings holds the warnings in the answer.
	Warnings []string `json:"warnings,omitempty"`
	// HasWorkerTimestamp is true if TimestampMs comes from the worker's clock and must not be compared with gateway
	// timestamps.
	HasWorkerTimestamp bool `json:"byWorker,omitempty"`
	// IsOutcomePending is true if the request allowed branches and its outcome has not arrived.
	IsOutcomePending bool           `json:"awaited,omitempty"`
	Forecast         *cacheForecast `json:"forecast,omitempty"`
	// Conflicts is set when the conflicts differ from the branch's ReportedConflicts.
	Conflicts *settingsConflicts `json:"conflicts,omitempty"`
}

type settingsConflicts struct {
	_msgpack struct{} `msgpack:",as_array"` //nolint:unused // read by msgpack
	Warnings []string
}

func (s *session) decideRequest(originalRequest *Request) Step {
	request := s.applyModelConstraints(originalRequest)
	if branch := s.findRepeatedRequestBranch(request); branch != nil {
		return Step{Answer: s.buildAnswer(branch, request, branch.lastDecision())}
	}
	if s.isStaleRequest(request.Wire) {
		return Step{Rejection: s.newMismatchError(request.Wire, s.branches, "stale request: the session served this request or later requests after the request's revision")}
	}
	wireRequest, allowsBranches := request.Wire, request.Wire.Branch != nil
	hasNoChange := len(request.NewMessages) == 0 && (allowsBranches || request.KeepCount == len(s.findBranch(trunkID).Messages))
	if wireRequest.HasMore && hasNoChange {
		return Step{Answer: s.buildPageAnswer(request)}
	}
	tx := s.beginTransaction(request.NowMs, allowsBranches)
	if sessionConfig := wireRequest.Config; sessionConfig != nil && !s.hasSettings(sessionConfig) {
		tx.currentMutation.Settings, tx.session.Settings = sessionConfig, sessionConfig
	}
	if s.groupAssignment == (groupAssignment{}) && s.countMessages() == 0 {
		tx.assignGroup(request)
	}
	var deferredReplacements deferredChanges
	switch {
	case !allowsBranches:
		tx.selectBranch(trunkID, nil)
		tx.recordDelivery(request, s)
		tx.appendTrunkHistory(request)
	case wireRequest.HasMore:
		tx.bufferPage(request)
	default:
		if wireRequest.Outcome != nil && !wireRequest.Branch.IsBackfill && !s.isStaleOutcome(wireRequest.Outcome) {
			tx.recordOutcome(wireRequest.Outcome, request.NowMs)
			request = tx.session.applyModelConstraints(request)
		}
		route := tx.session.routeRequest(request)
		if !route.isContinuation && !s.StartedWithBranches && s.Epoch != 0 && wireRequest.Branch.LegacySession != "" {
			if request.FormerState == nil || request.FormerState.session.hasEditedContinuation(s, request) {
				return Step{NeedsFormerSession: true}
			}
		}
		deferredReplacements = tx.applyRoute(request, route)
	}
	if wireRequest.HasMore {
		tx.evictBranches(request)
		step := tx.buildStep()
		step.Answer = tx.session.buildPageAnswer(request)
		return step
	}
	return tx.completeRequestStep(request, s, deferredReplacements)
}

// hasSettings reports whether the session's stored settings equal config. The shallow comparison avoids reflection
// where it suffices.
func (s *session) hasSettings(config *wire.Config) bool {
	return s.Settings != nil && (*config == *s.Settings || reflect.DeepEqual(config, s.Settings))
}

// completeRequestStep decides the request on a branch that already has the request's history.
func (tx *transaction) completeRequestStep(request *Request, previousSession *session, deferredReplacements deferredChanges) Step {
	wireRequest := request.Wire
	if !request.isBackfill() {
		if !wireRequest.IsPeek {
			tx.rollBackServerClearing(request, cmp.Or(wireRequest.TimestampMs, request.NowMs))
		}
		tx.repairClockSkew(cmp.Or(wireRequest.TimestampMs, request.NowMs))
	}
	switch {
	case wireRequest.Branch != nil && wireRequest.Branch.AcceptedOnly && len(tx.UnsentRounds) > 0:
		tx.applyMutation(mutation{Rollback: tx.buildRollback(tx.findAcceptedView())}) // a peek, which commits no record
	case tx.session.findPassthroughReason(request) == "" && !request.isBackfill():
		tx.currentMutation.AgingChanges = tx.planPerTurnAging(request.Settings)
		tx.applyMutation(mutation{AgingChanges: tx.currentMutation.AgingChanges})
		tx.recordBrokenThinking(tx.currentMutation.AgingChanges, request.Settings)
	}
	if !request.isBackfill() {
		tx.restoreReferencedFiles(request, cmp.Or(wireRequest.TimestampMs, request.NowMs))
	}
	decision := tx.decideRound(request, deferredReplacements)
	answer := tx.session.buildAnswer(tx.branch, request, decision)
	if wireRequest.IsPeek {
		answer.Epoch, answer.Revision = previousSession.Epoch, previousSession.Revision
		return Step{Answer: answer}
	}
	tx.currentMutation.Decision = decision
	tx.applyMutation(mutation{Decision: decision})
	tx.recordRequest(request, previousSession, decision)
	tx.evictBranches(request)
	if request.isBackfill() {
		backfillOutcome, branchOutcome := *wireRequest.Outcome, *wireRequest.Outcome.Branch
		backfillOutcome.ID, backfillOutcome.Revision, backfillOutcome.Branch, branchOutcome.ID = decision.ID, decision.Revision, &branchOutcome, tx.ID
		branchOutcome.IsRejected = false // the rejected view may differ from the active view
		tx.recordOutcome(&backfillOutcome, request.NowMs)
		answer = tx.session.buildAnswer(tx.branch, request, decision)
	}
	step := tx.buildStep()
	step.Answer = answer
	return step
}

func (r *Request) isBackfill() bool { return r.Wire.Branch != nil && r.Wire.Branch.IsBackfill }

// findRepeatedRequestBranch returns the branch whose latest request equals request, if that answer is still valid, or
// nil.
func (s *session) findRepeatedRequestBranch(request *Request) *branch {
	if request.Wire.ID == "" || request.RequestHash == 0 {
		return nil
	}
	for _, branch := range s.branches {
		if lastDecision := branch.lastDecision(); lastDecision.RequestHash == request.RequestHash && lastDecision.Version == branch.EditsVersion && lastDecision.Revision >= branch.HistoryRevision {
			return branch
		}
	}
	return nil
}

// recordDelivery records the sent version and the outcome that a request without branches reports about earlier
// requests.
func (tx *transaction) recordDelivery(request *Request, previousSession *session) {
	attachedOutcome := request.Wire.Outcome
	if attachedOutcome != nil && previousSession.isStaleOutcome(attachedOutcome) {
		attachedOutcome = nil
	}
	isSameEpoch := request.Wire.Epoch == 0 || request.Wire.Epoch == tx.session.Epoch
	if isSameEpoch && (request.Wire.Version != nil || attachedOutcome == nil && !request.Wire.HasMore) {
		tx.recordSentVersion(request.Wire.Version)
	}
	if attachedOutcome != nil {
		tx.recordTrunkOutcome(attachedOutcome, request.NowMs)
	}
}

func (tx *transaction) decideRound(request *Request, deferredReplacements deferredChanges) *requestDecision {
	config := request.Settings
	decision := &requestDecision{
		ID: request.Wire.ID, RequestHash: request.RequestHash, Revision: tx.revision,
		TimestampMs: cmp.Or(request.Wire.TimestampMs, request.NowMs), CacheTTLMs: config.CacheTTLMs, CharsBefore: tx.countViewChars(config.DropsThinking),
		Warnings: settings.DescribeInvalidDurations(request.Wire), IsOutcomePending: request.Wire.Branch != nil, HasWorkerTimestamp: request.Wire.TimestampMs == 0,
	}
	if tx.HasSkewWarning {
		decision.Warnings = append(decision.Warnings, skewWarning)
	}
	conflictWarnings := config.DescribeConflicts()
	for _, disabledCapability := range tx.session.listDisabledCapabilities() {
		conflictWarnings = append(conflictWarnings, disabledCapability.Reason)
	}
	if !slices.Equal(conflictWarnings, tx.ReportedConflicts) {
		decision.Conflicts = &settingsConflicts{Warnings: conflictWarnings}
		for _, warning := range conflictWarnings {
			if !slices.Contains(tx.ReportedConflicts, warning) {
				decision.Warnings = append(decision.Warnings, warning)
			}
		}
	}
	estimate := tx.estimateCache(request, decision.TimestampMs)
	if decision.Reason = tx.session.findRoundSkipReason(request); decision.Reason == "" {
		if changes := tx.planRound(request, estimate, deferredReplacements, decision); len(changes) > 0 {
			decision.Reason = wire.ReasonPruned
			tx.runRound(changes, request, decision)
		}
	}
	decision.Version, decision.CharsAfter = tx.EditsVersion, tx.countViewChars(config.DropsThinking)
	tx.extendPrefixTTL(request, estimate, decision)
	decision.Forecast = tx.buildForecast(request, estimate, decision)
	// The cache state tracks the suffix after a long-TTL prefix. Before the first reply that suffix is empty.
	if estimate.breakpointPlan.hasAny(shortTTLSuffix) || estimate.breakpointPlan.hasAny(longTTLPrefix) && !tx.hasReply() {
		decision.CacheTTLMs = config.Model.ParseCacheTTL()
	}
	return decision
}

// findRoundSkipReason returns the reason that prevents a round regardless of the policy, or "".
func (s *session) findRoundSkipReason(request *Request) wire.Reason {
	switch config := request.Settings; {
	case request.Wire.IsPeek:
		return wire.ReasonPeek
	case request.isBackfill():
		return wire.ReasonBackfill
	case config.Mode == settings.ModeOff:
		return wire.ReasonOff
	case s.findPassthroughReason(request) != "":
		return s.findPassthroughReason(request)
	case config.NeedsServerClearing() && s.findBreakerState(wire.CapabilityServerClearing).DisabledReason != "":
		return wire.ReasonServerClearingFailed
	case config.Side == settings.SideServer:
		return wire.ReasonServerRoute
	case config.Side != settings.SideClient:
		return wire.ReasonIneligibleRoute
	}
	return ""
}

// planRound returns the round's replacement changes, or sets decision.Reason if there is no round.
func (tx *transaction) planRound(request *Request, estimate *cacheEstimate, deferredReplacements deferredChanges, decision *requestDecision) []replacementChange {
	config, cache := request.Settings, estimate.cacheState
	if request.Wire.Branch != nil && request.Wire.Branch.Overflow != nil {
		return tx.planOverflowRound(request, estimate, decision)
	}
	if changes := tx.selectInheritableChanges(deferredReplacements, config, cache, decision.TimestampMs); len(changes) > 0 && !estimate.usesServerClearing {
		return changes
	}
	if config.IsCostBased() {
		return tx.planPaybackRound(request, estimate, decision)
	}
	return tx.planCacheTTLRound(config, cache, decision)
}

func (b *branch) applyDecision(decision *requestDecision) {
	b.Decisions, b.HasSkewWarning = appendLatest(b.Decisions, decision, maxDecisions), false
	if b.BreakpointPlan = 0; decision.Forecast != nil {
		b.BreakpointPlan = decision.Forecast.BreakpointPlan
	}
	if decision.Conflicts != nil {
		b.ReportedConflicts = decision.Conflicts.Warnings
	}
}
