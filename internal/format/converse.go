package format

import (
	"github.com/secateur/secateur/internal/descriptor"
	"github.com/secateur/secateur/internal/jsonspan"
	"github.com/secateur/secateur/internal/wire"
)

// A Converse content block has no "type" member: the name of its single member (text, image, toolUse, toolResult,
// reasoningContent and others) is its kind, so the functions in this file dispatch on member names. Tool calls are
// blocks of an assistant message, tool results are blocks of a user message, and toolUseId links the two.

// cachePointKey is the key of a Converse cache breakpoint, which is a separate block.
const cachePointKey = "cachePoint"

// converseSpec is the format of Amazon Bedrock's Converse API.
var converseSpec = Spec{
	name: wire.FormatBedrockConverse, parseMessage: (*Parser).parseConverseMessage, listShape: descriptor.ShapeBareText, parseUntypedBlock: (*Parser).parseConverseBlock,
	hasSignature: hasConverseSignature,
	roles:        []string{"user", "assistant", "system"},

	HistoryKey: "messages", ParamsKey: "additionalModelRequestFields", contentKey: "content", getSystemPrompt: newMemberGetter("system"),
	findResult: func(message jsonspan.Value) (id, content jsonspan.Value) {
		for block := range message.Get("content").Elements() {
			if result := block.Get("toolResult"); isSet(result) {
				return result.Get("toolUseId"), result.Get("content")
			}
		}
		return id, content
	},
	findCall: func(message jsonspan.Value, id string) (jsonspan.Value, bool) {
		for block := range message.Get("content").Elements() {
			if call := block.Get("toolUse"); call.Get("toolUseId").Is(id) {
				return call, true
			}
		}
		return jsonspan.Value{}, false
	},
	classifyType:         func(name string) traitFlags { return converseFlagsByKey[name] },
	listToolNames:        listConverseToolNames,
	usesStoredHistory:    func(*Request) bool { return false },
	findBreakpointTarget: findConverseBreakpointTarget,
	resolveCacheTTL:      (*Request).findLastBreakpointTTL,
}

var converseFlagsByKey = map[string]traitFlags{"toolResult": hasResult, "reasoningContent": hasThinking}

func hasConverseSignature(message *indexedObject) bool {
	for block := range message.get("content").Elements() {
		for key := range block.Members() {
			if key.Is("toolUse") || key.Is("toolResult") {
				return true
			}
		}
	}
	return false
}

func listConverseToolNames(request *Request) (names []string) {
	for tool := range request.Member("toolConfig").Get("tools").Elements() {
		if definition := getFirstPresent(tool, "toolSpec", "systemTool"); isSet(definition) {
			names = append(names, definition.Get("name").Text())
		}
	}
	return names
}

func (p *Parser) parseConverseMessage(message *indexedObject) {
	switch content := message.get("content"); message.get("role").Text() {
	case "user":
		p.addUserTurn(content, parseConverseResult)
	case "assistant":
		p.descriptor.Role = descriptor.RoleAssistant
		for element := range content.Elements() {
			block := indexObject(element)
			p.parseConverseAssistantBlock(&block)
		}
	case "system":
	default:
		p.addWeight(unknownRoleWeight)
	}
}

func parseConverseResult(block *indexedObject) (toolResult, bool) {
	resultObject := indexObject(block.get("toolResult"))
	content := resultObject.get("content")
	return toolResult{content: content, callID: resultObject.get("toolUseId"), isError: resultObject.get("status").Is("error")}, content.Kind() == jsonspan.Array
}

func (p *Parser) parseConverseAssistantBlock(block *indexedObject) {
	if reasoning := block.get("reasoningContent"); isSet(reasoning) {
		text := reasoning.Get("reasoningText")
		p.addThinking(text.Get("text"), text.Get("signature"), reasoning.Get("redactedContent"))
		return
	}
	p.hasNonThinkingBlocks = true
	if toolUse := block.get("toolUse"); isSet(toolUse) {
		p.addCall(toolCall{id: toolUse.Get("toolUseId"), tool: parseToolName(toolUse.Get("name")), arguments: toolUse.Get("input")})
		return
	}
	p.addWeight(p.parseConverseBlock(block, true).weight)
}

// parseConverseBlock parses a block whose kind is the name of its single member.
func (p *Parser) parseConverseBlock(object *indexedObject, keepReferences bool) contentBlock {
	for key, value := range object.object.Members() {
		switch kind := key.Text(); {
		case !isSet(value):
		case kind == cachePointKey:
			return contentBlock{}
		case kind == "text" && value.Kind() == jsonspan.String:
			return p.parseTextBlock(value, keepReferences)
		case kind == "json":
			return newJSONBlock(value)
		case kind == "image":
			return newImageBlock(object.object)
		case value.Kind() == jsonspan.Object:
			return p.parseConverseAttachment(kind, value)
		}
	}
	return contentBlock{}
}

func (p *Parser) parseConverseAttachment(kind string, value jsonspan.Value) (block contentBlock) {
	object := indexObject(value)
	if source := object.get("source"); isSet(getFirstPresent(source, "bytes", "s3Location")) {
		block = newFileBlock(value, kind, source.Get("bytes"))
	} else {
		block = p.parseAttachment(&object)
	}
	block.label, block.isCitable = kind, hasCitationsEnabled(&object)
	return block
}
