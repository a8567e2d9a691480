package format

import (
	"github.com/secateur/secateur/internal/descriptor"
	"github.com/secateur/secateur/internal/jsonspan"
	"github.com/secateur/secateur/internal/wire"
)

// chatSpec is the format of OpenAI's Chat Completions API, which other providers and routers also implement.
var chatSpec = Spec{
	name: wire.FormatOpenAIChat, parseMessage: (*Parser).parseChatMessage, listShape: descriptor.ShapeText, lacksErrorFlag: true,
	hasSignature: hasChatSignature,
	roles:        []string{"user", "assistant", "tool", "function", "system", "developer"},

	HistoryKey: "messages", contentKey: "content", getSystemPrompt: func(*Request) jsonspan.Value { return jsonspan.Value{} },
	findResult: func(message jsonspan.Value) (id, content jsonspan.Value) {
		return message.Get("tool_call_id"), message.Get("content")
	},
	findCall: func(message jsonspan.Value, id string) (jsonspan.Value, bool) {
		call, found := findByMember(message.Get("tool_calls"), "id", id)
		return getFirstPresent(call, "function", "custom"), found
	},
	classifyType:         func(string) traitFlags { return 0 },
	usesStoredHistory:    func(*Request) bool { return false },
	findBreakpointTarget: findChatBreakpointTarget,
	resolveCacheTTL:      resolveOpenAICacheTTL,
}

// hasChatSignature requires more than the role "tool", which SDKs also use for results of other shapes.
func hasChatSignature(message *indexedObject) bool {
	if role := message.get("role"); role.Is("tool") || role.Is("function") {
		return isSet(message.get("tool_call_id")) || message.get("content").Kind() == jsonspan.String
	}
	for range message.get("tool_calls").Elements() {
		return true
	}
	return isSet(message.get("function_call"))
}

func (p *Parser) parseChatMessage(message *indexedObject) {
	if role := message.get("role"); role.Is("tool") || role.Is("function") {
		p.descriptor.Role = descriptor.RoleResults
		p.addResult(toolResult{content: message.get("content"), callID: message.get("tool_call_id"), tool: parseToolName(message.get("name"))})
		return
	}
	p.parseOpenAIMessage(message, descriptor.RoleAssistant)
	p.addChatThinking(message)
	for element := range message.get("tool_calls").Elements() {
		entry := indexObject(element)
		if custom := entry.get("custom"); custom.Kind() == jsonspan.Object {
			p.addChatCall(entry.get("id"), custom, "input")
		} else {
			p.addChatCall(entry.get("id"), entry.get("function"), "arguments")
		}
	}
	if function := message.get("function_call"); function.Kind() == jsonspan.Object {
		p.addChatCall(jsonspan.Value{}, function, "arguments") // legacy function call, which has no ID
	}
}

func (p *Parser) addChatCall(id, object jsonspan.Value, argumentsKey string) {
	function := indexObject(object)
	p.addEncodedCall(toolCall{id: id, tool: parseToolName(function.get("name")), arguments: function.get(argumentsKey)})
}

// addChatThinking counts only one copy of the thinking, because routers send both signed blocks and the same text as a
// string.
func (p *Parser) addChatThinking(message *indexedObject) {
	for _, name := range [...]string{"thinking_blocks", "reasoning_details"} {
		for element := range message.get(name).Elements() {
			block := indexObject(element)
			p.addThinking(block.get("thinking"), block.get("text"), block.get("summary"), block.get("signature"), block.get("data"))
		}
		if p.descriptor.HasThinking {
			return
		}
	}
	for _, name := range [...]string{"reasoning_content", "reasoning"} {
		if reasoning := message.get(name); len(reasoning.EscapedText()) > 0 {
			p.addThinking(reasoning)
		}
	}
}
