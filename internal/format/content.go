package format

import (
	"bytes"

	"github.com/secateur/secateur/internal/descriptor"
	"github.com/secateur/secateur/internal/jsonspan"
	"github.com/secateur/secateur/internal/jstext"
	"github.com/secateur/secateur/internal/wire"
)

type blockKind uint8

const (
	blockOther blockKind = iota
	blockText
	// blockMalformedText is a text block whose "text" member is not a string. OpenClaw uses the block's JSON as the
	// text.
	blockMalformedText
	blockImage
	// blockUneditable prevents all edits to the tool result that contains the block. An example is tool_reference,
	// which loads a definition that later calls depend on.
	blockUneditable
	// blockBrowserState is a browser_state block. The provider rejects a request in which the block is replaced.
	blockBrowserState
	// blockAttachment is any other block in a provider's format.
	blockAttachment
)

// maxBlocks limits the memory used for one content list. Further blocks count only towards the weight.
const maxBlocks = 4096

// contentBlock is one parsed block of a message's or a tool result's content.
type contentBlock struct {
	kind blockKind
	// span is the range that aging replaces: the entire block of an image, or the string of a text block.
	span   jsonspan.Value
	weight int
	text   rope
	// agedText is nil if aging does not change the block.
	agedText rope
	// isOpaque is set for an attachment with content besides text, and isCitable for an attachment that replies may
	// cite.
	isOpaque, isCitable bool
	// label is the name used in trim notes for an attachment without a "type" member.
	label string
	// isJSON is set if text is a serialized JSON value, so that no range of text can be copied from the message.
	isJSON bool
	// breakpointFrom and breakpointTo are the byte range of the block's cache breakpoint member.
	breakpointFrom, breakpointTo int
}

// parseBlocks parses content that is a string or a list of blocks.
func (p *Parser) parseBlocks(content jsonspan.Value, keepReferences bool) []contentBlock {
	if content.Kind() == jsonspan.String {
		return []contentBlock{p.parseTextBlock(content, keepReferences)}
	}
	var blocks []contentBlock
	for element := range content.Elements() {
		object := indexObject(element)
		switch block := p.parseBlock(&object, keepReferences); {
		case block.kind == blockOther:
		case len(blocks) < maxBlocks:
			blocks = append(blocks, block)
		default:
			blocks[maxBlocks-1] = contentBlock{kind: blockUneditable, weight: blocks[maxBlocks-1].weight + block.weight}
		}
	}
	return blocks
}

func (p *Parser) parseBlock(object *indexedObject, keepReferences bool) (block contentBlock) {
	if p.spec.parseUntypedBlock != nil {
		heapCopy := *object // Passing object itself would make the blocks of every format escape to the heap.
		return p.spec.parseUntypedBlock(p, &heapCopy, keepReferences)
	}
	isOpenClaw := p.spec.followsOpenClaw
	switch blockType := string(object.get("type").Bytes()); {
	case blockType == "text", !isOpenClaw && (blockType == "input_text" || blockType == "output_text"):
		if text := object.get("text"); text.Kind() == jsonspan.String {
			block = p.parseTextBlock(text, keepReferences)
		} else {
			block = contentBlock{kind: blockMalformedText, text: rope{{text: appendCanonical(nil, object.object)}}}
			if block.weight = block.text.measureSize().Weight; p.OmitTargets {
				block.kind = blockUneditable // a trim would store the text in the descriptor as a literal
			}
		}
	case blockType == "image", !isOpenClaw && (blockType == "image_url" || blockType == "input_image"):
		block = newImageBlock(object.object)
	case !isOpenClaw && blockType == "tool_reference":
		block.kind = blockUneditable
	case !isOpenClaw && blockType == "browser_state":
		block = contentBlock{kind: blockBrowserState, weight: p.parseAttachment(object).weight}
	case !isOpenClaw && object.object.Kind() == jsonspan.Object:
		block = p.parseAttachment(object)
	}
	if !isOpenClaw {
		for _, name := range [...]string{"cache_control", "prompt_cache_breakpoint"} {
			if key, value := object.findMember(name); value.Kind() != jsonspan.Absent {
				block.breakpointFrom, block.breakpointTo = key.From, value.To
			}
		}
	}
	return block
}

func newImageBlock(span jsonspan.Value) contentBlock {
	return contentBlock{kind: blockImage, span: span, weight: imageWeight, agedText: rope{newLiteral(agedImageText)}}
}

// newJSONBlock returns a text block with the serialized form of a structured result, which is the text that the model
// receives.
func newJSONBlock(value jsonspan.Value) contentBlock {
	text := rope{{text: appendCanonical(nil, value)}}
	return contentBlock{kind: blockText, span: value, text: text, weight: text.measureSize().Weight, isJSON: true}
}

