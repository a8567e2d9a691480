package fakeprovider

import (
	"encoding/base64"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"

	"github.com/tidwall/gjson"
)

// A Route is an endpoint family other than Anthropic's and OpenAI's own APIs. A request on a Route is mapped to an API,
// whose validation rules and cache then apply.
type Route string

// The supported routes.
const (
	GeminiAPI       Route = "gemini"
	GeminiOnVertex  Route = "gemini-vertex"
	ClaudeOnVertex  Route = "vertex"
	BedrockMessages Route = "bedrock-messages"
	BedrockInvoke   Route = "bedrock-invoke"
	BedrockConverse Route = "bedrock-converse"
)

// patternByRoute holds the path patterns. Group 1 captures the model and group 2 the method.
var patternByRoute = map[Route]*regexp.Regexp{
	GeminiAPI:       regexp.MustCompile(`^/v1(?:beta)?/models/([^/:]+):(generateContent|streamGenerateContent|countTokens)$`),
	GeminiOnVertex:  regexp.MustCompile(`^/v1(?:beta1)?(?:/projects/[^/]+/locations/[^/]+)?/publishers/google/models/([^/:]+):(generateContent|streamGenerateContent|countTokens)$`),
	ClaudeOnVertex:  regexp.MustCompile(`^/v1/projects/[^/]+/locations/[^/]+/publishers/anthropic/models/([^/:]+):(rawPredict|streamRawPredict)$`),
	BedrockMessages: regexp.MustCompile(`^/anthropic/v1/messages()(|/count_tokens)$`),
	BedrockInvoke:   regexp.MustCompile(`^/model/(.+)/(invoke|invoke-with-response-stream)$`),
	BedrockConverse: regexp.MustCompile(`^/model/(.+)/(converse|converse-stream)$`),
}

func (r Route) isGemini() bool  { return r == GeminiAPI || r == GeminiOnVertex }
func (r Route) isBedrock() bool { return strings.HasPrefix(string(r), "bedrock") }

// resolveRoute sets Route, API, Model and IsStreaming if Path matches a cloud route.
func (r *Request) resolveRoute() {
	for route, pattern := range patternByRoute {
		match := pattern.FindStringSubmatch(r.Path)
		if match == nil {
			continue
		}
		r.Route, r.API, r.Model, r.IsStreaming = route, Messages, match[1], strings.Contains(match[2], "stream")
		switch {
		case strings.Contains(match[2], "count"), r.Model == "count-tokens":
			r.API = CountTokens
		case route.isGemini():
			r.API = GenerateContent
		}
	}
}

// validateCloudRequest checks the rules of the cloud platform, and then those of the model's API.
func (p *Provider) validateCloudRequest(request *Request) (*prompt, *requestError) {
	if rejection := request.checkCredentials(); rejection != nil {
		return nil, rejection
	}
	if request.Route.isGemini() {
		parsedPrompt, rejection := parseGemini(request)
		if rejection != nil {
			return nil, rejection
		}
		if tokenCount := parsedPrompt.countTokens(); p.ContextWindow > 0 && tokenCount > p.ContextWindow && request.API != CountTokens {
			return nil, newBadRequestError("The input token count (%d) exceeds the maximum number of tokens allowed (%d).", tokenCount, p.ContextWindow)
		}
		return parsedPrompt, nil
	}
	messagesRequest, rejection := request.convertToMessages()
	if rejection != nil {
		return nil, rejection
	}
	parsedPrompt, rejection := p.validateRequest(&messagesRequest)
	request.Model, request.IsStreaming, request.HasTools, request.TurnResultCount = messagesRequest.Model, messagesRequest.IsStreaming, messagesRequest.HasTools, messagesRequest.TurnResultCount
	return parsedPrompt, rejection
}

func (r *Request) checkCredentials() *requestError {
	authorization := r.Header.Get("Authorization")
	switch {
	case r.Route.isBedrock() && strings.HasPrefix(authorization, "AWS4-"):
		return r.checkSignature()
	case r.Route != GeminiAPI && strings.HasPrefix(authorization, "Bearer "),
		r.Route == BedrockMessages && r.Header.Get("X-Api-Key") != "",
		r.Route.isGemini() && (r.Header.Get("X-Goog-Api-Key") != "" || strings.Contains("&"+r.Query, "&key=")):
		return nil
	}
	return newRequestError(http.StatusForbidden, "the request has no credential")
}

