package pipeline

import (
	"fmt"
	"slices"
	"sort"
	"unsafe"

	"github.com/secateur/secateur/internal/descriptor"
)

// historyIndex holds totals and indexes that are updated as the history grows, so that an append-only request never
// scans the history.
type historyIndex struct {
	weight           int64 // weight of the view
	thinkingWeight   int64
	removedChars     int64 // characters removed by replacements
	recalledChars    int64 // unedited size of recall results
	replacementCount int   // slots with a replacement
	// editsChecksum is the sum of computeEditChecksum over all slots.
	editsChecksum uint32
	// serverClearedCount counts the slots under server-side clearing, and serverClearedChars is their part of
	// removedChars.
	serverClearedCount int
	serverClearedChars int64
	// compactionIndex is the message with the provider's last compaction. compactedWeight and compactedThinkingWeight
	// are the totals of the messages before it.
	compactionIndex                          int
	compactedWeight, compactedThinkingWeight int64
	// thinkingEnd is one past the last message with a thinking block, or 0.
	thinkingEnd int
	// savingsCaches has one entry for the full prune range and one for the range after bound thinking.
	savingsCaches [2]savingsCache
	// trimSizes holds the sizes of every trim applied in this branch.
	trimSizes   []descriptor.TrimSizes
	heapBytes   int      // memory referenced by slots and calls
	replyStarts []uint32 // index of the first message of each reply
	turnStarts  []uint32 // index of the first message of each turn
	mediaSlots  []uint32 // indexes of the slots that can be aged
	noticeSlots []uint32 // indexes of the slots with an unchanged-file notice
}

// imageRetentionTurns is the number of completed turns that keep their images.
const imageRetentionTurns = 3

func (b *branch) rebuildIndex() error {
	for i := range b.Messages {
		b.indexMessage(i)
	}
	previousMessageIndex := uint32(0)
	for i := range b.Slots {
		slot := &b.Slots[i]
		if slot.MessageIndex < previousMessageIndex || int(slot.MessageIndex) >= len(b.Messages) || int(slot.CallIndex) >= len(b.Calls) || !slot.supportsReplacement(slot.Replacement) {
			return fmt.Errorf("index slot %d: invalid message index %d, call index %d or replacement for %d messages and %d calls", i, slot.MessageIndex, slot.CallIndex, len(b.Messages), len(b.Calls))
		}
		previousMessageIndex = slot.MessageIndex
		b.indexSlot(i)
	}
	for i := range b.Calls {
		b.heapBytes += b.Calls[i].estimateHeapBytes()
	}
	b.indexLastCompaction()
	if slices.Contains(b.Decisions, nil) || b.PendingRewrite != nil && int(b.PendingRewrite.PrefixLength) > len(b.Messages) {
		return fmt.Errorf("index branch %d: a decision is nil or the rewrite prefix exceeds the history length %d", b.ID, len(b.Messages))
	}
	return nil
}

func (b *branch) indexMessage(i int) {
	message := &b.Messages[i]
	b.weight += int64(message.Weight)
	b.thinkingWeight += int64(message.ThinkingWeight)
	if message.HasThinking {
		b.thinkingEnd = i + 1
	}
	switch {
	case message.Role == descriptor.RoleAssistant:
		b.replyStarts = append(b.replyStarts, uint32(i))
	case message.Role == descriptor.RoleUser, message.Role == descriptor.RoleResults && len(b.turnStarts) == 0:
		b.turnStarts = append(b.turnStarts, uint32(i))
	}
}

func (b *branch) indexSlot(i int) {
	slot := &b.Slots[i]
	b.updateSlotTotals(slot, 1)
	if slot.findAgedForm() != nil {
		b.mediaSlots = append(b.mediaSlots, uint32(i))
	}
	if slot.isUnchangedNotice() {
		b.noticeSlots = append(slices.Clip(b.noticeSlots), uint32(i))
		b.invalidateSavingsCaches(0)
	}
}

// updateSlotTotals adds slot to the totals if sign is 1, and subtracts it if sign is -1.
func (b *branch) updateSlotTotals(slot *slot, sign int) {
	weight := int64(sign) * slot.computeViewWeight()
	b.weight += weight
	b.removedChars += int64(sign)*int64(slot.Weight) - weight
	b.heapBytes += sign * slot.estimateHeapBytes()
	if int(slot.MessageIndex) < b.compactionIndex {
		b.compactedWeight += weight
	}
	if slot.CallIndex >= 0 && b.Calls[slot.CallIndex].isRecall() {
		b.recalledChars += int64(sign) * int64(slot.Weight)
	}
	if slot.Replacement != nil {
		b.replacementCount += sign
		b.editsChecksum += uint32(sign) * slot.computeEditChecksum(slot.Replacement)
	}
	if slot.Replacement.isServerCleared() {
		b.serverClearedCount, b.serverClearedChars = b.serverClearedCount+sign, b.serverClearedChars+int64(sign)*int64(slot.Weight)-weight
	}
	for replacement := slot.Replacement; replacement != nil; replacement = replacement.PreviousReplacement {
		if replacement.Action == actionTrim && !slices.Contains(b.trimSizes, replacement.TrimSizes) {
			b.trimSizes = append(slices.Clip(b.trimSizes), replacement.TrimSizes)
		}
	}
}

