package fakeprovider

import (
	"fmt"
	"slices"
	"strings"

	"github.com/tidwall/gjson"
)

func (p *prompt) parseChat() *requestError {
	messages := p.body.Get("messages")
	if !messages.IsArray() || len(messages.Array()) == 0 {
		return newBadRequestError("messages: at least one message is required")
	}
	var pendingCalls pendingCallList
	followsToolResult := false
	for i, message := range messages.Array() {
		role, content := message.Get("role").Str, message.Get("content")
		if role != "tool" && len(pendingCalls) > 0 {
			break
		}
		path := fmt.Sprintf("messages[%d]", i)
		block := p.appendBlock(path, role, p.extractThinking(path, message))
		if rejection := checkParts(block, content, "input_text"); rejection != nil {
			return rejection
		}
		switch role {
		case "tool":
			id := message.Get("tool_call_id").Str
			if _, found := pendingCalls.remove(id); !found {
				return newBadRequestError("%s: tool message %s must answer a preceding message with 'tool_calls'", block.path, id)
			}
			p.turnResultCount++
		case "assistant":
			for _, call := range message.Get("tool_calls").Array() {
				pendingCalls = append(pendingCalls, pendingCall{call.Get("id").Str, call})
			}
		case "user":
			// The images of a tool result are sent in the next user message, which does not start a turn.
			if _, imageCount := measureContent(content); imageCount == 0 || !followsToolResult {
				p.startUserTurn(content)
			}
		}
		followsToolResult = role == "tool"
	}
	if len(pendingCalls) > 0 {
		return newBadRequestError("messages: tool call %s must be followed by a tool message", pendingCalls[0].id)
	}
	return nil
}

func (p *prompt) parseResponses() *requestError {
	if instructions := p.body.Get("instructions"); instructions.Str != "" {
		p.appendBlock("instructions", "system", buildTextBlock(instructions))
	}
	input := p.body.Get("input")
	// An incremental request may omit tool calls that are in the server-side history, which the fake provider does not
	// store.
	isIncremental := p.body.Get("previous_response_id").Str != "" || p.body.Get("conversation").Type != gjson.Null
	if len(input.Array()) == 0 && !isIncremental {
		return newBadRequestError("input: field required")
	}
	var pendingCalls pendingCallList
	for i, item := range listContentParts(input) {
		path := fmt.Sprintf("input[%d]", i)
		if item.Get("type").Str == "additional_tools" {
			if rejection := p.addToolsItem(path, item); rejection != nil {
				return rejection
			}
			continue
		}
		block := p.appendBlock(path, item.Get("role").Str, item)
		content, id := item.Get("content"), item.Get("call_id").Str
		switch {
		case strings.HasSuffix(block.kind, "_call_output"):
			call, found := pendingCalls.remove(id)
			isOrphan := !found && !isIncremental
			hasTypeMismatch := found && call.Get("type").Str+"_output" != block.kind
			if isOrphan || hasTypeMismatch {
				return newBadRequestError("%s: no tool call found for the %s with call_id %s", block.path, block.kind, id)
			}
			content = item.Get("output")
			p.turnResultCount++
		case block.kind == "tool_search_output":
			pendingCalls.remove(id)
		case strings.HasSuffix(block.kind, "_call") && id != "":
			pendingCalls = append(pendingCalls, pendingCall{id, item})
		case block.role == "user":
			p.startUserTurn(content)
		}
		if rejection := checkParts(block, content, "text"); rejection != nil {
			return rejection
		}
	}
	if len(pendingCalls) > 0 {
		return newBadRequestError("input: no tool output found for the call %s", pendingCalls[0].id)
	}
	return nil
}

func (p *prompt) addToolsItem(path string, item gjson.Result) *requestError {
	if item.Get("role").Str != "developer" || !item.Get("tools").IsArray() {
		return newBadRequestError("%s: additional_tools needs the role developer and tools", path)
	}
	return p.addTools(path+".tools", item.Get("tools"))
}

// checkParts validates the content parts and their breakpoints. It rejects foreignTextType, the text part type of the
// other OpenAI API. It also rejects empty text, which OpenAI is not documented to do, so that tests detect an edit that
// empties a part in every format.
func checkParts(parentBlock *promptBlock, content gjson.Result, foreignTextType string) *requestError {
	for _, part := range content.Array() {
		if breakpoint := part.Get("prompt_cache_breakpoint"); breakpoint.IsObject() && (breakpoint.Get("mode").Str != "explicit" || part.Get("type").Str == "output_text") {
			return newBadRequestError("%s: prompt_cache_breakpoint needs the mode explicit, and a part of the input", parentBlock.path)
		}
	}
	if parentBlock.role == "assistant" || !content.IsArray() {
		return nil
	}
	if slices.ContainsFunc(content.Array(), isEmptyText) {
		return newBadRequestError("%s: text content blocks must be non-empty", parentBlock.path)
	}
	for _, part := range content.Array() {
		if partType := part.Get("type").Str; isUntyped(part) || partType == foreignTextType {
			return newBadRequestError("%s: invalid content type %q", parentBlock.path, partType)
		}
	}
	return nil
}
