package pipeline

import (
	"slices"

	"github.com/secateur/secateur/internal/settings"
)

// savingsCache memoizes the characters that stubs would save in a range of messages, so that the payback policy
// examines each result once. It is never stored, and any change within its range invalidates it.
type savingsCache struct {
	startIndex, endIndex int
	savedChars           int64
	// toolPolicy and protectionFlags are the settings that determined which results count.
	toolPolicy      settings.ToolPolicy
	protectionFlags [4]bool
}

func buildProtectionFlags(config *settings.Settings) [4]bool {
	return [...]bool{config.ProtectsInstructions, config.ProtectsPlans, config.Mode == settings.ModeAuto, config.HandleGenerator != nil}
}

func (c *savingsCache) isValidFor(scope pruneRange) bool {
	coversScopePrefix := c.endIndex > 0 && c.startIndex == scope.startIndex && c.endIndex <= scope.endIndex
	return coversScopePrefix && c.matchesSettings(scope.settings)
}

func (c *savingsCache) matchesSettings(config *settings.Settings) bool {
	return c.protectionFlags == buildProtectionFlags(config) && slices.Equal(c.toolPolicy.Allow, config.Tools.Allow) && slices.Equal(c.toolPolicy.Deny, config.Tools.Deny)
}

// invalidateSavingsCaches clears each cache affected by a change at messageIndex.
func (b *branch) invalidateSavingsCaches(messageIndex int) {
	for i := range b.savingsCaches {
		if messageIndex < b.savingsCaches[i].endIndex {
			b.savingsCaches[i] = savingsCache{}
		}
	}
}

// countStubSavingTokens returns the tokens that a round of stubs would remove from scope. It includes the images that
// the round would age, because only a round ages them. It updates a savingsCache, so the branch must belong to a
// transaction.
func countStubSavingTokens(scope pruneRange) int64 {
	cache := &scope.savingsCaches[0]
	if fullScope, _ := scope.findPruneRange(scope.settings); fullScope.startIndex != scope.startIndex {
		cache = &scope.savingsCaches[1]
	}
	uncachedScope := scope
	if cache.isValidFor(scope) {
		uncachedScope.startIndex = max(scope.startIndex, cache.endIndex-1)
	} else {
		*cache = savingsCache{startIndex: scope.startIndex, toolPolicy: scope.settings.Tools, protectionFlags: buildProtectionFlags(scope.settings)}
	}
	for i, stubWeight := range iterateStubCandidates(uncachedScope) {
		cache.savedChars += scope.Slots[i].computeViewWeight() - stubWeight
	}
	cache.endIndex = scope.endIndex

	agingPlan := scope.newRoundPlan()
	savedChars := cache.savedChars + max(agingPlan.savedChars, 0)
	for i := range agingPlan.replacementBySlot { // a stub's saving already includes the saving from aging its result
		messageScope := scope
		messageScope.startIndex, messageScope.endIndex = max(scope.startIndex, int(scope.Slots[i].MessageIndex)-1), int(scope.Slots[i].MessageIndex)+1
		for j := range iterateStubCandidates(messageScope) {
			if j == i {
				savedChars -= scope.Slots[i].computeViewWeight() - agingPlan.computeSlotWeight(i)
			}
		}
	}
	return charsToTokens(savedChars)
}
