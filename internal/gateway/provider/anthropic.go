package provider

import (
	"fmt"
	"net/http"
	"regexp"
	"strings"

	"github.com/secateur/secateur/internal/format"
	"github.com/secateur/secateur/internal/gateway/body"
	"github.com/secateur/secateur/internal/gateway/sessionid"
	"github.com/secateur/secateur/internal/gateway/usage"
	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/wire"
)

const (
	anthropicKeyPrefix   = "sk-ant-"
	anthropicOAuthPrefix = "sk-ant-oat"
)

// Anthropic is the Messages API.
var Anthropic = &Provider{
	Name: "anthropic", Title: "Anthropic", DefaultURL: "https://api.anthropic.com",
	Endpoints: []Endpoint{
		{suffix: "/v1/messages", Format: wire.FormatAnthropic, API: "anthropic-messages"},
		{suffix: "/v1/messages/count_tokens", Format: wire.FormatAnthropic, API: "anthropic-messages", IsPeek: true},
	},
	MatchesRequest: func(path string, header http.Header) bool {
		hasAnthropicHeader := header.Get("Anthropic-Version") != "" || header.Get("X-Api-Key") != ""
		hasAnthropicPath := strings.HasPrefix(path, "/v1/messages") || strings.HasPrefix(path, "/api/hello")
		return hasAnthropicHeader || strings.HasPrefix(sessionid.ExtractCredential(header), anthropicKeyPrefix) || hasAnthropicPath
	},
	ParseModel:      func(_ string, request *body.Body) (id, deployment string) { return request.Model(), "" },
	SupportedFields: Fields{Betas: true, ContextManagement: true, BlockBinding: true, CacheTTLs: true},
	SelectBreakpointStyle: func(request *body.Body, _ string, _ settings.Model) *format.BreakpointStyle {
		if !request.UsesCacheControl() {
			return nil // Cache writes cost extra, so the caller must opt in.
		}
		return format.CacheControlStyle
	},
	NewUsageParser: usage.NewParser,
	traits:         vendorTraits{keyPrefixes: []string{anthropicKeyPrefix}, pathPattern: regexp.MustCompile(`^/v1/messages`)},
	formatError: func(failure Failure, message []byte) string {
		errorType := "invalid_request_error"
		if failure.Status >= http.StatusInternalServerError {
			errorType = "api_error"
		}
		return fmt.Sprintf(`{"type":"error","error":{"type":%q,"message":%s}}`, errorType, message)
	},
}
