package pipeline

import "github.com/secateur/secateur/internal/settings"

// planPerTurnAging returns the changes that make the view match OpenClaw's image view, which depends on the turn count
// and ignores the cache state.
func (b *branch) planPerTurnAging(config *settings.Settings) (changes []replacementChange) {
	if config.ImageCleanup != settings.ImagesEveryTurn || len(b.mediaSlots) == 0 {
		return nil
	}
	agingEndIndex, boundThinkingIndex := b.findImageAgingEnd(), -1
	if config.IsThinkingProtected() {
		boundThinkingIndex = b.lastThinkingIndex()
	}
	for _, i := range b.mediaSlots {
		slot := &b.Slots[i]
		switch shouldAge := int(slot.MessageIndex) < agingEndIndex; {
		case int(slot.MessageIndex) < boundThinkingIndex:
		case shouldAge && slot.Replacement == nil:
			changes = append(changes, replacementChange{SlotIndex: i, Replacement: &slotReplacement{Action: actionAged}})
		case !shouldAge && slot.Replacement != nil && !slot.Replacement.IsFromRound: // a compaction moved agingEndIndex back
			changes = append(changes, replacementChange{SlotIndex: i})
		}
	}
	return changes
}
