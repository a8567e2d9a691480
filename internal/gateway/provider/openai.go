package provider

import (
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"

	"github.com/secateur/secateur/internal/format"
	"github.com/secateur/secateur/internal/gateway/body"
	"github.com/secateur/secateur/internal/gateway/usage"
	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/wire"
)

// OpenAI is the Chat Completions and Responses APIs.
var OpenAI = &Provider{
	Name: "openai", Title: "OpenAI", DefaultURL: "https://api.openai.com",
	Endpoints: []Endpoint{
		{suffix: "/chat/completions", Format: wire.FormatOpenAIChat, API: "openai-completions"},
		{suffix: "/responses", Format: wire.FormatOpenAIResponses, API: "openai-responses"},
		{suffix: "/responses/input_tokens", Format: wire.FormatOpenAIResponses, API: "openai-responses", IsPeek: true},
		{suffix: "/responses/compact", Format: wire.FormatOpenAIResponses, API: "openai-responses", IsPeek: true},
	},
	ParseModel: func(path string, request *body.Body) (id, deployment string) {
		_, deploymentPath, _ := strings.Cut(path, "/deployments/")
		deployment, _, _ = strings.Cut(deploymentPath, "/")
		return request.Model(), deployment
	},
	SelectBreakpointStyle: func(request *body.Body, id string, model settings.Model) *format.BreakpointStyle {
		// There are two cases:
		//   - A model with OpenAI breakpoints gets them, unless the caller disabled caching with explicit mode and no
		//     breakpoint.
		//   - Claude in the Chat format gets cache_control if the caller already uses it.
		switch {
		case model.SupportsBreakpoints && (!request.Member("prompt_cache_options").Get("mode").Is("explicit") || slices.ContainsFunc(request.Traits, format.Traits.HasBreakpoint)):
			return format.OpenAIBreakpointStyle
		case request.Spec == format.LookupSpec(wire.FormatOpenAIChat) && strings.Contains(strings.ToLower(id), "claude") && request.UsesCacheControl():
			return format.CacheControlStyle
		}
		return nil
	},
	CacheFamily:    "gpt-",
	NewUsageParser: usage.NewParser,
	traits:         vendorTraits{keyPrefixes: []string{"sk-"}, pathPattern: regexp.MustCompile(`^(/v1)?/(chat/completions|responses|embeddings)`)},
	formatError: func(failure Failure, message []byte) string {
		errorType := "invalid_request_error"
		if failure.Status >= http.StatusInternalServerError {
			errorType = "server_error"
		}
		return fmt.Sprintf(`{"error":{"message":%s,"type":%q,"param":null,"code":%q}}`, message, errorType, failure.Code)
	},
}
