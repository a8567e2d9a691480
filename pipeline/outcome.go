package pipeline

import (
	"cmp"
	"slices"

	"github.com/zeebo/xxh3"

	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/wire"
)

// maxUnsentRounds bounds the rounds that can still be rolled back. An older round counts as sent.
const maxUnsentRounds = 8

// outcomeChange is the state change caused by a successful model request.
type outcomeChange struct {
	_msgpack                      struct{} `msgpack:",as_array"` //nolint:unused // read by msgpack
	LastCacheAccessMs, CacheTTLMs int64
	UsageTotals                   usageTotals
	ServerCleared                 wire.ServerCleared
	// RolledBackVersions holds the versions of rounds whose answer reached the gateway too late.
	RolledBackVersions []uint64
}

type unsentRound struct {
	_msgpack    struct{} `msgpack:",as_array"` //nolint:unused // read by msgpack
	Version     uint64
	TimestampMs int64
	RequestID   string
}

func (s *session) decideOutcome(outcome *wire.Outcome, nowMs int64) Step {
	if s.isStaleOutcome(outcome) || outcome.Branch != nil && (s.Epoch == 0 || s.findBranch(outcome.Branch.ID) == nil) {
		return Step{}
	}
	tx := s.beginTransaction(nowMs, false)
	tx.recordOutcome(outcome, nowMs)
	return tx.buildStep()
}

// isStaleOutcome reports whether outcome belongs to a conversation that was reset or forgotten.
func (s *session) isStaleOutcome(outcome *wire.Outcome) bool {
	return outcome.Epoch != 0 && (outcome.Epoch < s.Epoch || s.Epoch == 0)
}

func (tx *transaction) recordOutcome(outcome *wire.Outcome, nowMs int64) {
	switch {
	case outcome.Branch == nil:
		tx.selectBranch(trunkID, nil)
		tx.recordTrunkOutcome(outcome, nowMs)
	case tx.session.findBranch(outcome.Branch.ID) != nil:
		tx.recordBranchOutcome(outcome, nowMs)
	}
}

// recordSentVersion makes the rounds up to version final. A nil version means the latest version.
func (tx *transaction) recordSentVersion(version *uint64) {
	sentVersion := tx.EditsVersion
	if version != nil {
		sentVersion = *version
	}
	if len(tx.UnsentRounds) > 0 && sentVersion >= tx.UnsentRounds[0].Version {
		tx.currentMutation.SentVersion = sentVersion
		tx.applyMutation(mutation{SentVersion: sentVersion})
	}
}

func (b *branch) applySentVersion(version uint64) {
	for len(b.UnsentRounds) > 0 && b.UnsentRounds[0].Version <= version {
		b.UnsentRounds = b.UnsentRounds[1:]
	}
}

// recordTrunkOutcome handles the outcome from a gateway that allows no branches and cannot revert an edit.
func (tx *transaction) recordTrunkOutcome(outcome *wire.Outcome, nowMs int64) {
	if tx.recordSentVersion(outcome.Version); !*outcome.Success {
		tx.recordFailure(outcome)
		return
	}
	decision := tx.findDecision(outcome.ID)
	change, startedAtMs := tx.buildOutcomeChange(outcome, decision, outcome.Version == nil || *outcome.Version == decision.Version, nowMs)
	for _, round := range tx.UnsentRounds {
		// A request that started before the round does not show whether the round was sent.
		if startedAtMs >= round.TimestampMs {
			change.RolledBackVersions = append(change.RolledBackVersions, round.Version)
			tx.addAuditEvent(tx.buildRollbackEvent(round, startedAtMs))
		}
	}
	tx.currentMutation.Outcome = change
	tx.applyMutation(mutation{Outcome: change, CountedRequestHash: tx.currentMutation.CountedRequestHash})
}

