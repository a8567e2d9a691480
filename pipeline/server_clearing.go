package pipeline

import (
	"slices"
	"strings"

	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/wire"
)

const (
	// placeholderWeight is the approximate size of the text that Anthropic substitutes for a cleared result.
	placeholderWeight = 60
	// maxExcludedBytes bounds the names of offered tools stored in each replacement of a server-side clearing round.
	maxExcludedBytes = 1024
)

// findLastServerClearedSlot returns the last slot under server-side clearing, or nil.
func (b *branch) findLastServerClearedSlot() *slot {
	for i := len(b.Slots) - 1; b.serverClearedCount > 0 && i >= 0; i-- {
		if b.Slots[i].Replacement.isServerCleared() {
			return &b.Slots[i]
		}
	}
	return nil
}

func (b *branch) buildServerClearing() *wire.ServerClearing {
	lastClearedSlot := b.findLastServerClearedSlot()
	if lastClearedSlot == nil {
		return nil
	}
	return &wire.ServerClearing{Through: int(lastClearedSlot.MessageIndex), ExcludeTools: lastClearedSlot.Replacement.parseExcludedTools()}
}

// hasClientRoundEdit reports whether a round made a client-side edit to the message at messageIndex.
func (b *branch) hasClientRoundEdit(messageIndex int) bool {
	return slices.ContainsFunc(b.Slots[b.findFirstSlot(messageIndex):b.findFirstSlot(messageIndex+1)], func(storedSlot slot) bool {
		return storedSlot.Replacement != nil && storedSlot.Replacement.IsFromRound && !storedSlot.Replacement.isServerCleared()
	})
}

func (sr *slotReplacement) isServerCleared() bool { return sr != nil && sr.Action == actionServerClear }

func (sr *slotReplacement) parseExcludedTools() []string {
	return strings.FieldsFunc(sr.Text, func(char rune) bool { return char == '\n' })
}

// isProtectedTool reports whether all results of tool are exempt from clearing.
func isProtectedTool(tool string, config *settings.Settings) bool {
	return settings.IsAlwaysProtected(tool) || !config.Tools.IsPrunable(tool) || config.IsProtectedTool(tool) || settings.IsRecall(tool) || isToolSearch(tool)
}

// isToolSearch identifies by name the tools that return tool references, on which later calls depend. Such a result has
// no slot.
func isToolSearch(tool string) bool {
	normalizedName := strings.ToLower(strings.ReplaceAll(tool, "_", ""))
	return strings.Contains(normalizedName, "toolsearch") || strings.Contains(normalizedName, "searchtools")
}

// findClearableSlots returns the results that advancing the server-side clearing boundary would clear, and the
// characters freed. The provider excludes results only by tool name, so the boundary stops before any other protected
// result.
func findClearableSlots(scope pruneRange) (slotIndexes []int, freedChars int64) {
	config, startIndex := scope.settings, scope.startIndex
	var excludedTools []string
	if lastClearedSlot := scope.findLastServerClearedSlot(); lastClearedSlot != nil {
		startIndex, excludedTools = max(startIndex, int(lastClearedSlot.MessageIndex)), lastClearedSlot.Replacement.parseExcludedTools()
	}
	isExcludedByTool := map[string]bool{}
	for i := scope.findFirstSlot(startIndex + 1); i < len(scope.Slots) && int(scope.Slots[i].MessageIndex) < scope.endIndex; i++ {
		slot := &scope.Slots[i]
		if !slot.isResult() {
			continue
		}
		call := scope.lookupCall(slot)
		isExcluded, found := isExcludedByTool[call.Tool]
		if !found {
			isExcluded = slices.Contains(excludedTools, call.Tool) || isProtectedTool(call.Tool, config) && !scope.hasServerClearedResult(call.Tool)
			isExcludedByTool[call.Tool] = isExcluded
		}
		if isExcluded {
			continue
		}
		if settings.IsAlwaysProtected(scope.resolveToolName(slot), call.ExtraNames...) || !config.Tools.IsPrunable(call.Tool, call.ExtraNames...) {
			for len(slotIndexes) > 0 && scope.Slots[slotIndexes[len(slotIndexes)-1]].MessageIndex == slot.MessageIndex {
				slotIndexes = slotIndexes[:len(slotIndexes)-1]
			}
			break
		}
		if slot.Replacement == nil { // an existing edit must remain, because thinking may be bound to it
			slotIndexes = append(slotIndexes, i)
		}
	}
	slotIndexes = scope.truncateBeforeReferents(slotIndexes)
	for _, i := range slotIndexes {
		freedChars += max(0, scope.Slots[i].computeViewWeight()-placeholderWeight)
	}
	return slotIndexes, freedChars
}

