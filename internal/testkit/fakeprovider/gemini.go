package fakeprovider

import (
	"cmp"
	"encoding/base64"
	"encoding/json/jsontext"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"

	"github.com/tidwall/gjson"
)

// GenerateContent is the API of Gemini's routes.
const GenerateContent API = ":generateContent"

const skipValidatorSignature = "skip_thought_signature_validator"

var (
	geminiRequestKeys       = []string{"model", "contents", "systemInstruction", "tools", "toolConfig", "generationConfig", "safetySettings", "cachedContent", "labels"}
	geminiPartTypes         = []string{"text", "inlineData", "fileData", "functionCall", "functionResponse", "executableCode", "codeExecutionResult"}
	callSigningModelPattern = regexp.MustCompile(`^gemini-[3-9]`)
)

func isValidJSON(body []byte) bool { return jsontext.Value(body).IsValid() }

// parseGemini validates a Gemini request and returns a prompt with one block per part.
func parseGemini(request *Request) (*prompt, *requestError) {
	if !isValidJSON(request.Body) {
		return nil, newBadRequestError("Invalid JSON payload received.")
	}
	body := gjson.ParseBytes(request.Body)
	if innerRequest := body.Get("generateContentRequest"); request.API == CountTokens && innerRequest.Exists() {
		body = innerRequest
	}
	if unknownMembers := listMembersExcept(body, geminiRequestKeys...); unknownMembers != nil {
		return nil, newBadRequestError("Invalid JSON payload received. Unknown name %.40s", unknownMembers[0])
	}
	parsedPrompt := &prompt{api: GenerateContent, body: gjson.Parse(`{"model":` + quoteJSON(request.Model) + `}`)}
	for i, part := range body.Get("systemInstruction.parts").Array() {
		parsedPrompt.appendBlock(fmt.Sprintf("systemInstruction.parts[%d]", i), "system", part)
	}
	rejection := cmp.Or(parsedPrompt.addTools("tools", body.Get("tools")), parsedPrompt.parseContents(body.Get("contents").Array()))
	request.HasTools, request.TurnResultCount = parsedPrompt.hasTools, parsedPrompt.turnResultCount
	return parsedPrompt, rejection
}

func (p *prompt) parseContents(contents []gjson.Result) *requestError {
	if len(contents) == 0 {
		return newBadRequestError("contents is not specified")
	}
	var pendingCalls pendingCallList
	var missingSignatureErr *requestError // applies to the current turn only
	for i, content := range contents {
		role, parts := cmp.Or(content.Get("role").Str, "user"), content.Get("parts").Array()
		if role != "user" && role != "model" || len(parts) == 0 {
			return newBadRequestError("contents[%d]: needs parts, and the role user or model", i)
		}
		resultCount := 0
		for j, part := range parts {
			path, call, functionResponse := fmt.Sprintf("contents[%d].parts[%d]", i, j), part.Get("functionCall"), part.Get("functionResponse")
			if rejection := checkGeminiPart(path, part); rejection != nil {
				return rejection
			}
			p.appendBlock(path, role, gjson.Parse(formatObject(listMembersExcept(part, "thoughtSignature"))))
			if call.Exists() {
				isFirstCall := len(pendingCalls) == 0
				if isFirstCall && part.Get("thoughtSignature").Str == "" && callSigningModelPattern.MatchString(p.model()) {
					missingSignatureErr = newBadRequestError("%s: Function call is missing a thought_signature in functionCall parts.", path)
				}
				pendingCalls = append(pendingCalls, pendingCall{call.Get("name").Str, call})
			} else if functionResponse.Exists() {
				if _, found := pendingCalls.remove(functionResponse.Get("name").Str); !found || role != "user" {
					return newBadRequestError("%s: Please ensure that function response turn comes immediately after a function call turn.", path)
				}
				resultCount++
			}
		}
		if role == "user" && len(pendingCalls) > 0 {
			break
		}
		if p.turnResultCount += resultCount; role == "user" && resultCount == 0 {
			p.turnResultCount, missingSignatureErr = 0, nil
		}
	}
	if len(pendingCalls) > 0 {
		return newBadRequestError("Please ensure that the number of function response parts is equal to the number of function call parts of the function call turn.")
	}
	return missingSignatureErr
}

