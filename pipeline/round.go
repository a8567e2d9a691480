package pipeline

import (
	"slices"

	"github.com/secateur/secateur/internal/descriptor"
	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/wire"
)

// pruneRound holds the replacement changes that a policy selected for one round.
type pruneRound struct {
	_msgpack    struct{} `msgpack:",as_array"` //nolint:unused // read by msgpack
	TimestampMs int64
	RequestID   string
	Changes     []replacementChange
}

// pruneRange is the range of messages that a round may edit.
type pruneRange struct {
	*branch
	settings             *settings.Settings
	startIndex, endIndex int
}

// findPruneRange returns the range between the protected regions, or the reason why there is no such range.
func (b *branch) findPruneRange(config *settings.Settings) (pruneRange, wire.Reason) {
	switch firstUserIndex := b.findFirstUserMessage(); {
	case len(b.replyStarts) < config.KeepLastAssistants:
		return pruneRange{}, wire.ReasonFewAssistants
	case firstUserIndex < 0:
		return pruneRange{}, wire.ReasonNoUser
	default:
		return pruneRange{b, config, max(firstUserIndex, b.compactionIndex), b.findProtectedStart(config.KeepLastAssistants)}.excludeRecentRecalls(), ""
	}
}

// excludeBoundThinking excludes the messages before a thinking block that an edit would invalidate.
func (r pruneRange) excludeBoundThinking() pruneRange {
	if r.settings.IsThinkingProtected() {
		r.startIndex = max(r.startIndex, r.lastThinkingIndex())
	}
	return r
}

// roundPlan accumulates a round's replacements while a policy computes them.
type roundPlan struct {
	pruneRange
	replacementBySlot map[int]*slotReplacement
	// savedChars is the size that the planned replacements remove from the view.
	savedChars int64
}

func (r pruneRange) newRoundPlan() *roundPlan {
	plan := &roundPlan{pruneRange: r, replacementBySlot: map[int]*slotReplacement{}}
	if r.settings.ImageCleanup != settings.ImagesWithRounds {
		return plan
	}
	endIndex := min(r.endIndex, r.findImageAgingEnd())
	for _, i := range r.mediaSlots {
		if slot := &r.Slots[i]; slot.Replacement == nil && r.startIndex <= int(slot.MessageIndex) && int(slot.MessageIndex) < endIndex {
			plan.setPlannedReplacement(int(i), slotReplacement{Action: actionAged})
		}
	}
	return plan
}

func (p *roundPlan) lookupReplacement(slotIndex int) *slotReplacement {
	if plannedReplacement := p.replacementBySlot[slotIndex]; plannedReplacement != nil {
		return plannedReplacement
	}
	return p.Slots[slotIndex].Replacement
}

func (p *roundPlan) computeSlotWeight(slotIndex int) int64 {
	return p.Slots[slotIndex].computeReplacedWeight(p.lookupReplacement(slotIndex))
}

func (p *roundPlan) setPlannedReplacement(slotIndex int, replacement slotReplacement) {
	replacement.IsFromRound, replacement.KeepCount = true, uint32(p.settings.KeepLastAssistants)
	p.savedChars += p.computeSlotWeight(slotIndex) - p.Slots[slotIndex].computeReplacedWeight(&replacement)
	p.replacementBySlot[slotIndex] = &replacement
}

func (p *roundPlan) listChanges() []replacementChange {
	changes := make([]replacementChange, 0, len(p.replacementBySlot))
	for i, replacement := range p.replacementBySlot {
		changes = append(changes, replacementChange{SlotIndex: uint32(i), Replacement: replacement})
	}
	slices.SortFunc(changes, func(a, b replacementChange) int { return int(a.SlotIndex) - int(b.SlotIndex) })
	return changes
}

// selectInheritableChanges returns the deferred changes that a fork may apply in its own round to share its parent's
// view. It returns nil if applying them would invalidate a warm cache.
func (b *branch) selectInheritableChanges(deferredReplacements deferredChanges, config *settings.Settings, cache cacheState, nowMs int64) (changes []replacementChange) {
	if len(deferredReplacements.changes) == 0 {
		return nil
	}
	scope, skipReason := b.findPruneRange(config)
	if skipReason != "" || !cache.isExpired(config, nowMs) && !deferredReplacements.isCached {
		return nil
	}
	scope = scope.excludeBoundThinking()
	for _, deferredChange := range deferredReplacements.changes {
		if messageIndex := int(b.Slots[deferredChange.SlotIndex].MessageIndex); scope.startIndex <= messageIndex && messageIndex < scope.endIndex {
			replacement := *deferredChange.Replacement
			replacement.Version, replacement.PreviousReplacement = 0, nil
			changes = append(changes, replacementChange{SlotIndex: deferredChange.SlotIndex, Replacement: &replacement})
		}
	}
	return changes
}

