package format

import (
	"slices"
	"strings"

	"github.com/secateur/secateur/internal/descriptor"
	"github.com/secateur/secateur/internal/jsonspan"
	"github.com/secateur/secateur/internal/wire"
)

// responsesSpec is the format of OpenAI's Responses API, in which each input item is a message.
var responsesSpec = Spec{
	name: wire.FormatOpenAIResponses, parseMessage: (*Parser).parseResponsesItem, listShape: descriptor.ShapeInputText, lacksErrorFlag: true,
	hasSignature: func(item *indexedObject) bool { return isSet(item.get("call_id")) && isSet(item.get("type")) },
	roles:        []string{"user", "assistant", "system", "developer", ""},

	HistoryKey: "input", contentKey: "content", getSystemPrompt: newMemberGetter("instructions"),
	findResult:   func(item jsonspan.Value) (id, content jsonspan.Value) { return item.Get("call_id"), item.Get("output") },
	findCall:     func(item jsonspan.Value, id string) (jsonspan.Value, bool) { return item, item.Get("call_id").Is(id) },
	classifyType: classifyResponsesType,
	usesStoredHistory: func(request *Request) bool {
		return request.HasMember("previous_response_id") || request.HasMember("conversation")
	},
	findToolDefinitions:  func(item jsonspan.Value) []jsonspan.Value { return slices.Collect(item.Get("tools").Elements()) },
	findBreakpointTarget: findResponsesBreakpointTarget,
	resolveCacheTTL:      resolveOpenAICacheTTL,
}

func classifyResponsesType(itemType string) traitFlags {
	switch {
	case strings.HasSuffix(itemType, "_call_output"):
		return hasResult
	case itemType == "additional_tools":
		return hasToolDefinitions
	}
	return 0
}

func (p *Parser) parseResponsesItem(item *indexedObject) {
	p.descriptor.Role = descriptor.RoleAssistantItem
	switch itemType := item.get("type").Text(); {
	case itemType == "" || itemType == "message":
		p.parseOpenAIMessage(item, descriptor.RoleAssistantItem)
	case itemType == "function_call":
		p.addEncodedCall(parseResponsesCall(item, "arguments"))
	case itemType == "custom_tool_call":
		p.addEncodedCall(parseResponsesCall(item, "input"))
	case itemType == "local_shell_call", itemType == "apply_patch_call": // client-side tools with text output
		p.addCall(toolCall{id: item.get("call_id"), tool: strings.TrimSuffix(itemType, "_call"), arguments: getFirstPresent(item.object, "action", "operation")})
	case strings.HasSuffix(itemType, "_call_output"):
		p.parseResponsesOutput(item, itemType)
	case itemType == "reasoning":
		p.hasNonThinkingBlocks = true // the remainder of the reply is in other items
		p.addThinking(item.get("encrypted_content"))
		for _, name := range [...]string{"summary", "content"} {
			for part := range item.get(name).Elements() {
				p.addThinking(part.Get("text"))
			}
		}
	case strings.HasSuffix(itemType, "_call"), strings.HasSuffix(itemType, "_output"), strings.HasPrefix(itemType, "mcp_"), itemType == "program": // server-side tools
		p.addUneditableWeight(item, unknownRoleWeight)
	case itemType == "compaction":
		p.descriptor.Role = descriptor.RoleOther
		p.recordCompaction(item.get("encrypted_content"))
	case itemType == "additional_tools": // excluded from the history's weight, like a system prompt
		p.descriptor.Role = descriptor.RoleOther
	default:
		p.descriptor.Role = descriptor.RoleOther
		p.addUneditableWeight(item, unknownRoleWeight)
	}
}

func parseResponsesCall(item *indexedObject, argumentsKey string) toolCall {
	return toolCall{id: item.get("call_id"), tool: parseToolName(item.get("name")), namespace: item.get("namespace"), arguments: item.get(argumentsKey)}
}

func (p *Parser) parseResponsesOutput(item *indexedObject, itemType string) {
	p.descriptor.Role = descriptor.RoleResults
	output, id := item.get("output"), item.get("call_id")
	if itemType == "local_shell_call_output" && !isSet(id) {
		id = item.get("id")
	}
	// The outputs of other tools have tool-specific schemas, so text cannot replace them.
	if output.Kind() == jsonspan.String || itemType == "function_call_output" || itemType == "custom_tool_call_output" {
		p.addResult(toolResult{content: output, callID: id})
	} else {
		p.addUneditableWeight(item, unknownRoleWeight)
	}
}
