package pipeline

import (
	"fmt"
	"slices"

	"github.com/secateur/secateur/internal/align"
	"github.com/secateur/secateur/internal/wire"
)

// pendingRewrite holds the messages that a new history replaces until its last page arrives and their replacements can
// be transferred.
type pendingRewrite struct {
	_msgpack struct{} `msgpack:",as_array"` //nolint:unused // read by msgpack
	// PrefixLength is the number of unchanged leading messages, out of PreviousLength.
	PrefixLength, PreviousLength uint32
	DisplacedItems               []alignmentItem
}

// alignmentItem is a slot, or a message without slots, which serves as a reference point for the alignment.
type alignmentItem struct {
	_msgpack      struct{} `msgpack:",as_array"` //nolint:unused // read by msgpack
	ContentDigest wire.Digest
	IDHash        uint64
	IsSlot        bool
	Replacement   *slotReplacement
}

// alignment completes a pendingRewrite. The result is recorded instead of recomputed on replay, so that the alignment
// rules can change without changing past decisions.
type alignment struct {
	_msgpack struct{} `msgpack:",as_array"` //nolint:unused // read by msgpack
	// IndexPairs pairs the index of a displaced item with the index of the slot that inherits its replacement. Only
	// format version 1 sets it.
	IndexPairs [][2]uint32
	// IsCompaction is true if the rewrite replaced the start of the conversation and shortened the history.
	IsCompaction bool
}

// inheritanceRun transfers the replacements of SlotCount displaced slots, starting at item SourceIndex, to consecutive
// slots starting at TargetIndex.
type inheritanceRun struct {
	_msgpack                            struct{} `msgpack:",as_array"` //nolint:unused // read by msgpack
	SourceIndex, TargetIndex, SlotCount uint32
}

func (b *branch) listAlignmentItems(startIndex, endIndex int) []alignmentItem {
	items := make([]alignmentItem, 0, endIndex-startIndex)
	slotIndex := b.findFirstSlot(startIndex)
	for i := startIndex; i < endIndex; i++ {
		if slotIndex == len(b.Slots) || int(b.Slots[slotIndex].MessageIndex) != i {
			items = append(items, alignmentItem{ContentDigest: b.Messages[i].Digest})
		}
		for ; slotIndex < len(b.Slots) && int(b.Slots[slotIndex].MessageIndex) == i; slotIndex++ {
			slot := &b.Slots[slotIndex]
			items = append(items, alignmentItem{ContentDigest: slot.ContentDigest, IDHash: slot.CallID ^ uint64(slot.MetadataHash), IsSlot: true, Replacement: slot.Replacement})
		}
	}
	return items
}

func convertAlignmentItems(items []alignmentItem) []align.Item {
	convertedItems := make([]align.Item, len(items))
	for i, item := range items {
		convertedItems[i] = align.Item{Content: uint64(item.ContentDigest), IDs: item.IDHash, IsLandmark: !item.IsSlot}
	}
	return convertedItems
}

func hasReplacement(item alignmentItem) bool { return item.Replacement != nil }

// recordDisplacedItems adds the messages from index keepCount onward to the pending rewrite before they are truncated.
func (b *branch) recordDisplacedItems(keepCount int) {
	rewrite := pendingRewrite{PrefixLength: uint32(len(b.Messages)), PreviousLength: uint32(len(b.Messages))}
	if b.PendingRewrite != nil {
		rewrite = *b.PendingRewrite
	}
	// Messages after the prefix came from pages of this rewrite and have no replacements yet.
	if keepCount >= int(rewrite.PrefixLength) {
		return
	}
	removedItems := b.listAlignmentItems(keepCount, int(rewrite.PrefixLength))
	if slices.ContainsFunc(removedItems, hasReplacement) {
		b.invalidateEdits()
	}
	rewrite.PrefixLength, rewrite.DisplacedItems = uint32(keepCount), append(removedItems, rewrite.DisplacedItems...)
	b.PendingRewrite = &rewrite
}

