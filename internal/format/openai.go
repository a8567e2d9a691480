package format

import (
	"bytes"
	"slices"

	"github.com/secateur/secateur/internal/descriptor"
	"github.com/secateur/secateur/internal/wire"
)

// parseOpenAIMessage parses the members that Chat messages and Responses message items have in common.
func (p *Parser) parseOpenAIMessage(message *indexedObject, assistantRole descriptor.Role) {
	p.descriptor.Role = descriptor.RoleOther
	switch content := message.get("content"); string(message.get("role").Bytes()) {
	case "user":
		blocks := p.parseBlocks(content, false)
		p.addUserBlocks(blocks...)
		p.descriptor.Role = descriptor.RoleUser
		if hasBlockKind(blocks, blockImage) && !slices.ContainsFunc(blocks, isUserText) {
			p.descriptor.Role = descriptor.RoleImages
		}
	case "assistant":
		p.descriptor.Role = assistantRole
		for _, block := range p.parseBlocks(content, true) {
			p.addWeight(block.weight)
			p.hasNonThinkingBlocks = true
		}
	case "system", "developer":
	default:
		p.addWeight(unknownRoleWeight)
	}
}

// isUserText distinguishes user input from the caption that a client adds when it forwards a tool's images in a user
// message, which is necessary if results can hold only text. A caption is short and contains "tool result".
func isUserText(block contentBlock) bool {
	const maxCaptionBytes = 200 // longer text is user input, even if it mentions a tool result
	text := block.text.bytes()
	if block.kind == blockImage || isAttachment(block) {
		return false
	}
	isCaption := len(text) <= maxCaptionBytes && bytes.Contains(bytes.ToLower(text), []byte("tool result"))
	return !isCaption
}

func resolveOpenAICacheTTL(request *Request) wire.Duration {
	options, breakpointTTL := request.Member("prompt_cache_options"), request.findLastBreakpointTTL()
	// Unless the mode is explicit, OpenAI's implicit breakpoint is the last one.
	if options.Get("mode").Is("explicit") && breakpointTTL != "" {
		return breakpointTTL
	}
	if ttl := options.Get("ttl").Text(); ttl != "" {
		return wire.Duration(ttl)
	}
	switch request.Member("prompt_cache_retention").Text() {
	case "24h":
		return "24h"
	case "in_memory", "in-memory":
		return "10m" // OpenAI documents 5 to 10 minutes of inactivity.
	}
	if breakpointTTL == "5m" || breakpointTTL == "1h" {
		return breakpointTTL // routers accept Anthropic's breakpoints in the OpenAI formats
	}
	return ""
}