func checkGeminiPart(path string, part gjson.Result) *requestError {
	dataMembers, functionResponse := listMembersExcept(part, "thought", "thoughtSignature"), part.Get("functionResponse")
	if len(dataMembers) != 1 || !slices.ContainsFunc(geminiPartTypes, func(partType string) bool { return part.Get(partType).Exists() }) {
		return newBadRequestError("%s: must set exactly one of %v", path, geminiPartTypes)
	}
	validSignatures := []string{"", skipValidatorSignature, base64.StdEncoding.EncodeToString([]byte(skipValidatorSignature)), signCall(part.Get("functionCall"))}
	switch {
	case !slices.Contains(validSignatures, part.Get("thoughtSignature").Str):
		return newBadRequestError("%s: Corrupted thought signature.", path)
	case !functionResponse.Exists():
		return nil
	case !functionResponse.Get("response").IsObject(), listMembersExcept(functionResponse, "id", "name", "response", "parts") != nil:
		return newBadRequestError("%s.functionResponse: has an id, a name, parts, and a response that is an object", path)
	}
	for _, filePart := range functionResponse.Get("parts").Array() {
		if listMembersExcept(filePart, "inlineData", "fileData") != nil {
			return newBadRequestError("%s.functionResponse.parts: each must be inlineData or fileData", path)
		}
	}
	return nil
}

// signCall returns a signature of the function call only. The documentation does not state that a signature depends on
// the history.
func signCall(call gjson.Result) string {
	return base64.StdEncoding.EncodeToString([]byte(computeDigest(call.Get("name").Str, canonicalizeJSON(call.Get("args"), false))))
}

// renderGemini renders function calls without ids, and reports cached tokens only in the last chunk.
func (c completion) renderGemini() chunkedResponse {
	var parts []string
	if c.Thinking != "" {
		parts = append(parts, `{"thought":true,"text":`+quoteJSON(c.Thinking)+"}")
	}
	if c.Text != "" {
		parts = append(parts, `{"text":`+quoteJSON(c.Text)+"}")
	}
	for i, toolCall := range c.Calls {
		callJSON, signature := fmt.Sprintf(`{"name":%s,"args":%s}`, quoteJSON(toolCall.Name), toolCall.Input), ""
		if i == 0 {
			signature = `,"thoughtSignature":` + quoteJSON(signCall(gjson.Parse(callJSON)))
		}
		parts = append(parts, `{"functionCall":`+callJSON+signature+"}")
	}
	formatChunk := func(parts []string, isLast bool) string {
		finishMember, usageMembers := "", ""
		if isLast {
			finishMember = `,"finishReason":"STOP"`
			usageMembers = fmt.Sprintf(`,"cachedContentTokenCount":%d,"candidatesTokenCount":%d,"thoughtsTokenCount":%d`,
				c.usage.CacheReadTokens, c.usage.OutputTokens-CountTextTokens(c.Thinking), CountTextTokens(c.Thinking))
		}
		return fmt.Sprintf(`{"candidates":[{"content":{"role":"model","parts":%s}%s,"index":0}],"usageMetadata":{"promptTokenCount":%d%s},"modelVersion":%s,"responseId":%q}`,
			formatArray(parts), finishMember, c.usage.PromptTokens(), usageMembers, quoteJSON(c.request.Model), c.id)
	}
	if !c.request.IsStreaming {
		return newJSONResponse(http.StatusOK, formatChunk(parts, true))
	}
	eventStream := newSSEResponse()
	var chunks []string
	for i := range parts {
		chunks = append(chunks, formatChunk(parts[i:i+1], i == len(parts)-1))
		eventStream.appendChunk("data: %s", chunks[i])
	}
	if !strings.Contains(c.request.Query, "alt=sse") {
		return newJSONResponse(http.StatusOK, formatArray(chunks))
	}
	return eventStream
}
