package pipeline

import (
	"slices"

	"github.com/secateur/secateur/internal/wire"
)

// maxCheckpoints bounds how many rounds back a fork can find the view that its conversation last received.
const maxCheckpoints = 32

// maxEvents keeps a record with its events within the 1,000 messages of an atomic batch.
const maxEvents = 900

// roundCheckpoint holds the data needed to restore the state before a round.
type roundCheckpoint struct {
	Version uint64 `json:"version"`
	Number  uint64 `json:"number"`
	// HistoryEnd is the history length at the round's request, or 0 if that request allowed no branches.
	HistoryEnd int `json:"end,omitempty"`
	// CacheState and DropBlock are the values before the round.
	CacheState cacheState `json:"warmth"`
	DropBlock  bool       `json:"dropBlock,omitempty"`
}

// rollback reverts the rounds after TargetVersion. A TargetVersion of 0 removes every replacement.
type rollback struct {
	TargetVersion uint64 `json:"to"`
	DropBlock     bool   `json:"dropBlock,omitempty"`
	// StartIndex, if not 0, is the first message whose replacements are reverted. The rounds stay active for earlier
	// messages.
	StartIndex int `json:"from,omitempty"`
}

// findCurrentView returns the version of the latest active round, or 0.
func (b *branch) findCurrentView() uint64 { return b.findViewAtVersion(latestVersion) }

// findViewAtVersion returns the version of the latest round at or before version, or 0.
func (b *branch) findViewAtVersion(version uint64) (viewVersion uint64) {
	for _, checkpoint := range slices.Backward(b.Checkpoints) {
		if checkpoint.Version <= version {
			return checkpoint.Version
		}
	}
	for i := 0; b.replacementCount > 0 && i < len(b.Slots); i++ {
		for replacement := b.Slots[i].Replacement; replacement != nil; replacement = replacement.PreviousReplacement {
			if replacement.IsFromRound && replacement.Version <= version {
				viewVersion = max(viewVersion, replacement.Version)
			}
		}
	}
	return viewVersion
}

// findAcceptedView is findCurrentView without the rounds that no provider has accepted yet.
func (b *branch) findAcceptedView() uint64 {
	if len(b.UnsentRounds) == 0 {
		return b.findCurrentView()
	}
	return b.findViewAtVersion(b.UnsentRounds[0].Version - 1)
}

func (b *branch) hasViewVersion(viewVersion uint64) bool {
	return viewVersion == 0 || b.findViewAtVersion(viewVersion) == viewVersion
}

func (b *branch) buildRollback(version uint64) *rollback {
	viewRollback := &rollback{TargetVersion: version, DropBlock: b.DropBlock}
	if i := slices.IndexFunc(b.Checkpoints, func(checkpoint roundCheckpoint) bool { return checkpoint.Version > version }); i >= 0 {
		viewRollback.DropBlock = b.Checkpoints[i].DropBlock
	}
	return viewRollback
}

// findAtVersion returns the replacement that was active at version.
func (sr *slotReplacement) findAtVersion(version uint64) *slotReplacement {
	for sr != nil && (version == 0 || sr.IsFromRound && sr.Version > version) {
		sr = sr.PreviousReplacement
	}
	return sr
}

// listChangesAfter returns the replacements that a rollback to version would revert.
func (b *branch) listChangesAfter(version uint64) (changes []replacementChange) {
	for i := range b.Slots {
		if replacement := b.Slots[i].Replacement; replacement != replacement.findAtVersion(version) {
			changes = append(changes, replacementChange{SlotIndex: uint32(i), Replacement: replacement})
		}
	}
	return changes
}

func (b *branch) applyRollback(viewRollback *rollback) error {
	b.DropBlock = viewRollback.DropBlock
	if viewRollback.StartIndex > 0 {
		return b.revertReplacements(viewRollback.StartIndex, func(replacement *slotReplacement) *slotReplacement {
			return replacement.findAtVersion(viewRollback.TargetVersion)
		})
	}
	return b.discardRounds(func(version uint64) bool { return version > viewRollback.TargetVersion }, func(replacement *slotReplacement) *slotReplacement {
		return replacement.findAtVersion(viewRollback.TargetVersion)
	})
}