// convertToMessages returns the equivalent request to Anthropic's Messages API.
func (r Request) convertToMessages() (Request, *requestError) {
	route := r.Route
	r.Route, r.Header = "", r.Header.Clone()
	if route == BedrockMessages {
		return r, nil
	}
	body := gjson.ParseBytes(r.Body)
	if !isValidJSON(r.Body) || !body.IsObject() {
		return r, newBadRequestError("the request body is not valid JSON")
	}
	members := []string{`"model":` + quoteJSON(r.Model), fmt.Sprintf(`"stream":%t`, r.IsStreaming)}
	betas := body.Get("anthropic_beta")
	switch {
	case route == BedrockConverse:
		convertedMembers, rejection := convertConverseBody(body)
		if rejection != nil {
			return r, rejection
		}
		members, betas = append(members, convertedMembers...), body.Get("additionalModelRequestFields.anthropic_beta")
	case r.API == CountTokens:
		members = listMembersExcept(body)
	case body.Get("anthropic_version").Str == "":
		return r, newBadRequestError("anthropic_version: field required")
	case body.Get("model").Exists(), route == BedrockInvoke && body.Get("stream").Exists():
		return r, newBadRequestError("the path names the model and the kind of response: extra inputs are not permitted")
	default:
		members = append(members, listMembersExcept(body, "stream", "anthropic_beta")...)
	}
	if route.isBedrock() {
		r.Header.Del("Anthropic-Beta")
		for _, beta := range betas.Array() {
			r.Header.Add("Anthropic-Beta", beta.Str)
		}
	}
	r.Body = []byte(formatObject(members))
	return r, nil
}

func listMembersExcept(value gjson.Result, omittedKeys ...string) (members []string) {
	value.ForEach(func(key, member gjson.Result) bool {
		if !slices.Contains(omittedKeys, key.Str) {
			members = append(members, key.Raw+":"+member.Raw)
		}
		return true
	})
	return members
}

func formatObject(members []string) string { return "{" + strings.Join(members, ",") + "}" }

// renderBedrockInvoke renders a Messages response. If the response is a stream, each event except ping is wrapped in an
// AWS event stream frame.
func (c completion) renderBedrockInvoke() chunkedResponse {
	messagesResponse := c.renderMessages()
	if !messagesResponse.isStream {
		return messagesResponse
	}
	eventStream := newAWSEventStream()
	for _, event := range messagesResponse.chunks {
		if _, data, _ := strings.Cut(strings.TrimSpace(string(event)), "data: "); !strings.Contains(data, `"type":"ping"`) {
			eventStream.appendAWSFrame("chunk", `{"bytes":%q}`, base64.StdEncoding.EncodeToString([]byte(data)))
		}
	}
	return eventStream
}

// buildCloudError returns an error response in the format of route, or false if route uses Anthropic's error format.
func buildCloudError(route Route, status int, message string) (chunkedResponse, bool) {
	switch {
	case route.isGemini():
		return newJSONResponse(status, fmt.Sprintf(`{"error":{"code":%d,"message":%s,"status":"INVALID_ARGUMENT"}}`, status, message)), true
	case route == BedrockInvoke, route == BedrockConverse:
		return newJSONResponse(status, fmt.Sprintf(`{"__type":"ValidationException","message":%s}`, message)), true
	}
	return chunkedResponse{}, false
}

// ParseBlocks is like the function ParseBlocks, but parses body with the route, API and model of r.
func (r Request) ParseBlocks(body []byte) []Block {
	r.Body = body
	if r.Route.isGemini() {
		parsedPrompt, _ := parseGemini(&r)
		return parsedPrompt.exportBlocks()
	}
	if r.Route != "" {
		r, _ = r.convertToMessages()
	}
	return ParseBlocks(r.API, r.Body)
}
