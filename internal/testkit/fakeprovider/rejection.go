package fakeprovider

import (
	"cmp"
	"fmt"
	"net/http"
	"strings"
)

// A requestError is the rejection of a request that violates a provider's rule.
type requestError struct {
	status  int
	message string
	code    string // OpenAI's error code, if status does not determine it
}

func newRequestError(status int, format string, args ...any) *requestError {
	return &requestError{status: status, message: fmt.Sprintf(format, args...)}
}

func newBadRequestError(format string, args ...any) *requestError {
	return newRequestError(http.StatusBadRequest, format, args...)
}

func newNotFoundError(request Request) *requestError {
	return newRequestError(http.StatusNotFound, "no endpoint %s %s", request.Method, request.Path)
}

// checkContextWindow rejects a prompt that exceeds windowTokens after server-side clearing.
func (p *prompt) checkContextWindow(windowTokens int) *requestError {
	tokenCount := p.countTokens()
	if windowTokens == 0 || tokenCount <= windowTokens || p.api == CountTokens {
		return nil
	}
	var rejection *requestError
	switch p.api {
	case Chat:
		rejection = newBadRequestError("This model's maximum context length is %d tokens. However, your messages resulted in %d tokens. "+
			"Please reduce the length of the messages.", windowTokens, tokenCount)
	case Responses:
		rejection = newBadRequestError("Your input exceeds the context window of this model. Please adjust your input and try again.")
	default:
		rejection = newBadRequestError("prompt is too long: %d tokens > %d maximum", tokenCount, windowTokens)
	}
	rejection.code = "context_length_exceeded"
	return rejection
}

var anthropicErrorTypeByStatus = map[int]string{
	401: "authentication_error", 403: "permission_error", 404: "not_found_error",
	413: "request_too_large", 429: "rate_limit_error", 529: "overloaded_error",
}

var openAIErrorCodeByStatus = map[int]string{
	401: "invalid_api_key", 413: "request_too_large", 429: "rate_limit_exceeded",
}

func buildErrorResponse(request Request, reply Reply, code string) chunkedResponse {
	message := quoteJSON(cmp.Or(reply.Text, http.StatusText(reply.Status), "Overloaded"))
	if response, isCloudError := buildCloudError(request.Route, reply.Status, message); isCloudError {
		return response
	}
	anthropicType, openAIType := "invalid_request_error", "invalid_request_error"
	if reply.Status >= http.StatusInternalServerError {
		anthropicType, openAIType = "api_error", "server_error"
	}
	isMessagesPath := strings.HasPrefix(request.Path, string(Messages))
	isUnknownAnthropicPath := request.API == "" && request.Header.Get("Anthropic-Version") != ""
	if request.Route != "" || isMessagesPath || isUnknownAnthropicPath {
		return newJSONResponse(reply.Status, fmt.Sprintf(`{"type":"error","error":{"type":%q,"message":%s}}`,
			cmp.Or(anthropicErrorTypeByStatus[reply.Status], anthropicType), message))
	}
	codeJSON := "null"
	if code = cmp.Or(code, openAIErrorCodeByStatus[reply.Status]); code != "" {
		codeJSON = quoteJSON(code)
	}
	return newJSONResponse(reply.Status, fmt.Sprintf(`{"error":{"message":%s,"type":%q,"param":null,"code":%s}}`,
		message, openAIType, codeJSON))
}
