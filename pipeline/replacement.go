package pipeline

import (
	"fmt"

	"github.com/secateur/secateur/internal/descriptor"
	"github.com/secateur/secateur/internal/wire"
)

// action is the effect of a replacement on its slot. A later round may only change it to a higher value.
type action uint8

const (
	actionAged action = iota
	actionTrim
	actionClear
	actionStub
	// actionServerClear makes no edit: the provider clears the result. The replacement's Text lists the tools that its
	// round excluded, one per line.
	actionServerClear
)

func (a action) String() string { return [...]string{"aged", "soft", "hard", "stub", "server"}[a] }

// slotReplacement holds everything that determines a slot's bytes in the view. It is immutable once set.
type slotReplacement struct {
	Action action
	// IsAged and TrimSizes select the form of a trim.
	IsAged bool
	// HasErrorTail appends an error's last lines to the Text of a stub.
	HasErrorTail bool
	// IsFromRound is false for per-turn image aging.
	IsFromRound bool
	TrimSizes   descriptor.TrimSizes
	Text        string
	TextWeight  uint32
	// KeepCount is the number of assistant messages that the round protected.
	KeepCount uint32
	Version   uint64
	// PreviousReplacement becomes active again if this replacement's round is rolled back.
	PreviousReplacement *slotReplacement
}

// replacementChange sets a slot's replacement, or removes it if Replacement is nil.
type replacementChange struct {
	_msgpack    struct{} `msgpack:",as_array"` //nolint:unused // read by msgpack
	SlotIndex   uint32
	Replacement *slotReplacement
}

func (sr *slotReplacement) isEdit() bool { return sr != nil && sr.Action != actionServerClear }

func (s *slot) findAgedForm() *descriptor.Form {
	return s.FindForm(descriptor.FormAged, descriptor.TrimSizes{})
}

func (s *slot) isResult() bool { return s.Shape != descriptor.ShapeMedia }

func (s *slot) isCleared() bool { return s.Replacement != nil && s.Replacement.Action >= actionClear }

// findReplacementForm returns the form that replacement builds from the slot's own bytes, or nil.
func (s *slot) findReplacementForm(replacement *slotReplacement) *descriptor.Form {
	switch {
	case replacement.Action == actionAged:
		return s.findAgedForm()
	case replacement.Action == actionTrim:
		return s.FindTrimForm(replacement.TrimSizes, replacement.IsAged)
	case replacement.HasErrorTail:
		return s.FindForm(descriptor.FormErrorTail, descriptor.TrimSizes{})
	}
	return nil
}

// supportsReplacement reports whether the slot has the shape and form that replacement requires.
func (s *slot) supportsReplacement(replacement *slotReplacement) bool {
	if replacement == nil {
		return true
	}
	needsForm := replacement.Action <= actionTrim || replacement.HasErrorTail
	hasRequiredShape := s.isResult() || replacement.Action == actionAged
	return hasRequiredShape && (!needsForm || s.findReplacementForm(replacement) != nil)
}

func (s *slot) computeViewWeight() int64 { return s.computeReplacedWeight(s.Replacement) }

func (s *slot) computeReplacedWeight(replacement *slotReplacement) int64 {
	if replacement == nil {
		return int64(s.Weight)
	}
	weight := int64(replacement.TextWeight)
	if form := s.findReplacementForm(replacement); form != nil {
		weight += int64(form.Weight)
	}
	return weight
}

// appendView appends the parts that substitute for a slot with a replacement.
func (s *slot) appendView(parts []wire.Part) []wire.Part {
	var spliceSpec descriptor.SpliceSpec
	if form := s.findReplacementForm(s.Replacement); form != nil {
		spliceSpec = form.SpliceSpec
	}
	if s.Replacement.Action == actionAged {
		return spliceSpec.AppendTo(parts)
	}
	frame := s.Shape.Frame()
	parts = descriptor.AppendString(descriptor.AppendText(parts, frame.Prefix), s.Replacement.Text)
	parts = descriptor.AppendText(spliceSpec.AppendTo(parts), frame.TextSuffix)
	if breakpointForm := s.FindForm(descriptor.FormPreservedMembers, descriptor.TrimSizes{}); breakpointForm != nil {
		parts = breakpointForm.SpliceSpec.AppendTo(parts)
	}
	return descriptor.AppendText(parts, frame.Terminator)
}

func (b *branch) setReplacement(slotIndex int, replacement *slotReplacement) error {
	if slotIndex >= len(b.Slots) || !b.Slots[slotIndex].supportsReplacement(replacement) {
		return fmt.Errorf("set replacement: slot %d of %d is out of range or does not support the replacement", slotIndex, len(b.Slots))
	}
	b.Slots, b.ownsSlots = truncateOwned(b.Slots, len(b.Slots), b.ownsSlots), true
	slot := &b.Slots[slotIndex]
	b.invalidateSavingsCaches(int(slot.MessageIndex))
	b.updateSlotTotals(slot, -1)
	slot.Replacement = replacement
	b.updateSlotTotals(slot, 1)
	return nil
}

func (b *branch) applyReplacementChanges(changes []replacementChange) error {
	for _, change := range changes {
		replacement := change.Replacement
		if replacement == nil {
			b.invalidateEdits()
		} else if int(change.SlotIndex) < len(b.Slots) {
			versionedReplacement := *replacement
			versionedReplacement.Version, versionedReplacement.PreviousReplacement = b.revision, b.Slots[change.SlotIndex].Replacement
			replacement, b.EditsVersion = &versionedReplacement, b.revision
		}
		if err := b.setReplacement(int(change.SlotIndex), replacement); err != nil {
			return err
		}
	}
	return nil
}

func (b *branch) invalidateEdits() { b.EditsVersion, b.EditsResetRevision = b.revision, b.revision }

// buildEdits returns the edit of each message, from startIndex onward, that has a replacement newer than version.
func (b *branch) buildEdits(startIndex int, version uint64) []wire.Edit {
	edits := []wire.Edit{}
	if version == b.EditsVersion {
		return edits
	}
	for startSlot, endSlot := b.findFirstSlot(startIndex), 0; startSlot < len(b.Slots); startSlot = endSlot {
		messageIndex, isChanged := b.Slots[startSlot].MessageIndex, false
		for endSlot = startSlot; endSlot < len(b.Slots) && b.Slots[endSlot].MessageIndex == messageIndex; endSlot++ {
			isChanged = isChanged || b.Slots[endSlot].Replacement.isEdit() && b.Slots[endSlot].Replacement.Version > version
		}
		if isChanged {
			edits = append(edits, b.buildEdit(b.Slots[startSlot:endSlot]))
		}
	}
	return edits
}

func (b *branch) buildEdit(slots []slot) wire.Edit {
	messageIndex := slots[0].MessageIndex
	parts, offset, sizeBytes := make([]wire.Part, 0, 4), 0, int(b.Messages[messageIndex].SizeBytes)
	for i := range slots {
		if slot := &slots[i]; slot.Replacement.isEdit() {
			parts = slot.appendView(descriptor.AppendCopy(parts, offset, int(slot.From)))
			offset = int(slot.To)
		}
	}
	return wire.Edit{Index: int(messageIndex), Size: sizeBytes, Parts: descriptor.AppendCopy(parts, offset, sizeBytes)}
}