// hasServerClearedResult reports whether tool has a cleared result, which excluding tool would restore.
func (b *branch) hasServerClearedResult(tool string) bool {
	return b.serverClearedCount > 0 && slices.ContainsFunc(b.Slots, func(storedSlot slot) bool {
		return storedSlot.Replacement.isServerCleared() && b.lookupCall(&storedSlot).Tool == tool
	})
}

// planServerClearing returns the replacement changes of a round that the provider executes.
func planServerClearing(scope pruneRange, offeredTools []string) []replacementChange {
	var excludedTools []string
	if lastClearedSlot := scope.findLastServerClearedSlot(); lastClearedSlot != nil {
		excludedTools = lastClearedSlot.Replacement.parseExcludedTools()
	}
	seenTools, excludedBytes := map[string]bool{}, 0
	excludeTool := func(tool string) {
		if !seenTools[tool] && tool != "" && isProtectedTool(tool, scope.settings) && !scope.hasServerClearedResult(tool) {
			excludedTools, excludedBytes = append(excludedTools, tool), excludedBytes+len(tool)
		}
		seenTools[tool] = true
	}
	for i := range scope.findFirstCall(scope.endIndex) {
		excludeTool(scope.Calls[i].Tool)
	}
	for i := 0; i < len(offeredTools) && excludedBytes < maxExcludedBytes; i++ {
		excludeTool(offeredTools[i])
	}
	slices.Sort(excludedTools)
	excludedToolsText := strings.Join(slices.Compact(excludedTools), "\n")

	slotIndexes, _ := findClearableSlots(scope)
	changes := make([]replacementChange, len(slotIndexes))
	for changeIndex, slotIndex := range slotIndexes {
		changes[changeIndex] = replacementChange{SlotIndex: uint32(slotIndex), Replacement: &slotReplacement{
			Action: actionServerClear, IsFromRound: true, KeepCount: uint32(scope.settings.KeepLastAssistants),
			Text: excludedToolsText, TextWeight: min(placeholderWeight, scope.Slots[slotIndex].Weight),
		}}
	}
	return changes
}

// countClearedToolUses returns the number of tool uses that the provider is expected to report as cleared.
func (b *branch) countClearedToolUses() (toolUseCount int64) {
	serverClearing := b.buildServerClearing()
	if serverClearing == nil {
		return 0
	}
	for _, call := range b.Calls[b.findFirstCall(b.compactionIndex):b.findFirstCall(max(b.compactionIndex, serverClearing.Through))] {
		if _, isExcluded := slices.BinarySearch(serverClearing.ExcludeTools, call.Tool); !isExcluded {
			toolUseCount++
		}
	}
	return toolUseCount
}

// rollBackServerClearing rolls back the server-side clearing rounds after that capability is disabled. A rollback
// rewrites the cache, so it waits until the cache is cold or the cost limit allows it, unless the breaker's
// NeedsImmediateRollback is set.
func (tx *transaction) rollBackServerClearing(request *Request, timestampMs int64) {
	breaker := tx.session.findBreakerState(wire.CapabilityServerClearing)
	if breaker.DisabledReason == "" || tx.serverClearedCount == 0 || tx.currentMutation.Rollback != nil {
		return
	}
	estimate, promptTokens := tx.estimateCache(request, timestampMs), tx.estimatePromptTokens(tx.countViewChars(false))
	costTokens := float64(promptTokens+tx.TokenEstimator.estimateRemovedTokens(tx.removedChars)) * estimate.resolveWritePrice(request.Settings)
	if !breaker.NeedsImmediateRollback && !estimate.isCold && !tx.isWithinCostLimit(costTokens, request.Settings, estimate, promptTokens) {
		return
	}
	firstClearedIndex := slices.IndexFunc(tx.Slots, func(storedSlot slot) bool { return storedSlot.Replacement.isServerCleared() })
	tx.rollBackRounds(tx.buildRollback(tx.Slots[firstClearedIndex].Replacement.Version-1), wire.CauseCapabilityDisabled, request.Wire.ID, timestampMs)
}