// recordBranchOutcome makes the view that the provider accepted the active view.
func (tx *transaction) recordBranchOutcome(outcome *wire.Outcome, nowMs int64) {
	branchOutcome, branch := outcome.Branch, tx.session.findBranch(outcome.Branch.ID)
	if tx.session.Group == GroupObserved { // simulated rounds always count as accepted
		branchOutcome = &wire.BranchOutcome{ID: branchOutcome.ID, ViewVersion: branch.findCurrentView()}
	}
	needsRollback := *outcome.Success && branch.hasUnacceptedEdits(outcome, branchOutcome)
	hasPreviousRequest := 0 < branch.PreviousEnd && branch.PreviousEnd < len(branch.Messages)
	if needsRollback && hasPreviousRequest && branch.isAcceptedViewRejected(branchOutcome) {
		// The rejected request may belong to a sub-agent whose parent will resume with these edits.
		tx.copyBranch(branch, branch.PreviousEnd)
	}
	tx.selectBranch(branchOutcome.ID, nil)
	decision := tx.findDecision(outcome.ID)
	if decision.IsOutcomePending {
		tx.currentMutation.AcknowledgedRevision = decision.Revision
	}
	if !*outcome.Success {
		tx.applyMutation(mutation{AcknowledgedRevision: tx.currentMutation.AcknowledgedRevision})
		tx.recordFailure(outcome)
		return
	}
	constraint := tx.session.findModelConstraint(branchOutcome.Model)
	revealsEditRejection := branchOutcome.IsRejected && !constraint.RejectsEdits
	revealsThinkingBinding := branchOutcome.DropBlock && !tx.DropBlock && !constraint.BindsThinking
	if revealsEditRejection || revealsThinkingBinding {
		tx.currentMutation.ModelConstraint = &modelConstraint{Model: branchOutcome.Model, RejectsEdits: constraint.RejectsEdits || branchOutcome.IsRejected, BindsThinking: constraint.BindsThinking || branchOutcome.DropBlock}
	}
	tx.recordSentVersion(&branchOutcome.ViewVersion)
	change, startedAtMs := tx.buildOutcomeChange(outcome, decision, !needsRollback, nowMs)
	tx.currentMutation.Outcome = change
	tx.applyMutation(mutation{ModelConstraint: tx.currentMutation.ModelConstraint, Outcome: change, AcknowledgedRevision: tx.currentMutation.AcknowledgedRevision, CountedRequestHash: tx.currentMutation.CountedRequestHash})
	if needsRollback {
		cause := wire.CauseOutage
		if branchOutcome.IsRejected {
			cause = wire.CauseRejected
		}
		tx.rollBackRounds(&rollback{TargetVersion: branchOutcome.ViewVersion, DropBlock: branchOutcome.DropBlock}, cause, outcome.ID, startedAtMs)
	}
	if branchOutcome.DropBlock && !tx.DropBlock {
		tx.currentMutation.BreaksThinking = true
		tx.applyMutation(mutation{BreaksThinking: true})
	}
}

// hasUnacceptedEdits reports whether b has changes that the view in branchOutcome lacks: a later round or, if the
// provider accepted only the unmodified request, any replacement or DropBlock.
func (b *branch) hasUnacceptedEdits(outcome *wire.Outcome, branchOutcome *wire.BranchOutcome) bool {
	currentView := b.findCurrentView()
	if currentView > b.findAnswerRevision(outcome) {
		return false // a round committed after this outcome's answer is resolved by a later request
	}
	hasLaterRound := currentView > branchOutcome.ViewVersion
	isFullyRejected := branchOutcome.IsRejected && branchOutcome.ViewVersion == 0
	modifiesRequest := b.replacementCount > 0 || b.DropBlock
	return hasLaterRound || isFullyRejected && modifiesRequest
}

// isAcceptedViewRejected reports whether branchOutcome rejects a round that a provider accepted earlier.
func (b *branch) isAcceptedViewRejected(branchOutcome *wire.BranchOutcome) bool {
	return branchOutcome.IsRejected && b.findAcceptedView() > branchOutcome.ViewVersion
}

// findAnswerRevision returns the revision of the answer that outcome follows, even if the gateway did not receive that
// answer.
func (b *branch) findAnswerRevision(outcome *wire.Outcome) uint64 {
	if decision := b.findDecision(outcome.ID); outcome.ID != "" && decision.ID == outcome.ID {
		return max(outcome.Revision, decision.Revision)
	}
	// Revisions repeat after a data loss, so only the timestamp identifies later decisions.
	for _, decision := range b.Decisions {
		if decision.Revision != 0 && !decision.HasWorkerTimestamp && outcome.StartedAtMs != 0 && decision.TimestampMs > outcome.StartedAtMs {
			return min(outcome.Revision, decision.Revision-1)
		}
	}
	return outcome.Revision
}

