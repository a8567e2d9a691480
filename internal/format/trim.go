package format

import (
	"fmt"
	"slices"

	"github.com/secateur/secateur/internal/descriptor"
	"github.com/secateur/secateur/internal/jstext"
)

// attachmentNoteBit is set in TrimSizes.Max for a trim that includes the text of a result's attachments and lists their
// types. No valid setting is large enough to set the bit. A replacement stored in format version 1 lacks the bit, so it
// still resolves to the bytes that were originally sent.
const attachmentNoteBit = 1 << 31

// addTrims precomputes a result's soft trims: the trim for new rounds, and the trims that an inherited replacement may
// require. A result with attachments gets two variants: one that ignores the attachments, which only inherited
// replacements use, and one with attachmentNoteBit.
func (p *Parser) addTrims(slot *descriptor.Slot, fullInput trimInput) {
	textOnlyInput := fullInput
	if fullInput.note = buildAttachmentsNote(fullInput.blocks); fullInput.note != nil {
		textOnlyInput.blocks = removeAttachments(fullInput.blocks)
	}
	for i, sizes := range p.TrimSizes {
		flaggedSizes := sizes
		flaggedSizes.Max |= attachmentNoteBit
		if sizes != flaggedSizes {
			textOnlyInput.addTrimForms(slot, descriptor.Form{Sizes: sizes, IsInherited: i > 0 || fullInput.note != nil})
		}
		needsNoteVariant := fullInput.note != nil && (i == 0 || sizes == flaggedSizes)
		if needsNoteVariant && slot.FindForm(descriptor.FormTrimmed, flaggedSizes) == nil {
			fullInput.addTrimForms(slot, descriptor.Form{Sizes: flaggedSizes, IsInherited: i > 0})
		}
	}
}

func removeAttachments(blocks []contentBlock) []contentBlock {
	if !hasBlockKind(blocks, blockAttachment) {
		return blocks
	}
	return slices.DeleteFunc(slices.Clone(blocks), isAttachment)
}

// trimInput is the content of a result to be trimmed.
type trimInput struct {
	blocks []contentBlock
	// note is appended to every trim.
	note                        rope
	hasAgedForm, keepReferences bool
}

// addTrimForms adds the soft trim of the original result and, if it differs, the soft trim of the aged result.
func (t *trimInput) addTrimForms(slot *descriptor.Slot, form descriptor.Form) {
	text := joinBlockText(t.blocks, false)
	trimmedText := t.trimWithNote(text, form.Sizes, hasBlockKind(t.blocks, blockImage))
	form.Kind = descriptor.FormTrimmed
	addTextForm(slot, form, trimmedText)

	isDifferentWhenAged := t.hasAgedForm
	if t.hasAgedForm {
		trimmedText = t.trimWithNote(joinBlockText(t.blocks, true), form.Sizes, false)
	}
	// OpenClaw ages the view again after a round, and joining the head and tail can form a new media reference.
	if trimmedText != nil && !t.keepReferences && (t.hasAgedForm || mayContainMediaReference(text.bytes())) {
		var isChanged bool
		trimmedText, isChanged = replaceMediaReferences(trimmedText)
		isDifferentWhenAged = isDifferentWhenAged || isChanged
	}
	if form.Kind = descriptor.FormAgedTrimmed; isDifferentWhenAged && !addTextForm(slot, form, trimmedText) {
		slot.Forms = append(slot.Forms, form)
	}
}

// trimWithNote returns the trimmed text followed by t.note, or nil if no trim applies. Text below the threshold still
// gets a form if that removes an image or a file.
func (t *trimInput) trimWithNote(text rope, sizes descriptor.TrimSizes, removesImage bool) rope {
	sizes.Max &^= attachmentNoteBit
	trimmedText := trimText(text, sizes)
	switch {
	case trimmedText != nil:
		return append(trimmedText, t.note...)
	case removesImage || slices.ContainsFunc(t.blocks, func(block contentBlock) bool { return block.isOpaque }):
		return slices.Concat(text, t.note)
	}
	return nil
}

// trimText returns the head and tail of text followed by a trim note, or nil if text does not exceed the threshold.
func trimText(text rope, sizes descriptor.TrimSizes) rope {
	fullText := text.bytes()
	maxUntrimmedChars := max(int(sizes.Max), int(sizes.Head)+int(sizes.Tail))
	if len(fullText) <= maxUntrimmedChars {
		return nil
	}
	charCount := jstext.Measure(fullText).Length
	if charCount <= maxUntrimmedChars {
		return nil
	}
	headBytes, tailBytes := int(sizes.Head), int(sizes.Tail)
	if charCount != len(fullText) { // otherwise the text is ASCII, with one byte per code unit
		headBytes, tailBytes = jstext.CountHeadBytes(fullText, headBytes), jstext.CountTailBytes(fullText, tailBytes)
	}
	head, _ := text.splitAt(headBytes)
	_, tail := text.splitAt(len(fullText) - tailBytes)
	note := fmt.Sprintf("\n\n[Tool result trimmed: kept first %d chars and last %d chars of %d chars.]", sizes.Head, sizes.Tail, charCount)
	return slices.Concat(head, rope{newLiteral("\n...\n")}, tail, rope{newLiteral(note)})
}
