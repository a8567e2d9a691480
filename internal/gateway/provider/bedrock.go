package provider

import (
	"cmp"
	"fmt"
	"net/http"
	"regexp"
	"strings"

	"github.com/secateur/secateur/internal/format"
	"github.com/secateur/secateur/internal/gateway/body"
	"github.com/secateur/secateur/internal/gateway/usage"
	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/wire"
)

var (
	bedrockPaths       = regexp.MustCompile(`^/(model|inference-profiles|foundation-models|guardrail|async-invoke)(/|$)`)
	bedrockRuntimeHost = regexp.MustCompile(`^bedrock-runtime\.([a-z0-9-]+)\.amazonaws\.com$`)
)

// Bedrock is the Converse API. It has no default host, because each region has its own.
var Bedrock = &Provider{
	Name: "bedrock", Title: "Bedrock", RouteName: "amazon-bedrock", ExampleURL: "https://bedrock-runtime.us-east-1.amazonaws.com",
	Endpoints: []Endpoint{
		{infix: "/model/", suffix: "/converse", Format: wire.FormatBedrockConverse, API: "bedrock-converse-stream"},
		{infix: "/model/", suffix: "/converse-stream", Format: wire.FormatBedrockConverse, API: "bedrock-converse-stream"},
		{infix: "/model/", suffix: "/count-tokens", Format: wire.FormatBedrockConverse, API: "bedrock-converse-stream", IsPeek: true, Envelope: []string{"input", "converse"}},
	},
	MatchesRequest:  func(path string, _ http.Header) bool { return bedrockPaths.MatchString(path) },
	ParseModel:      parseBedrockModel,
	SupportedFields: Fields{Betas: true, BetasInBody: true, BlockBinding: true, CacheTTLs: true},
	SelectBreakpointStyle: func(request *body.Body, id string, _ settings.Model) *format.BreakpointStyle {
		// Other models restrict the positions of cache points.
		if !strings.Contains(strings.ToLower(id), "claude") || !request.UsesCacheControl() {
			return nil
		}
		return format.CachePointStyle
	},
	SigningService: "bedrock",
	NewUsageParser: usage.NewParser,
	traits: vendorTraits{
		vendorName: "AWS", keyPrefixes: []string{"AWS4-", "ABSK", "bedrock-api-key-"},
		headers: []string{"X-Amz-Security-Token"}, queryParameters: []string{"X-Amz-Signature"},
		pathPattern: regexp.MustCompile(`^/model/.+/(invoke|converse|count-tokens)`),
	},
	formatError: formatAWSError,
}

// BedrockInvoke is the InvokeModel API, whose body is in the model's native format. Only Claude's format is parsed.
var BedrockInvoke = &Provider{
	Name: Bedrock.Name, Title: Bedrock.Title, RouteName: Bedrock.RouteName, ExampleURL: Bedrock.ExampleURL,
	Endpoints: []Endpoint{
		{infix: "/model/", suffix: "/invoke", Format: wire.FormatAnthropic, API: "anthropic-messages", RequiredMember: "anthropic_version"},
		{infix: "/model/", suffix: "/invoke-with-response-stream", Format: wire.FormatAnthropic, API: "anthropic-messages", RequiredMember: "anthropic_version"},
	},
	ParseModel:            parseBedrockModel,
	SupportedFields:       Anthropic.SupportedFields.withBetasInBody(),
	SelectBreakpointStyle: Anthropic.SelectBreakpointStyle,
	SigningService:        Bedrock.SigningService,
	NewUsageParser:        usage.NewParser,
	formatError:           formatAWSError,
}

// BedrockMessages is Anthropic's Messages API, which Bedrock serves from a second host in each region.
var BedrockMessages = &Provider{
	Name: Bedrock.Name, Title: Bedrock.Title, RouteName: Bedrock.RouteName, ExampleURL: Bedrock.ExampleURL,
	Endpoints: []Endpoint{
		{suffix: "/anthropic/v1/messages", Format: wire.FormatAnthropic, API: "anthropic-messages"},
		{suffix: "/anthropic/v1/messages/count_tokens", Format: wire.FormatAnthropic, API: "anthropic-messages", IsPeek: true},
	},
	MapHost: func(host string) string {
		return bedrockRuntimeHost.ReplaceAllString(host, "bedrock-mantle.$1.api.aws")
	},
	ParseModel:            Anthropic.ParseModel,
	SupportedFields:       Anthropic.SupportedFields,
	SelectBreakpointStyle: Anthropic.SelectBreakpointStyle,
	SigningService:        "bedrock-mantle",
	NewUsageParser:        usage.NewParser,
	formatError:           Anthropic.formatError,
}

// parseBedrockModel parses /model/ID/METHOD, where ID may be an ARN that contains slashes.
func parseBedrockModel(path string, _ *body.Body) (id, deployment string) {
	_, remainder, _ := strings.Cut(path, "/model/")
	return remainder[:max(0, strings.LastIndexByte(remainder, '/'))], ""
}

// awsErrorTypeByStatus holds error types that the AWS SDKs recognize, and retry if the status is retryable.
var awsErrorTypeByStatus = map[int]string{
	http.StatusUnauthorized: "AccessDeniedException", http.StatusForbidden: "AccessDeniedException", http.StatusNotFound: "ResourceNotFoundException",
	http.StatusRequestTimeout: "RequestTimeoutException",
	http.StatusBadGateway:     "ServiceUnavailableException", http.StatusServiceUnavailable: "ServiceUnavailableException",
}

func formatAWSError(failure Failure, message []byte) string {
	return fmt.Sprintf(`{"__type":%q,"message":%s}`, cmp.Or(awsErrorTypeByStatus[failure.Status], "ValidationException"), message)
}