// buildOutcomeChange computes the state change for an accepted request. The usage measures the view's size only if
// isSentAsDecided is true.
func (tx *transaction) buildOutcomeChange(outcome *wire.Outcome, decision *requestDecision, isSentAsDecided bool, nowMs int64) (change *outcomeChange, startedAtMs int64) {
	startedAtMs = cmp.Or(outcome.StartedAtMs, decision.TimestampMs, nowMs)
	if outcome.ID != "" && outcome.ID == decision.ID && !decision.HasWorkerTimestamp && startedAtMs-decision.TimestampMs > maxStartDelayMs {
		startedAtMs, tx.currentMutation.ClockSkew = decision.TimestampMs, new(clockSkew)
		tx.applyMutation(mutation{ClockSkew: tx.currentMutation.ClockSkew})
	}
	cache := cacheState{tx.LastCacheAccessMs, tx.CacheTTLMs}.mergeAccess(cacheState{startedAtMs, cmp.Or(decision.CacheTTLMs, tx.CacheTTLMs)})
	change = &outcomeChange{LastCacheAccessMs: cache.LastCacheAccessMs, CacheTTLMs: cache.TTLMs, UsageTotals: tx.UsageTotals, ServerCleared: tx.ServerCleared}
	if reportedClearing := outcome.ServerCleared; reportedClearing != nil && isNewClearing(*reportedClearing, tx.ServerCleared) && tx.serverClearedCount == 0 {
		change.ServerCleared = *reportedClearing
		tx.addAuditEvent(wire.Event{
			RequestID: outcome.ID, Side: settings.SideServer, Results: []wire.EventResult{}, TimestampMs: startedAtMs,
			CharsBefore: decision.CharsAfter, CharsAfter: decision.CharsAfter, ServerCleared: reportedClearing,
		})
	}
	if outcome.Usage != nil {
		// The hash includes the start time because a caller may reuse or omit IDs.
		requestHash := xxh3.HashStringSeed(outcome.ID, uint64(startedAtMs)) | 1
		if !slices.ContainsFunc(tx.session.branches, func(candidate *branch) bool { return slices.Contains(candidate.CountedRequestHashes, requestHash) }) {
			tx.currentMutation.CountedRequestHash = requestHash
			previouslyDisabled := tx.session.listDisabledCapabilities()
			tx.countUsage(outcome, decision, isSentAsDecided)
			tx.recordUsage(outcome, decision, startedAtMs, previouslyDisabled)
		}
	}
	switch {
	case !isSentAsDecided:
	case tx.session.Group == GroupObserved:
		change.UsageTotals = tx.UsageTotals.addRequest(decision, tx.predictedUsage)
	default:
		change.UsageTotals = tx.UsageTotals.addRequest(decision, outcome.Usage)
	}
	return change, startedAtMs
}

func (b *branch) applyAcknowledgement(acknowledgedRevision, requestHash uint64) {
	if requestHash != 0 {
		b.CountedRequestHashes = appendLatest(b.CountedRequestHashes, requestHash, maxDecisions)
	}
	if i := slices.IndexFunc(b.Decisions, func(decision *requestDecision) bool { return decision.Revision == acknowledgedRevision }); acknowledgedRevision != 0 && i >= 0 {
		updatedDecision := *b.Decisions[i]
		b.Decisions, updatedDecision.IsOutcomePending = slices.Clone(b.Decisions), false
		b.Decisions[i] = &updatedDecision
	}
}

// isNewClearing reports whether reportedClearing exceeds previousClearing. The provider repeats its cumulative total in
// every response.
func isNewClearing(reportedClearing, previousClearing wire.ServerCleared) bool {
	return reportedClearing.ToolUses > previousClearing.ToolUses || previousClearing == wire.ServerCleared{} && reportedClearing.InputTokens > 0
}

// findDecision returns the decision for requestID, or an empty decision. The latest decision also matches if either ID
// is empty.
func (b *branch) findDecision(requestID string) *requestDecision {
	for i, decision := range slices.Backward(b.Decisions) {
		if decision.ID == requestID || i == len(b.Decisions)-1 && (requestID == "" || decision.ID == "") {
			return decision
		}
	}
	return &requestDecision{}
}

func (b *branch) buildRollbackEvent(round unsentRound, timestampMs int64) wire.Event {
	var changes []replacementChange
	for i := range b.Slots {
		slot := &b.Slots[i]
		if previousReplacement := slot.Replacement.excludeRounds([]uint64{round.Version}); previousReplacement != slot.Replacement {
			changes = append(changes, replacementChange{SlotIndex: uint32(i), Replacement: previousReplacement})
		}
	}
	event := b.buildEvent(changes, b.countViewChars(false))
	event.RequestID, event.TimestampMs, event.Round, event.IsRollback = round.RequestID, timestampMs, b.findRoundNumber(round.Version), true
	return event
}

// excludeRounds returns the replacement that was active before the rounds in roundVersions.
func (sr *slotReplacement) excludeRounds(roundVersions []uint64) *slotReplacement {
	for sr != nil && sr.IsFromRound && slices.Contains(roundVersions, sr.Version) {
		sr = sr.PreviousReplacement
	}
	return sr
}

func (b *branch) applyOutcome(change *outcomeChange) error {
	b.LastCacheAccessMs, b.CacheTTLMs, b.UsageTotals, b.ServerCleared = change.LastCacheAccessMs, change.CacheTTLMs, change.UsageTotals, change.ServerCleared
	if len(change.RolledBackVersions) == 0 {
		return nil
	}
	return b.discardRounds(func(version uint64) bool { return slices.Contains(change.RolledBackVersions, version) }, func(replacement *slotReplacement) *slotReplacement {
		return replacement.excludeRounds(change.RolledBackVersions)
	})
}
