package pipeline

import (
	"fmt"
	"slices"
	"sort"

	"github.com/secateur/secateur/internal/descriptor"
	"github.com/secateur/secateur/internal/wire"
)

// formatWithResultToolNames is the format in which a result's tool name is read only from the result, never from the
// matching call.
const formatWithResultToolNames = wire.FormatOpenClaw

// maxCallDistance bounds the search for a result's call, which is nearly always among the latest calls.
const maxCallDistance = 2048

func (b *branch) historyDigest() wire.Digest {
	if len(b.Messages) == 0 {
		return 0
	}
	return b.Messages[len(b.Messages)-1].PrefixDigest
}

// historyChange keeps the first KeepCount messages of the history and appends Messages.
type historyChange struct {
	_msgpack  struct{} `msgpack:",as_array"` //nolint:unused // read by msgpack
	Format    wire.Format
	KeepCount uint32
	Messages  []descriptor.Message
}

func (b *branch) applyHistory(change *historyChange) error {
	if int(change.KeepCount) > len(b.Messages) {
		return fmt.Errorf("apply history change: keep count %d exceeds the history length %d", change.KeepCount, len(b.Messages))
	}
	if int(change.KeepCount) < len(b.Messages) {
		b.recordDisplacedItems(int(change.KeepCount))
		b.truncate(int(change.KeepCount))
	}
	b.Format, b.HistoryRevision = change.Format, b.revision
	for i := range change.Messages {
		b.appendMessage(&change.Messages[i])
	}
	if b.compactionIndex > 0 && b.compactionIndex >= int(change.KeepCount) || slices.ContainsFunc(change.Messages, func(message descriptor.Message) bool { return message.IsCompaction }) {
		b.indexLastCompaction()
	}
	return nil
}

func (b *branch) truncate(keepCount int) {
	slotCount := b.findFirstSlot(keepCount)
	callCount := b.findFirstCall(keepCount)
	for _, message := range b.Messages[keepCount:] {
		b.weight -= int64(message.Weight)
		b.thinkingWeight -= int64(message.ThinkingWeight)
	}
	for i := slotCount; i < len(b.Slots); i++ {
		b.updateSlotTotals(&b.Slots[i], -1)
	}
	for i := callCount; i < len(b.Calls); i++ {
		b.heapBytes -= b.Calls[i].estimateHeapBytes()
	}
	for b.thinkingEnd > keepCount || b.thinkingEnd > 0 && !b.Messages[b.thinkingEnd-1].HasThinking {
		b.thinkingEnd--
	}
	b.invalidateSavingsCaches(keepCount)
	b.Messages = truncateOwned(b.Messages, keepCount, b.ownsHistory)
	b.Calls = truncateOwned(b.Calls, callCount, b.ownsHistory)
	b.replyStarts = truncateOwned(b.replyStarts, countBelow(b.replyStarts, keepCount), b.ownsHistory)
	b.turnStarts = truncateOwned(b.turnStarts, countBelow(b.turnStarts, keepCount), b.ownsHistory)
	b.mediaSlots = truncateOwned(b.mediaSlots, countBelow(b.mediaSlots, slotCount), b.ownsHistory)
	if noticeCount := countBelow(b.noticeSlots, slotCount); noticeCount < len(b.noticeSlots) {
		b.noticeSlots = slices.Clip(b.noticeSlots[:noticeCount])
		b.invalidateSavingsCaches(0)
	}
	b.Slots = truncateOwned(b.Slots, slotCount, b.ownsSlots)
	b.ownsHistory, b.ownsSlots = true, true
}

// maxSpareElements bounds the capacity that truncateOwned reserves for appends.
const maxSpareElements = 32

// truncateOwned returns the first length elements in an array that the caller may overwrite. It copies a shared array.
func truncateOwned[T any](array []T, length int, isOwned bool) []T {
	if isOwned {
		return array[:length]
	}
	return append(make([]T, 0, length+min(length, maxSpareElements)), array[:length]...)
}

