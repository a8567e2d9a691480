package format

import (
	"github.com/secateur/secateur/internal/descriptor"
	"github.com/secateur/secateur/internal/jsonspan"
	"github.com/secateur/secateur/internal/wire"
)

// anthropicSpec is the format of Anthropic's Messages API.
var anthropicSpec = Spec{
	name: wire.FormatAnthropic, parseMessage: (*Parser).parseAnthropicMessage, listShape: descriptor.ShapeText,
	hasSignature: func(message *indexedObject) bool { return hasBlockOfType(message, "tool_use", "tool_result") },
	roles:        []string{"user", "assistant", "system", "developer"},

	HistoryKey: "messages", contentKey: "content", getSystemPrompt: newMemberGetter("system"),
	findResult: func(message jsonspan.Value) (id, content jsonspan.Value) {
		block, _ := findByMember(message.Get("content"), "type", "tool_result")
		return block.Get("tool_use_id"), block.Get("content")
	},
	findCall: func(message jsonspan.Value, id string) (jsonspan.Value, bool) {
		return findByMember(message.Get("content"), "id", id)
	},
	classifyType:         classifyAnthropicType,
	usesStoredHistory:    func(request *Request) bool { return request.Member("thread").Get("type").Is("continue") },
	findToolDefinitions:  findAnthropicToolDefinitions,
	findBreakpointTarget: findAnthropicBreakpointTarget,
	resolveCacheTTL:      (*Request).findLastBreakpointTTL,
}

func classifyAnthropicType(blockType string) traitFlags {
	switch blockType {
	case "thinking", "redacted_thinking":
		return hasThinking
	case "tool_result":
		return hasResult
	case "tool_addition":
		return hasToolDefinitions
	}
	return 0
}

// findAnthropicToolDefinitions returns the tools that a system message adds mid-conversation.
func findAnthropicToolDefinitions(message jsonspan.Value) (tools []jsonspan.Value) {
	for block := range message.Get("content").Elements() {
		if definition := block.Get("tool").Get("definition"); isSet(definition) {
			tools = append(tools, definition)
		}
	}
	return tools
}

func (p *Parser) parseAnthropicMessage(message *indexedObject) {
	switch content := message.get("content"); string(message.get("role").Bytes()) {
	case "user":
		p.addUserTurn(content, parseAnthropicResult)
	case "assistant":
		p.descriptor.Role = descriptor.RoleAssistant
		p.addWeight(p.measureWeight(content))
		for element := range content.Elements() {
			block := indexObject(element)
			p.parseAnthropicAssistantBlock(&block)
		}
	case "system", "developer":
	default:
		p.addWeight(unknownRoleWeight)
	}
}

func parseAnthropicResult(block *indexedObject) (toolResult, bool) {
	if !block.get("type").Is("tool_result") {
		return toolResult{}, false
	}
	return toolResult{content: block.get("content"), callID: block.get("tool_use_id"), isError: block.get("is_error").IsTrue()}, true
}

func (p *Parser) parseAnthropicAssistantBlock(block *indexedObject) {
	switch string(block.get("type").Bytes()) {
	case "thinking", "redacted_thinking":
		p.addThinking(block.get("thinking"), block.get("signature"), block.get("data"))
		return
	case "tool_use":
		p.addCall(toolCall{id: block.get("id"), tool: parseToolName(block.get("name")), namespace: block.get("toolset_name"), arguments: block.get("input")})
	case "compaction":
		// A compaction block without content has failed, and the provider ignores the block.
		if block.get("content").Kind() == jsonspan.String {
			p.recordCompaction(block.get("content"))
		}
	case "text":
		p.addWeight(p.measureWeight(block.get("text")))
	default: // calls and results of MCP and server-side tools, which only the provider may clear
		p.addUneditableWeight(block, 0)
	}
	p.hasNonThinkingBlocks = true
}
