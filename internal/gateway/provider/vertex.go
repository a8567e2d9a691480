package provider

import (
	"net/http"
	"regexp"

	"github.com/secateur/secateur/internal/gateway/usage"
	"github.com/secateur/secateur/internal/wire"
)

const vertexClaudeInfix = "/publishers/anthropic/models/"

var vertexPaths = regexp.MustCompile(`^(/v1(beta1)?)?/(projects/[^/]+/locations|publishers)/`)

// Vertex is Claude on Google Cloud. It has no default host, because each region has its own.
var Vertex = &Provider{
	Name: "vertex", Title: "Vertex AI", RouteName: "anthropic-vertex", ExampleURL: "https://us-east5-aiplatform.googleapis.com",
	Endpoints: []Endpoint{
		{infix: vertexClaudeInfix, suffix: "/count-tokens:rawPredict", Format: wire.FormatAnthropic, API: "anthropic-messages", IsPeek: true},
		{infix: vertexClaudeInfix, suffix: ":rawPredict", Format: wire.FormatAnthropic, API: "anthropic-messages"},
		{infix: vertexClaudeInfix, suffix: ":streamRawPredict", Format: wire.FormatAnthropic, API: "anthropic-messages"},
	},
	MatchesRequest:        func(path string, _ http.Header) bool { return vertexPaths.MatchString(path) },
	ParseModel:            parseGoogleModel,
	SupportedFields:       Anthropic.SupportedFields,
	SelectBreakpointStyle: Anthropic.SelectBreakpointStyle,
	NewUsageParser:        usage.NewParser,
	formatError:           formatGoogleError,
}

// GeminiOnVertex is the Gemini API on the same host as Vertex.
var GeminiOnVertex = &Provider{
	Name: Vertex.Name, Title: Vertex.Title, RouteName: "google-vertex", ExampleURL: Vertex.ExampleURL,
	Endpoints:      buildGeminiEndpoints("/publishers/google/models/", "google-vertex"),
	ParseModel:     parseGoogleModel,
	NewUsageParser: usage.NewParser,
	formatError:    formatGoogleError,
}