// discardRounds removes the rounds for which isDiscarded is true, and sets each slot to the replacement that
// findPrevious returns.
func (b *branch) discardRounds(isDiscarded func(version uint64) bool, findPrevious func(*slotReplacement) *slotReplacement) error {
	b.UnsentRounds = slices.DeleteFunc(slices.Clone(b.UnsentRounds), func(round unsentRound) bool { return isDiscarded(round.Version) })
	b.Checkpoints = slices.DeleteFunc(slices.Clone(b.Checkpoints), func(checkpoint roundCheckpoint) bool { return isDiscarded(checkpoint.Version) })
	if b.PendingRewrite != nil {
		rewrite := *b.PendingRewrite
		rewrite.DisplacedItems = slices.Clone(rewrite.DisplacedItems)
		for i := range rewrite.DisplacedItems {
			rewrite.DisplacedItems[i].Replacement = findPrevious(rewrite.DisplacedItems[i].Replacement)
		}
		b.PendingRewrite = &rewrite
	}
	return b.revertReplacements(0, findPrevious)
}

func (b *branch) revertReplacements(startIndex int, findPrevious func(*slotReplacement) *slotReplacement) error {
	b.invalidateEdits()
	for i := b.findFirstSlot(startIndex); i < len(b.Slots); i++ {
		replacement := findPrevious(b.Slots[i].Replacement)
		if !b.Slots[i].supportsReplacement(replacement) { // the client has since rewritten the result's images
			replacement = nil
		}
		if err := b.setReplacement(i, replacement); err != nil {
			return err
		}
	}
	return nil
}

// findRoundNumber returns the audit number of the round at version. Format version 1 uses the version as the number.
func (b *branch) findRoundNumber(version uint64) uint64 {
	if i := slices.IndexFunc(b.Checkpoints, func(checkpoint roundCheckpoint) bool { return checkpoint.Version == version }); i >= 0 {
		return b.Checkpoints[i].Number
	}
	return version
}

// rollBackRounds reverts the rounds after viewRollback.TargetVersion, with one audit event per round, latest first.
func (tx *transaction) rollBackRounds(viewRollback *rollback, cause wire.RollbackCause, requestID string, timestampMs int64) {
	scratchBranch := &branch{branchState: tx.branchState, historyIndex: tx.historyIndex}
	for version, roundCount := scratchBranch.findCurrentView(), 1; version > viewRollback.TargetVersion; version, roundCount = scratchBranch.findCurrentView(), roundCount+1 {
		targetVersion := version - 1
		if roundCount == maxCheckpoints { // older rounds have no checkpoints and share one event
			targetVersion = viewRollback.TargetVersion
		}
		var changes []replacementChange
		for _, revertedChange := range scratchBranch.listChangesAfter(targetVersion) {
			changes = append(changes, replacementChange{SlotIndex: revertedChange.SlotIndex, Replacement: revertedChange.Replacement.findAtVersion(targetVersion)})
		}
		event := scratchBranch.buildEvent(changes, scratchBranch.countViewChars(false))
		event.RequestID, event.TimestampMs, event.Round, event.IsRollback, event.Cause = requestID, timestampMs, scratchBranch.findRoundNumber(version), true, cause
		if i := slices.IndexFunc(scratchBranch.UnsentRounds, func(round unsentRound) bool { return round.Version == version }); i >= 0 {
			if event.RequestID = scratchBranch.UnsentRounds[i].RequestID; cause == wire.CauseOutage {
				event.Cause = ""
			}
		}
		// Branches share inherited rounds, so each round gets only one event.
		if len(tx.events) < maxEvents && !slices.ContainsFunc(tx.events, func(earlierEvent wire.Event) bool {
			return earlierEvent.IsRollback && earlierEvent.Round == event.Round
		}) {
			tx.addAuditEvent(event)
		}
		if err := scratchBranch.applyRollback(&rollback{TargetVersion: targetVersion}); err != nil {
			break // applyMutation below fails with the same error
		}
	}
	tx.currentMutation.Rollback = viewRollback
	tx.applyMutation(mutation{Rollback: viewRollback})
}