func (p *Parser) parseTextBlock(text jsonspan.Value, keepReferences bool) contentBlock {
	block := contentBlock{kind: blockText, span: text, text: p.newRope(text)}
	block.weight = jstext.Measure(block.text.bytes()).Weight
	if !keepReferences {
		if agedText, isChanged := replaceMediaReferences(block.text); isChanged {
			block.agedText = agedText
		}
	}
	return block
}

func (b *contentBlock) computeAgedWeight() int {
	if b.agedText == nil {
		return b.weight
	}
	return b.agedText.measureSize().Weight
}

// appendAgedBlock appends the parts that replace block.span after aging.
func (p *Parser) appendAgedBlock(parts []wire.Part, block *contentBlock) []wire.Part {
	if block.kind == blockText {
		return descriptor.AppendText(block.agedText.appendTo(descriptor.AppendText(parts, `"`)), `"`)
	}
	parts = descriptor.AppendText(block.agedText.appendTo(descriptor.AppendText(parts, p.spec.listShape.BlockPrefix())), `"`)
	return descriptor.AppendText(block.appendBreakpoint(parts), "}")
}

func (b *contentBlock) appendBreakpoint(parts []wire.Part) []wire.Part {
	if b.breakpointTo == 0 {
		return parts
	}
	return descriptor.AppendCopy(descriptor.AppendText(parts, ","), b.breakpointFrom, b.breakpointTo)
}

// addUserTurn adds the content of a user message to the descriptor. parseResult identifies the blocks that are tool
// results.
func (p *Parser) addUserTurn(content jsonspan.Value, parseResult func(object *indexedObject) (toolResult, bool)) {
	p.descriptor.Role = descriptor.RoleUser
	if content.Kind() == jsonspan.String {
		p.addUserBlocks(p.parseTextBlock(content, false))
	}
	hasResults, hasUserInput := false, false
	for element := range content.Elements() {
		p.element = indexObject(element)
		if result, isResult := parseResult(&p.element); isResult {
			hasResults, p.hasUserBlocks = true, true
			p.addResult(result)
			continue
		}
		block := p.parseBlock(&p.element, false)
		isResultFile := hasResults && block.isOpaque
		if p.spec.parseUntypedBlock != nil && (block.kind == blockOther || isResultFile) {
			p.addWeight(block.weight) // neither a cache point nor a result's file is user input
			continue
		}
		hasUserInput = hasUserInput || block.kind != blockImage
		p.addUserBlocks(block)
	}
	if hasResults && !hasUserInput {
		p.descriptor.Role = descriptor.RoleResults
	}
}

// addUserBlocks adds a slot for each block that can age, and the weight of each other block.
func (p *Parser) addUserBlocks(blocks ...contentBlock) {
	for i := range blocks {
		block := &blocks[i]
		if block.kind == blockText && isRuntimeContext(block.text.bytes()) {
			p.hasRuntimeContext = true
		} else {
			p.hasUserBlocks = true
		}
		if block.agedText == nil {
			p.addWeight(block.weight)
			continue
		}
		p.addSlot(descriptor.Slot{
			From: uint32(block.span.From), To: uint32(block.span.To), Weight: clampWeight(block.weight),
			Shape: descriptor.ShapeMedia, ContentDigest: block.computeMediaDigest(),
			Forms: []descriptor.Form{{
				Kind: descriptor.FormAged, Weight: clampWeight(block.computeAgedWeight()), SpliceSpec: descriptor.PackSpliceSpec(p.appendAgedBlock(nil, block)),
			}},
		})
	}
}

// isRuntimeContext reports whether text is only the internal context that OpenClaw appends to a request, in any format.
func isRuntimeContext(text []byte) bool {
	remainder, hasPrefix := bytes.CutPrefix(bytes.TrimSpace(text), []byte("<<<BEGIN_OPENCLAW_INTERNAL_CONTEXT>>>"))
	if !hasPrefix {
		return false
	}
	_, remainder, _ = bytes.Cut(remainder, []byte("<<<END_OPENCLAW_INTERNAL_CONTEXT>>>"))
	return len(remainder) == 0
}

// computeMediaDigest hashes the block without its cache breakpoint, so the digest is stable when the client moves
// breakpoints.
func (b *contentBlock) computeMediaDigest() wire.Digest {
	if b.kind == blockText {
		return wire.ComputeDigest(b.text.bytes())
	}
	var digestInput []byte
	for key, value := range b.span.Members() {
		if key.From != b.breakpointFrom {
			digestInput = appendTextDigest(digestInput, value.Raw())
		}
	}
	return wire.ComputeDigest(digestInput)
}