// indexLastCompaction scans the history, so it runs only when a compaction is added or removed.
func (b *branch) indexLastCompaction() {
	b.compactionIndex, b.compactedWeight, b.compactedThinkingWeight = 0, 0, 0
	for i := range b.Messages {
		if b.Messages[i].IsCompaction {
			b.compactionIndex = i
		}
	}
	for _, message := range b.Messages[:b.compactionIndex] {
		b.compactedWeight += int64(message.Weight)
		b.compactedThinkingWeight += int64(message.ThinkingWeight)
	}
	for i := range b.findFirstSlot(b.compactionIndex) {
		b.compactedWeight += b.Slots[i].computeViewWeight()
	}
}

func (s *slot) estimateHeapBytes() int {
	totalBytes := len(s.Tool) + computeArrayBytes(s.Forms)
	for i := range s.Forms {
		totalBytes += len(s.Forms[i].SpliceSpec)
	}
	for replacement := s.Replacement; replacement != nil; replacement = replacement.PreviousReplacement {
		totalBytes += int(unsafe.Sizeof(*replacement)) + len(replacement.Text)
	}
	return totalBytes
}

func (c *call) estimateHeapBytes() int {
	totalBytes := len(c.Tool) + len(c.Target) + computeArrayBytes(c.ExtraNames)
	for _, name := range c.ExtraNames {
		totalBytes += len(name)
	}
	return totalBytes
}

// countViewChars returns the estimated size of the view.
func (b *branch) countViewChars(shouldDropThinking bool) int64 {
	chars := b.weight - b.compactedWeight
	if !shouldDropThinking || len(b.replyStarts) == 0 {
		return chars
	}
	chars -= b.thinkingWeight - b.compactedThinkingWeight
	lastReplyIndex := int(b.replyStarts[len(b.replyStarts)-1])
	for i := lastReplyIndex; i == lastReplyIndex || i < len(b.Messages) && b.Messages[i].Role == descriptor.RoleAssistantItem; i++ {
		chars += int64(b.Messages[i].ThinkingWeight)
	}
	return chars
}

// findFirstUserMessage returns the index of the first user message, or -1.
func (b *branch) findFirstUserMessage() int {
	for _, turnStart := range b.turnStarts[:min(2, len(b.turnStarts))] {
		if b.Messages[turnStart].Role == descriptor.RoleUser {
			return int(turnStart)
		}
	}
	return -1
}

// findProtectedStart returns the index at which the last keepCount replies start. With fewer replies it returns 0,
// which protects the whole history.
func (b *branch) findProtectedStart(keepCount int) int {
	if keepCount < 1 || len(b.replyStarts) < keepCount {
		return 0
	}
	return int(b.replyStarts[len(b.replyStarts)-keepCount])
}

// findImageAgingEnd returns the index of the first message that keeps its images.
func (b *branch) findImageAgingEnd() int {
	completedTurnCount, agingEndIndex := 0, 0
	for i := len(b.turnStarts) - 2; i >= 0; i-- {
		if countBelow(b.replyStarts, int(b.turnStarts[i])) == countBelow(b.replyStarts, int(b.turnStarts[i+1])) {
			continue // the turn has no reply
		}
		if completedTurnCount++; completedTurnCount > imageRetentionTurns {
			return agingEndIndex
		}
		agingEndIndex = int(b.turnStarts[i])
	}
	return 0
}

// lastThinkingIndex returns the index of the last message with a thinking block, or -1.
func (b *branch) lastThinkingIndex() int { return b.thinkingEnd - 1 }

// findFirstSlot returns the index of the first slot at or after messageIndex.
func (b *branch) findFirstSlot(messageIndex int) int {
	return sort.Search(len(b.Slots), func(i int) bool { return int(b.Slots[i].MessageIndex) >= messageIndex })
}

func (b *branch) resolveToolName(slot *slot) string {
	if slot.Tool != "" || slot.CallIndex < 0 || b.Format == formatWithResultToolNames {
		return slot.Tool
	}
	return b.Calls[slot.CallIndex].Tool
}

func countBelow(sortedValues []uint32, limit int) int {
	count, _ := slices.BinarySearch(sortedValues, uint32(limit))
	return count
}
