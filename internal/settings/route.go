package settings

import (
	"net/url"
	"slices"
	"strings"

	"github.com/secateur/secateur/internal/wire"
)

// The credential types of a route.
const (
	AuthAPIKey = "api-key"
	AuthOAuth  = "oauth"
	AuthNone   = "none"
	// AuthToken is OpenClaw's name for a subscription's setup token. The engine replaces it with AuthOAuth.
	AuthToken = "token"
)

const apiAnthropic = "anthropic-messages"

// selectSide returns the side that prunes a request: SideClient, SideServer, or "" for no pruning. The first matching
// case applies:
//   - client, if the mode is cost-based or configuredSide is SideClient;
//   - server, if the caller's own context edits already clear tool uses;
//   - client, if the caller has other context edits, unless configuredSide is SideServer and the request allows
//     branches;
//   - server, for the Anthropic Messages API, if configuredSide is SideServer or the route goes directly to Anthropic;
//   - client, except for an OpenClaw-format request whose route is not eligible.
func selectSide(configuredSide, mode string, request *wire.Request) string {
	route := derefOrZero(request.Route)
	isOpenClawMessagesRoute := request.Format == wire.FormatOpenClaw && (route.API == "" || route.API == apiAnthropic)
	usesMessagesAPI := request.Format == wire.FormatAnthropic || isOpenClawMessagesRoute
	switch {
	case mode == ModePayback, mode == ModeAuto, configuredSide == SideClient:
		return SideClient
	case request.CallerEdits != nil && slices.Contains(request.CallerEdits.Types, wire.EditClearToolUses):
		return SideServer
	case request.CallerEdits != nil && (configuredSide != SideServer || request.Branch == nil):
		return SideClient
	case usesMessagesAPI && (configuredSide == SideServer || isDirectAnthropic(route)):
		return SideServer
	case request.Route == nil, request.Format != wire.FormatOpenClaw, isEligibleRoute(route):
		return SideClient
	}
	return ""
}

func isDirectAnthropic(route wire.Route) bool {
	isAnthropicAPI := normalizeName(route.Provider) == "anthropic" && route.API == apiAnthropic
	return isAnthropicAPI && route.Auth == AuthAPIKey && isAnthropicBaseURL(route.BaseURL)
}

// isAnthropicBaseURL reports whether baseURL is blank, which selects the provider's default, or has Anthropic's host.
func isAnthropicBaseURL(baseURL string) bool {
	return strings.TrimSpace(baseURL) == "" || parseHostname(baseURL) == "api.anthropic.com"
}

// isEligibleRoute implements OpenClaw's list of the routes whose prompt cache makes TTL-based pruning useful.
func isEligibleRoute(route wire.Route) bool {
	provider, model := normalizeName(route.Provider), normalizeName(route.Model)
	switch provider {
	case "anthropic", "anthropic-vertex":
		return true
	case "openai":
		host := parseHostname(route.BaseURL)
		isEligible := host == "api.openai.com" || host == "chatgpt.com"
		assignIfSet(&isEligible, route.SupportsPromptCacheKey)
		return isEligible
	case "openrouter":
		vendor, _, hasSlash := strings.Cut(strings.TrimPrefix(model, "openrouter/"), "/")
		return hasSlash && slices.Contains([]string{"anthropic", "deepseek", "moonshot", "moonshotai", "zai", "z-ai"}, vendor)
	case "amazon-bedrock":
		_, profile, _ := strings.Cut(model, ":application-inference-profile/")
		isClaudeModel := strings.Contains(model, "anthropic.claude") || strings.Contains(model, "anthropic/claude")
		isClaudeProfile := strings.HasPrefix(model, "arn:") && strings.Contains(profile, "claude")
		return isClaudeModel || isClaudeProfile
	}
	isKilocodeAnthropic := provider == "kilocode" && strings.HasPrefix(model, "anthropic/")
	isEligibleGemini := route.API == "google-generative-ai" && (strings.HasPrefix(model, "gemini-2.5") || strings.HasPrefix(model, "gemini-3"))
	return route.API == apiAnthropic || isKilocodeAnthropic || isEligibleGemini
}

func parseHostname(baseURL string) string {
	if baseURL = normalizeName(baseURL); !strings.Contains(baseURL, "://") {
		baseURL = "https://" + baseURL
	}
	parsedURL, err := url.Parse(baseURL)
	if err != nil {
		return ""
	}
	return parsedURL.Hostname()
}

// selectDefaultHeartbeat returns OpenClaw's default heartbeat interval for route, or "" if OpenClaw applies no "smart
// defaults" to the route.
func selectDefaultHeartbeat(route wire.Route) wire.Duration {
	switch provider := normalizeName(route.Provider); {
	case provider == "claude-cli", provider == "anthropic" && route.Auth == AuthOAuth:
		return "1h"
	case provider == "anthropic" && route.Auth == AuthAPIKey:
		return "30m"
	}
	return ""
}
