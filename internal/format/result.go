package format

import (
	"bytes"
	"regexp"
	"slices"

	"github.com/secateur/secateur/internal/descriptor"
	"github.com/secateur/secateur/internal/jsonspan"
	"github.com/secateur/secateur/internal/jstext"
	"github.com/secateur/secateur/internal/wire"
)

const (
	trimmedImageText = "[image removed during context pruning]"
	// errorTailLines and errorTailChars bound the end of an error result that extractErrorTail returns.
	errorTailLines = 5
	errorTailChars = 400
	// maxSpliceParts limits the size of a splice. A form that needs more parts is omitted.
	maxSpliceParts = 512
)

// toolResult is the format-independent representation of a parsed tool result.
type toolResult struct {
	content        jsonspan.Value
	callID         jsonspan.Value
	tool           string
	metadataHash   uint32
	isError        bool
	keepReferences bool

	// blocks and shape are set if content is neither a string nor a list of blocks.
	blocks []contentBlock
	shape  descriptor.Shape
	// preservedParts copies the members of such content that a replacement must preserve.
	preservedParts []wire.Part
}

// addResult adds a slot for result and precomputes every form that a round may select: the preserved members, the aged
// content, the soft trims and the error tail. A round therefore never reads the message body. A result without content,
// or with an uneditable block, adds only its weight.
func (p *Parser) addResult(result toolResult) {
	blocks := result.blocks
	if blocks == nil {
		blocks, result.shape = p.parseBlocks(result.content, result.keepReferences), p.spec.listShape
	}
	slot := descriptor.Slot{
		From: uint32(result.content.From), To: uint32(result.content.To), Shape: result.shape,
		CallID: hashID(result.callID), MetadataHash: result.metadataHash, Tool: result.tool,
	}
	// OpenClaw neither counts nor trims a result that is a plain string.
	isCounted := result.content.Kind() == jsonspan.Array || !p.spec.followsOpenClaw
	if result.content.Kind() == jsonspan.String && isCounted {
		slot.Shape = descriptor.ShapeString
	}
	var digestInput []byte
	preservedParts := result.preservedParts
	weight, agedWeight := 0, 0
	for i := range blocks {
		block := &blocks[i]
		if isCounted {
			weight, agedWeight = weight+block.weight, agedWeight+block.computeAgedWeight()
		}
		if block.kind == blockText {
			digestInput = appendTextDigest(digestInput, block.text.bytes())
		}
		if block.breakpointTo != 0 {
			preservedParts = block.appendBreakpoint(nil)
		}
	}
	if result.content.Kind() == jsonspan.Absent || hasBlockKind(blocks, blockUneditable) {
		p.addWeight(weight)
		return
	}
	hasBrowserState := hasBlockKind(blocks, blockBrowserState)
	if hasBrowserState {
		digestInput = append(digestInput, 0) // changes the digest, so that the slot inherits no replacement from a release that edited such results
	}
	slot.Weight, slot.ContentDigest = clampWeight(weight), wire.ComputeDigest(digestInput)
	requiresProtection := func(block contentBlock) bool { return block.isCitable || containsUserInput(block) }
	if !p.spec.followsOpenClaw && (hasBrowserState || slices.ContainsFunc(blocks, requiresProtection)) {
		// A protected result keeps its slot and forms, so that the IDs of later results and any existing replacement
		// stay valid.
		slot.Tool = descriptor.ProtectedResult
	}
	addForm(&slot, descriptor.Form{Kind: descriptor.FormPreservedMembers}, preservedParts)
	hasAgedForm := addForm(&slot, descriptor.Form{Kind: descriptor.FormAged, Weight: clampWeight(agedWeight)}, p.buildAgedContent(result.content, blocks))
	// A trim of serialized JSON would put content in the descriptor, so with OmitTargets such a result can only be
	// cleared.
	wouldStoreContent := p.OmitTargets && slices.ContainsFunc(blocks, func(block contentBlock) bool { return block.isJSON })
	if isCounted && !hasBrowserState && !wouldStoreContent {
		p.addTrims(&slot, trimInput{blocks: blocks, hasAgedForm: hasAgedForm, keepReferences: result.keepReferences})
		if outputBlocks := removeAttachments(blocks); result.isError || p.hasFailureText(outputBlocks) {
			addTextForm(&slot, descriptor.Form{Kind: descriptor.FormErrorTail}, extractErrorTail(joinBlockText(outputBlocks, false)))
		}
	}
	if isUnchangedNotice(blocks) {
		slot.Forms = append(slot.Forms, descriptor.Form{Kind: descriptor.FormUnchanged})
	}
	slot.Forms = slices.Clip(slot.Forms)
	if p.onResult != nil {
		p.onResult(blocks)
	}
	p.addSlot(slot)
}

