package fakeprovider

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/tidwall/gjson"
)

const maxBreakpoints = 4

func (p *prompt) parseAnthropic(betas []string) *requestError {
	for i, part := range listContentParts(p.body.Get("system")) {
		p.appendBlock(fmt.Sprintf("system.%d", i), "system", part)
	}
	if rejection := p.parseMessages(); rejection != nil {
		return rejection
	}
	if rejection := cmp.Or(p.checkText(), p.checkBreakpoints()); rejection != nil {
		return rejection
	}
	// Thinking signatures are verified against the history as sent, so server-side clearing never invalidates them.
	if rejection := p.checkThinking(betas); rejection != nil {
		return rejection
	}
	return p.applyContextManagement(betas)
}

// parseMessages appends the blocks from the last compaction onward. It checks that each tool_use has exactly one
// tool_result at the start of the next message.
func (p *prompt) parseMessages() *requestError {
	messages := p.body.Get("messages")
	if !messages.IsArray() || len(messages.Array()) == 0 {
		return newBadRequestError("messages: at least one message is required")
	}
	if p.isThreadContinuation() && p.body.Get("thread.previous_message_id").Str == "" {
		return newBadRequestError("thread.previous_message_id: field required")
	}
	startMessageIndex, startBlockIndex := findLastCompaction(messages)
	var pendingCalls pendingCallList
	for i, message := range messages.Array() {
		if i < startMessageIndex {
			continue
		}
		role, content := message.Get("role").Str, listContentParts(message.Get("content"))
		if !slices.Contains([]string{"user", "assistant", "system"}, role) {
			return newBadRequestError("messages.%d.role: unexpected role %q", i, role)
		}
		// A system message may contain only settings. It is still part of the prefix.
		if role == "system" && (len(content) == 0 || message.Get("content").Raw == `""`) {
			p.appendBlock(fmt.Sprintf("messages.%d", i), role, message).kind = "settings"
			continue
		}
		if len(content) == 0 {
			return newBadRequestError("messages.%d: all messages must have non-empty content", i)
		}
		var newCalls pendingCallList
		resultCount := 0
		for j, part := range content {
			if i == startMessageIndex && j < startBlockIndex {
				continue
			}
			block := p.appendBlock(fmt.Sprintf("messages.%d.content.%d", i, j), role, part)
			switch block.kind {
			case "tool_use":
				newCalls = append(newCalls, pendingCall{part.Get("id").Str, part})
			case "compaction":
				if part.Get("content").Raw == `""` {
					return newBadRequestError("%s.content: must not be empty", block.path)
				}
			case "tool_result":
				id := part.Get("tool_use_id").Str
				call, found := pendingCalls.remove(id)
				isCallOnServer := i == 0 && p.isThreadContinuation()
				isOrphan := !found && !isCallOnServer
				if isOrphan || role != "user" {
					return newBadRequestError("%s: `tool_result` %s has no `tool_use` in the previous message", block.path, id)
				}
				if j != resultCount {
					return newBadRequestError("%s: `tool_result` blocks must come before any other content", block.path)
				}
				if rejection := checkBrowserState(block, call); rejection != nil {
					return rejection
				}
				block.toolName = call.Get("name").Str
				resultCount++
			}
		}
		if len(pendingCalls) > 0 {
			break
		}
		pendingCalls = newCalls
		p.turnResultCount += resultCount
		if role == "user" && resultCount == 0 {
			p.startUserTurn(message.Get("content"))
		}
	}
	if len(pendingCalls) > 0 {
		return newBadRequestError("messages: `tool_use` %s has no `tool_result` in the next message", pendingCalls[0].id)
	}
	return nil
}

// isThreadContinuation reports whether the request contains only the new turn. The earlier history is server-side
// state, which the fake provider does not store.
func (p *prompt) isThreadContinuation() bool { return p.body.Get("thread.type").Str == "continue" }

var tabTools = []string{"new_tab", "list_tabs", "switch_tab", "close_tab"}

func checkBrowserState(resultBlock *promptBlock, call gjson.Result) *requestError {
	content := resultBlock.value.Get("content")
	stateCount := len(content.Get(`#(type=="browser_state")#`).Array())
	isTabTool := call.Get("toolset_name").Str == "browser" && slices.Contains(tabTools, call.Get("name").Str)
	switch isError := resultBlock.value.Get("is_error").Bool(); {
	case isTabTool && !isError && (stateCount != 1 || len(content.Array()) != 1):
		return newBadRequestError("%s: the result of %s must be exactly one `browser_state` block", resultBlock.path, call.Get("name").Str)
	case stateCount > 1 || stateCount > 0 && isError:
		return newBadRequestError("%s: at most one `browser_state` block is allowed, and none in an error", resultBlock.path)
	}
	return nil
}

func (p *prompt) checkText() *requestError {
	for _, block := range p.blocks {
		if block.role == "tools" {
			continue
		}
		if block.kind == "" {
			return newBadRequestError("%s.type: field required", block.path)
		}
		contentParts := []gjson.Result{block.value}
		// An empty string is a valid tool result, but an empty text block inside a tool result is not.
		if content := block.value.Get("content"); block.kind == "tool_result" && content.Type != gjson.String {
			contentParts = content.Array()
			if content.IsObject() || slices.ContainsFunc(contentParts, isUntyped) {
				return newBadRequestError("%s.content: must be a string or a list of blocks", block.path)
			}
		}
		if slices.ContainsFunc(contentParts, isEmptyText) {
			return newBadRequestError("%s: text content blocks must be non-empty", block.path)
		}
	}
	return nil
}

func isUntyped(part gjson.Result) bool { return !part.IsObject() || part.Get("type").Str == "" }

// checkBreakpoints validates the position, type, TTL order and count of the cache breakpoints. It first assigns a
// top-level cache_control to the last block that is not a thinking block.
func (p *prompt) checkBreakpoints() *requestError {
	if breakpoint := p.body.Get("cache_control"); breakpoint.IsObject() {
		for i, block := range slices.Backward(p.blocks) {
			if !block.isThinking() {
				p.blocks[i].breakpoints = append(block.breakpoints, breakpoint)
				break
			}
		}
	}
	breakpointCount, hasShortTTL := 0, false
	for _, block := range p.blocks {
		for _, breakpoint := range block.breakpoints {
			ttl := cmp.Or(breakpoint.Get("ttl").String(), "5m")
			switch {
			case block.isThinking():
				return newBadRequestError("%s: a thinking block cannot carry cache_control", block.path)
			case breakpoint.Get("type").Str != "ephemeral" || ttl != "5m" && ttl != "1h":
				return newBadRequestError("%s.cache_control: type must be ephemeral, and ttl 5m or 1h", block.path)
			case ttl == "1h" && hasShortTTL:
				return newBadRequestError("%s.cache_control: a ttl of 1h must not come after a ttl of 5m", block.path)
			}
			breakpointCount, hasShortTTL = breakpointCount+1, ttl == "5m"
		}
	}
	if breakpointCount > maxBreakpoints {
		return newBadRequestError("a maximum of %d blocks with cache_control may be provided; found %d", maxBreakpoints, breakpointCount)
	}
	return nil
}