func (b *branch) computeAlignment() (rewriteAlignment *alignment, runs []inheritanceRun) {
	previousItems, prefixLength := b.PendingRewrite.DisplacedItems, int(b.PendingRewrite.PrefixLength)
	rewriteAlignment = &alignment{IsCompaction: prefixLength <= max(0, b.findFirstUserMessage()) && len(b.Messages) < int(b.PendingRewrite.PreviousLength)}
	if !slices.ContainsFunc(previousItems, hasReplacement) {
		return rewriteAlignment, runs
	}
	currentItems := b.listAlignmentItems(prefixLength, len(b.Messages))
	slotIndex, lastSourceIndex := b.findFirstSlot(prefixLength), 0
	for i, sourceIndex := range align.MatchItems(convertAlignmentItems(previousItems), convertAlignmentItems(currentItems)) {
		if !currentItems[i].IsSlot {
			continue
		}
		if sourceIndex != align.NoMatch && b.canInherit(&b.Slots[slotIndex], previousItems[sourceIndex].Replacement) {
			if lastRunIndex := len(runs) - 1; lastRunIndex >= 0 && canExtendRun(previousItems, lastSourceIndex, sourceIndex, slotIndex-int(runs[lastRunIndex].TargetIndex+runs[lastRunIndex].SlotCount)) {
				runs[lastRunIndex].SlotCount = uint32(slotIndex) - runs[lastRunIndex].TargetIndex + 1
			} else {
				runs = append(runs, inheritanceRun{SourceIndex: uint32(sourceIndex), TargetIndex: uint32(slotIndex), SlotCount: 1})
			}
			lastSourceIndex = sourceIndex
		}
		slotIndex++
	}
	return rewriteAlignment, runs
}

// canExtendRun reports whether exactly gapSlotCount slots, none with a replacement, lie between the items at firstIndex
// and secondIndex.
func canExtendRun(items []alignmentItem, firstIndex, secondIndex, gapSlotCount int) bool {
	for i := firstIndex + 1; i < secondIndex && gapSlotCount >= 0; i++ {
		if items[i].Replacement != nil {
			return false
		}
		if items[i].IsSlot {
			gapSlotCount--
		}
	}
	return firstIndex < secondIndex && gapSlotCount == 0
}

func (b *branch) canInherit(slot *slot, replacement *slotReplacement) bool {
	if replacement == nil || !slot.supportsReplacement(replacement) {
		return false
	}
	// The protected tail is computed from the replacement's own round, so that raising `keepLastAssistants` reverts no
	// replacement.
	return !replacement.IsFromRound || int(slot.MessageIndex) < b.findProtectedStart(int(replacement.KeepCount))
}

func (b *branch) applyAlignment(rewriteAlignment *alignment, runs []inheritanceRun) error {
	if b.PendingRewrite == nil {
		return fmt.Errorf("apply alignment: branch %d has no pending rewrite", b.ID)
	}
	for _, pair := range rewriteAlignment.IndexPairs {
		runs = append(runs, inheritanceRun{SourceIndex: pair[0], TargetIndex: pair[1], SlotCount: 1})
	}
	for _, run := range runs {
		if err := b.applyInheritanceRun(run); err != nil {
			return err
		}
	}
	if b.PendingRewrite = nil; rewriteAlignment.IsCompaction {
		b.ServerCleared, b.UsageTotals = wire.ServerCleared{}, usageTotals{StaticPrefixTokens: b.UsageTotals.StaticPrefixTokens, LastRevision: b.UsageTotals.LastRevision}
	}
	return nil
}

func (b *branch) applyInheritanceRun(run inheritanceRun) error {
	b.invalidateEdits()
	for sourceIndex, targetIndex := int(run.SourceIndex), run.TargetIndex; targetIndex-run.TargetIndex < run.SlotCount; sourceIndex++ {
		if sourceIndex >= len(b.PendingRewrite.DisplacedItems) {
			return fmt.Errorf("inherit replacement: source index %d is out of range for %d displaced items", sourceIndex, len(b.PendingRewrite.DisplacedItems))
		}
		if item := &b.PendingRewrite.DisplacedItems[sourceIndex]; item.IsSlot {
			if err := b.setReplacement(int(targetIndex), item.Replacement); err != nil {
				return err
			}
			targetIndex++
		}
	}
	return nil
}