func hasBlockKind(blocks []contentBlock, kind blockKind) bool {
	return slices.ContainsFunc(blocks, func(block contentBlock) bool { return block.kind == kind })
}

func addForm(slot *descriptor.Slot, form descriptor.Form, parts []wire.Part) bool {
	if len(parts) == 0 || len(parts) > maxSpliceParts {
		return false
	}
	form.SpliceSpec = descriptor.PackSpliceSpec(parts)
	slot.Forms = append(slot.Forms, form)
	return true
}

func addTextForm(slot *descriptor.Slot, form descriptor.Form, text rope) bool {
	form.Weight = clampWeight(text.measureSize().Weight)
	return addForm(slot, form, text.appendTo(nil))
}

// buildAgedContent returns splice parts for content with each block replaced by its aged form, or nil if no block ages.
func (p *Parser) buildAgedContent(content jsonspan.Value, blocks []contentBlock) []wire.Part {
	var parts []wire.Part
	copiedOffset := content.From
	for i := range blocks {
		if block := &blocks[i]; block.agedText != nil {
			parts = p.appendAgedBlock(descriptor.AppendCopy(parts, copiedOffset, block.span.From), block)
			copiedOffset = block.span.To
		}
	}
	if parts == nil {
		return nil
	}
	return descriptor.AppendCopy(parts, copiedOffset, content.To)
}

func joinBlockText(blocks []contentBlock, isAged bool) rope {
	var text rope
	for _, block := range blocks {
		if block.kind == blockOther || isAttachment(block) && block.text == nil {
			continue
		}
		if len(text) > 0 {
			text = append(text, newLiteral("\n"))
		}
		switch {
		case isAged && block.agedText != nil:
			text = append(text, block.agedText...)
		case block.kind == blockImage:
			text = append(text, newLiteral(trimmedImageText))
		default:
			text = append(text, block.text...)
		}
	}
	return text
}

func extractErrorTail(text rope) rope {
	fullText := bytes.TrimRight(text.bytes(), " \t\r\n")
	start := len(fullText) - jstext.CountTailBytes(fullText, errorTailChars)
	for bytes.Count(fullText[start:], []byte("\n")) >= errorTailLines {
		start += bytes.IndexByte(fullText[start:], '\n') + 1
	}
	text, _ = text.splitAt(len(fullText))
	_, text = text.splitAt(start)
	return text
}

var failurePattern = regexp.MustCompile(
	`(?i)^\W*(error|traceback)\b|(exited with code|exit code:|"exit_code":|"returncode":|<returncode>) ?-?[1-9]|"status": ?"error"`)

// hasFailureText is a heuristic for formats without an error flag. It reports whether the first maxSearchBytes of the
// result:
//   - start with "error" or "traceback";
//   - contain a non-zero exit code; or
//   - contain "status": "error".
func (p *Parser) hasFailureText(blocks []contentBlock) bool {
	const maxSearchBytes = 160
	if !p.spec.lacksErrorFlag || len(blocks) == 0 {
		return false
	}
	text := blocks[0].text.bytes()
	return failurePattern.Match(text[:min(len(text), maxSearchBytes)])
}
