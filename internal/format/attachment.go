package format

import (
	"cmp"
	"slices"
	"strings"

	"github.com/secateur/secateur/internal/jsonspan"
)

const (
	// base64BytesPerChar is the approximate number of base64 PDF bytes that cost as much as one character of text.
	base64BytesPerChar = 10
	// A trim note lists at most maxNotedTypes block types, each at most maxTypeBytes long.
	maxNotedTypes, maxTypeBytes = 4, 32
)

// parseAttachment parses a block that is neither text nor an image: a document, a search result, or the call or result
// of a server-side tool. It inspects member names instead of block types, because providers keep adding types.
func (p *Parser) parseAttachment(object *indexedObject) contentBlock {
	block := contentBlock{kind: blockAttachment, span: object.object}
	p.readAttachmentObject(&block, object)
	block.isCitable = hasCitationsEnabled(object)
	return block
}

// hasCitationsEnabled reports whether later replies may cite the block by index. The provider validates those indexes.
func hasCitationsEnabled(object *indexedObject) bool {
	return object.get("citations").Get("enabled").IsTrue()
}

// newFileBlock returns an attachment that contains only a file or a file reference.
func newFileBlock(span jsonspan.Value, label string, encodedData jsonspan.Value) contentBlock {
	block := contentBlock{kind: blockAttachment, span: span, label: label}
	block.addFile(len(encodedData.Raw()))
	return block
}

// addUneditableWeight adds the weight, at least minWeight, of a block or item that is never edited.
func (p *Parser) addUneditableWeight(object *indexedObject, minWeight int) {
	p.addWeight(max(minWeight, p.parseAttachment(object).weight))
}

// readAttachmentObject recursively adds an object's text and weight to block. Images, inline file data and file
// references are weighted as files, metadata members are skipped, and all other strings count as text.
func (p *Parser) readAttachmentObject(block *contentBlock, object *indexedObject) {
	blockType := object.get("type").Text()
	switch blockType {
	case "image", "input_image", "computer_screenshot", "image_generation_call":
		block.addFile(0)
		return
	}
	for key, value := range object.object.Members() {
		switch name := key.Text(); {
		case !isSet(value):
		// Inline file data.
		case name == "file_data", name == "data" && value.Kind() == jsonspan.String && (blockType == "base64" || isSet(object.get("format"))):
			block.addFile(len(value.Raw()))
		// A file reference. In a tool's output, file_id identifies a generated file and has no weight.
		case name == "file_url", name == "url" && blockType == "url", name == "file_id" && !strings.HasSuffix(blockType, "_output"):
			block.addFile(0)
		case !isMetadataKey(name):
			p.readAttachmentValue(block, value)
		}
	}
}

func isMetadataKey(key string) bool {
	switch key {
	case "type", "id", "status", "role", "media_type", "caller", "cache_control", "prompt_cache_breakpoint", "thoughtSignature", "thought_signature":
		return true
	}
	return strings.HasSuffix(key, "_id")
}

func (p *Parser) readAttachmentValue(block *contentBlock, value jsonspan.Value) {
	switch value.Kind() {
	case jsonspan.Object:
		object := indexObject(value)
		p.readAttachmentObject(block, &object)
	case jsonspan.Array:
		for element := range value.Elements() {
			p.readAttachmentValue(block, element)
		}
	case jsonspan.String:
		text := p.newRope(value)
		if block.weight += text.measureSize().Weight; len(block.text) >= maxBlocks {
			block.isOpaque = true // further strings count only towards the weight
			return
		}
		if len(block.text) > 0 {
			block.text = append(block.text, newLiteral("\n"))
		}
		block.text = append(block.text, text...)
	}
}

func (b *contentBlock) addFile(encodedBytes int) {
	b.weight, b.isOpaque = b.weight+max(imageWeight, encodedBytes/base64BytesPerChar), true
}

func isAttachment(block contentBlock) bool { return block.kind == blockAttachment }

// buildAttachmentsNote returns the note that is appended after trimming, so that the trim cannot remove it. It returns
// nil for a result without attachments.
func buildAttachmentsNote(blocks []contentBlock) rope {
	var blockTypes []string
	for _, block := range blocks {
		if !isAttachment(block) || len(blockTypes) == maxNotedTypes {
			continue
		}
		blockType := cmp.Or(block.label, block.span.Get("type").Text())
		if blockType == "" || len(blockType) > maxTypeBytes {
			blockType = "block"
		}
		if !slices.Contains(blockTypes, blockType) {
			blockTypes = append(blockTypes, blockType)
		}
	}
	if blockTypes == nil {
		return nil
	}
	return rope{newLiteral("\n[Removed during context pruning, but for any text above: " + strings.Join(blockTypes, ", ") + "]")}
}
