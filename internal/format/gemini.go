package format

import (
	"strings"

	"github.com/secateur/secateur/internal/descriptor"
	"github.com/secateur/secateur/internal/jsonspan"
	"github.com/secateur/secateur/internal/wire"
)

// geminiSpec is the format of Google's generateContent API, which accepts each member name in both camelCase and
// snake_case.
var geminiSpec = Spec{
	name: wire.FormatGemini, parseMessage: (*Parser).parseGeminiMessage, listShape: descriptor.ShapeBareText, parseUntypedBlock: (*Parser).parseGeminiPart,
	hasSignature: hasGeminiSignature,
	roles:        []string{"user", "model", "tool", "function", "system", ""},

	HistoryKey: "contents", contentKey: "parts", defaultRole: "user",
	getSystemPrompt: func(request *Request) jsonspan.Value {
		return coalesceValues(request.Member("systemInstruction"), request.Member("system_instruction")).Get("parts")
	},
	findResult: findGeminiResult,
	findCall: func(message jsonspan.Value, id string) (jsonspan.Value, bool) {
		for part := range message.Get("parts").Elements() {
			if call := getFirstPresent(part, "functionCall", "function_call"); getGeminiCallID(call).Is(id) {
				return call, true
			}
		}
		return jsonspan.Value{}, false
	},
	classifyType: func(name string) traitFlags {
		if name == "functionResponse" || name == "function_response" {
			return hasResult
		}
		return 0
	},
	listToolNames: listGeminiToolNames,
	usesStoredHistory: func(request *Request) bool {
		return request.HasMember("cachedContent") || request.HasMember("cached_content")
	},
	resolveCacheTTL: func(*Request) wire.Duration { return "" },
}

// hasGeminiSignature requires a part without a "type" member, because other SDKs also use "parts", with typed elements.
func hasGeminiSignature(message *indexedObject) bool {
	for part := range message.get("parts").Elements() {
		return !isSet(part.Get("type"))
	}
	return false
}

// getGeminiCallID returns the id, or the function name if the id is missing. Calls with equal IDs are matched to
// results in order.
func getGeminiCallID(callOrResponse jsonspan.Value) jsonspan.Value {
	if id := callOrResponse.Get("id"); len(id.EscapedText()) > 0 {
		return id
	}
	return callOrResponse.Get("name")
}

// findGeminiResult omits the content of a result that has an id, because Gemini CLI truncates its old results.
func findGeminiResult(message jsonspan.Value) (id, content jsonspan.Value) {
	for part := range message.Get("parts").Elements() {
		if response := getFirstPresent(part, "functionResponse", "function_response"); isSet(response) {
			if !isSet(response.Get("id")) {
				content = response.Get("response").Get("output")
			}
			return getGeminiCallID(response), content
		}
	}
	return id, content
}

func listGeminiToolNames(request *Request) (names []string) {
	for tool := range request.Member("tools").Elements() {
		for key, value := range tool.Members() {
			if !key.Is("functionDeclarations") && !key.Is("function_declarations") && isSet(value) {
				names = append(names, key.Text())
			}
			for declaration := range value.Elements() {
				names = append(names, declaration.Get("name").Text())
			}
		}
	}
	return names
}

func (p *Parser) parseGeminiMessage(message *indexedObject) {
	switch parts := message.get("parts"); message.get("role").Text() {
	case "user", "", "function", "tool":
		p.addUserTurn(parts, p.parseGeminiResult)
	case "model":
		// The SDKs store each chunk of a streamed reply as a separate message.
		p.descriptor.Role = descriptor.RoleAssistantItem
		for element := range parts.Elements() {
			part := indexObject(element)
			p.parseGeminiModelPart(&part)
		}
	case "system":
	default:
		p.addWeight(unknownRoleWeight)
	}
}

func (p *Parser) parseGeminiModelPart(part *indexedObject) {
	if part.get("thought").IsTrue() {
		p.addThinking(part.get("text"))
		return
	}
	p.hasNonThinkingBlocks = true
	if functionCall := part.getFirstSet("functionCall", "function_call"); isSet(functionCall) {
		p.addCall(toolCall{id: getGeminiCallID(functionCall), tool: parseToolName(functionCall.Get("name")), arguments: functionCall.Get("args")})
		return
	}
	p.addWeight(p.parseGeminiPart(part, true).weight)
}

func (p *Parser) parseGeminiPart(part *indexedObject, keepReferences bool) contentBlock {
	if text := part.get("text"); text.Kind() == jsonspan.String {
		return p.parseTextBlock(text, keepReferences)
	}
	file := part.getFirstSet("inlineData", "inline_data", "fileData", "file_data")
	switch {
	case !isSet(file):
		return p.parseAttachment(part)
	case strings.HasPrefix(getFirstPresent(file, "mimeType", "mime_type").Text(), "image/"):
		return newImageBlock(part.object)
	}
	return newFileBlock(part.object, "file", file.Get("data"))
}

// parseGeminiResult selects the smallest slot whose replacement leaves "response" a JSON object:
//   - the string, if the only member of the response is a string named "output" or "error";
//   - the entire functionResponse, if it has media parts;
//   - otherwise the response object.
func (p *Parser) parseGeminiResult(part *indexedObject) (toolResult, bool) {
	functionResponse := indexObject(part.getFirstSet("functionResponse", "function_response"))
	if !isSet(functionResponse.object) {
		return toolResult{}, false
	}
	response := indexObject(functionResponse.get("response"))
	result := toolResult{
		content: response.object, shape: descriptor.ShapeOutput,
		callID: getGeminiCallID(functionResponse.object), tool: parseToolName(functionResponse.get("name")), isError: isSet(response.get("error")),
	}
	if response.object.Kind() != jsonspan.Object {
		return toolResult{}, false
	}
	var text jsonspan.Value
	for _, value := range response.object.Members() {
		if response.memberCount == 1 && value.Kind() == jsonspan.String {
			text = value
		}
	}
	if !isSet(text) {
		result.blocks = []contentBlock{newJSONBlock(response.object)}
	} else if result.blocks = []contentBlock{p.parseTextBlock(text, false)}; isSet(response.getFirstSet("output", "error")) {
		result.content, result.shape = text, descriptor.ShapeString
	}
	if mediaBlocks := p.parseBlocks(functionResponse.get("parts"), true); len(mediaBlocks) > 0 {
		result.content, result.shape, result.preservedParts = functionResponse.object, descriptor.ShapeResponse, copyMembersExcept(functionResponse.object, "response", "parts")
		for _, block := range mediaBlocks {
			block.agedText = nil // the parts of a functionResponse must not contain text
			result.blocks = append(result.blocks, block)
		}
	}
	return result, true
}

// copyMembersExcept returns splice parts that copy all members except the two excluded keys, each preceded by a comma.
func copyMembersExcept(object jsonspan.Value, excludedKey, otherExcludedKey string) (parts []wire.Part) {
	for key, value := range object.Members() {
		if !key.Is(excludedKey) && !key.Is(otherExcludedKey) {
			parts = descriptor.AppendCopy(descriptor.AppendText(parts, ","), key.From, value.To)
		}
	}
	return parts
}