func (b *branch) appendMessage(messageDescriptor *descriptor.Message) {
	messageIndex := len(b.Messages)
	b.Messages = append(b.Messages, message{
		Digest: messageDescriptor.Digest, PrefixDigest: b.historyDigest().Extend(messageDescriptor.Digest), SizeBytes: messageDescriptor.Size, Weight: messageDescriptor.Weight,
		ThinkingWeight: messageDescriptor.ThinkingSaving, HasThinking: messageDescriptor.HasThinking, Role: resolveRole(b.lookupRole(messageIndex-1), messageDescriptor.Role),
		Key: messageDescriptor.Key, IsTransient: messageDescriptor.IsTransient, IsCompaction: messageDescriptor.IsCompaction,
	})
	b.indexMessage(messageIndex)
	for _, callDescriptor := range messageDescriptor.Calls {
		b.Calls = append(b.Calls, call{Call: callDescriptor, MessageIndex: uint32(messageIndex)})
		b.heapBytes += b.Calls[len(b.Calls)-1].estimateHeapBytes()
	}
	for _, slotDescriptor := range messageDescriptor.Slots {
		b.Slots = append(b.Slots, slot{Slot: slotDescriptor, MessageIndex: uint32(messageIndex), CallIndex: b.findCall(&slotDescriptor)})
		b.indexSlot(len(b.Slots) - 1)
	}
}

// buildDescriptors is the inverse of appendMessage for a range of the history.
func (b *branch) buildDescriptors(startIndex, endIndex int) []descriptor.Message {
	descriptors := make([]descriptor.Message, endIndex-startIndex)
	for i, message := range b.Messages[startIndex:endIndex] {
		descriptors[i] = descriptor.Message{
			Digest: message.Digest, Size: message.SizeBytes, Weight: message.Weight, ThinkingSaving: message.ThinkingWeight, HasThinking: message.HasThinking,
			Role: message.Role, Key: message.Key, IsTransient: message.IsTransient, IsCompaction: message.IsCompaction,
		}
	}
	for _, slot := range b.Slots[b.findFirstSlot(startIndex):b.findFirstSlot(endIndex)] {
		messageDescriptor := &descriptors[int(slot.MessageIndex)-startIndex]
		messageDescriptor.Slots = append(messageDescriptor.Slots, slot.Slot)
	}
	for _, call := range b.Calls[b.findFirstCall(startIndex):b.findFirstCall(endIndex)] {
		messageDescriptor := &descriptors[int(call.MessageIndex)-startIndex]
		messageDescriptor.Calls = append(messageDescriptor.Calls, call.Call)
	}
	return descriptors
}

func (b *branch) findFirstCall(messageIndex int) int {
	return sort.Search(len(b.Calls), func(i int) bool { return int(b.Calls[i].MessageIndex) >= messageIndex })
}

// lookupRole returns the role of message i, or RoleOther if i is out of range.
func (b *branch) lookupRole(i int) descriptor.Role {
	if i < 0 || i >= len(b.Messages) {
		return descriptor.RoleOther
	}
	return b.Messages[i].Role
}

func isReply(role descriptor.Role) bool {
	return role == descriptor.RoleAssistant || role == descriptor.RoleAssistantItem
}

func resolveRole(previousRole, role descriptor.Role) descriptor.Role {
	switch {
	case role == descriptor.RoleImages && previousRole == descriptor.RoleResults:
		return descriptor.RoleResults
	case role == descriptor.RoleImages:
		return descriptor.RoleUser
	case role == descriptor.RoleAssistantItem && !isReply(previousRole):
		return descriptor.RoleAssistant
	}
	return role
}

// findCall returns the index of the latest call with the result's ID, because clients reuse IDs, or -1. Calls of one
// reply that share an ID are matched to results in order.
func (b *branch) findCall(result *descriptor.Slot) int32 {
	if result.Shape == descriptor.ShapeMedia || len(b.replyStarts) == 0 {
		return -1
	}
	replyIndex := b.replyStarts[len(b.replyStarts)-1]
	callIndexes := make([]int32, 0, 4) // latest first
	for i := len(b.Calls) - 1; i >= max(0, len(b.Calls)-maxCallDistance) && (len(callIndexes) == 0 || b.Calls[i].MessageIndex >= replyIndex); i-- {
		if b.Calls[i].ID == result.CallID {
			callIndexes = append(callIndexes, int32(i))
		}
	}
	for i := len(b.Slots) - 1; len(callIndexes) > 1 && i >= 0 && b.Slots[i].MessageIndex > replyIndex; i-- {
		if b.Slots[i].isResult() && b.Slots[i].CallID == result.CallID {
			callIndexes = callIndexes[:len(callIndexes)-1]
		}
	}
	if len(callIndexes) == 0 {
		return -1
	}
	return callIndexes[len(callIndexes)-1]
}
