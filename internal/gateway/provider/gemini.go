package provider

import (
	"cmp"
	"fmt"
	"net/http"
	"regexp"
	"strings"

	"github.com/secateur/secateur/internal/gateway/body"
	"github.com/secateur/secateur/internal/gateway/usage"
	"github.com/secateur/secateur/internal/wire"
)

var geminiPaths = regexp.MustCompile(`^/(upload/)?v1(alpha|beta)/`)

// Gemini is Google's generateContent API, authenticated with an API key.
var Gemini = &Provider{
	Name: "gemini", Title: "Gemini", RouteName: "google", DefaultURL: "https://generativelanguage.googleapis.com",
	Endpoints: buildGeminiEndpoints("/models/", "google-generative-ai"),
	MatchesRequest: func(path string, header http.Header) bool {
		return header.Get("X-Goog-Api-Key") != "" || geminiPaths.MatchString(path)
	},
	ParseModel:     parseGoogleModel,
	NewUsageParser: usage.NewParser,
	traits: vendorTraits{
		vendorName: "Google", keyPrefixes: []string{"AIza", "ya29."}, headers: []string{"X-Goog-Api-Key"}, queryParameters: []string{"key"},
		pathPattern: regexp.MustCompile(`^/(upload/)?v1(alpha|beta|internal)|^/v1/projects/|:((stream)?([gG]enerateContent|[rR]awPredict)|countTokens|embedContent)$`),
	},
	formatError: formatGoogleError,
}

func buildGeminiEndpoints(infix, api string) []Endpoint {
	return []Endpoint{
		{infix: infix, suffix: ":generateContent", Format: wire.FormatGemini, API: api},
		{infix: infix, suffix: ":streamGenerateContent", Format: wire.FormatGemini, API: api},
		{infix: infix, suffix: ":countTokens", Format: wire.FormatGemini, API: api, IsPeek: true, Envelope: []string{"generateContentRequest"}},
	}
}

// parseGoogleModel parses .../models/MODEL:METHOD. Only Vertex's count-tokens request for Claude has the model in its
// body.
func parseGoogleModel(path string, request *body.Body) (id, deployment string) {
	id, _, _ = strings.Cut(path[strings.LastIndexByte(path, '/')+1:], ":")
	if id == "count-tokens" {
		id = request.Model()
	}
	return id, ""
}

var googleStatusByHTTPStatus = map[int]string{
	http.StatusUnauthorized: "UNAUTHENTICATED", http.StatusForbidden: "PERMISSION_DENIED", http.StatusNotFound: "NOT_FOUND",
	http.StatusRequestTimeout: "DEADLINE_EXCEEDED", http.StatusBadGateway: "UNAVAILABLE", http.StatusServiceUnavailable: "UNAVAILABLE",
}

func formatGoogleError(failure Failure, message []byte) string {
	return fmt.Sprintf(`{"error":{"code":%d,"message":%s,"status":%q}}`, failure.Status, message, cmp.Or(googleStatusByHTTPStatus[failure.Status], "INVALID_ARGUMENT"))
}