func (tx *transaction) runRound(changes []replacementChange, request *Request, decision *requestDecision) {
	// Format version 1 numbers rounds by their version, and round numbers must be unique.
	lastRoundNumber := tx.session.LastRoundNumber
	if lastRoundNumber == 0 {
		lastRoundNumber = tx.session.findBranch(trunkID).findCurrentView()
	}
	checkpoint := &roundCheckpoint{Version: tx.revision, Number: lastRoundNumber + 1, CacheState: tx.estimateCacheState(), DropBlock: tx.DropBlock}
	event := tx.buildEvent(changes, decision.CharsBefore)
	event.RequestID, event.TimestampMs, event.Round, event.Mode, event.Payback = decision.ID, decision.TimestampMs, checkpoint.Number, request.Settings.Mode, decision.Payback.toWire()
	if changes[0].Replacement.isServerCleared() {
		event.Side = settings.SideServer
	}
	if branchRequest := request.Wire.Branch; branchRequest != nil {
		checkpoint.HistoryEnd, event.IsOverflow = tx.findHistoryEnd(), branchRequest.Overflow != nil
	}
	tx.addAuditEvent(event)
	tx.currentMutation.Checkpoint, tx.currentMutation.Round = checkpoint, &pruneRound{TimestampMs: decision.TimestampMs, RequestID: decision.ID, Changes: changes}
	tx.recordBrokenThinking(changes, request.Settings)
	tx.handles = tx.collectHandles(changes)
	tx.applyMutation(mutation{Checkpoint: checkpoint, Round: tx.currentMutation.Round})
}

func (tx *transaction) recordBrokenThinking(changes []replacementChange, config *settings.Settings) {
	if len(changes) > 0 && !changes[0].Replacement.isServerCleared() && config.Model.BindsThinking && int(tx.Slots[changes[0].SlotIndex].MessageIndex) < tx.lastThinkingIndex() {
		tx.currentMutation.BreaksThinking = true
		tx.applyMutation(mutation{BreaksThinking: true})
	}
}

func (b *branch) applyRound(round *pruneRound) error {
	b.LastCacheAccessMs, b.CacheTTLMs, b.UsageTotals.RereadCost = max(b.LastCacheAccessMs, round.TimestampMs), 0, 0
	b.UnsentRounds = appendLatest(b.UnsentRounds, unsentRound{Version: b.revision, TimestampMs: round.TimestampMs, RequestID: round.RequestID}, maxUnsentRounds)
	return b.applyReplacementChanges(round.Changes)
}

// buildEvent returns the audit event for changes that are about to be applied to a view of chars characters.
func (b *branch) buildEvent(changes []replacementChange, chars int64) wire.Event {
	event := wire.Event{
		Side: settings.SideClient, CharsBefore: chars, CharsAfter: chars,
		Results: make([]wire.EventResult, 0, min(len(changes), wire.MaxEventResults)),
	}
	// The budget bounds the event's size: tool names can be long, and JSON escaping can expand one byte to six.
	const nameBytesPerResult = 16
	nameBudgetBytes := wire.MaxEventResults * nameBytesPerResult
	for _, change := range changes {
		slot := &b.Slots[change.SlotIndex]
		result := wire.EventResult{Action: "restored", CharsBefore: slot.computeViewWeight(), CharsAfter: slot.computeReplacedWeight(change.Replacement)}
		event.CharsAfter += result.CharsAfter - result.CharsBefore
		if change.Replacement != nil {
			result.Action = change.Replacement.Action.String()
		}
		switch nameBudgetBytes -= len(b.resolveToolName(slot)); {
		case !slot.isResult():
			event.AgedMediaCount++
		case len(event.Results) == wire.MaxEventResults || nameBudgetBytes < 0:
			event.OmittedResultCount++
		default:
			result.ID, result.Index, result.Tool = b.buildResultID(int(change.SlotIndex)), int(slot.MessageIndex), b.resolveToolName(slot)
			event.Results = append(event.Results, result)
		}
	}
	return event
}

func (b *branch) buildResultID(slotIndex int) string {
	messageIndex := int(b.Slots[slotIndex].MessageIndex)
	return descriptor.FormatResultID(b.Messages[messageIndex].Digest, slotIndex-b.findFirstSlot(messageIndex))
}
