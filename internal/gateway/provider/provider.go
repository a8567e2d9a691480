// Package provider describes the upstream APIs that the proxy supports. A Provider holds all that differs between them:
// paths, credentials, model location, request fields, usage and error formats. A Table routes a request to a Provider
// and an Endpoint, and a Rejection classifies an error response.
package provider

import (
	"net/http"
	"slices"
	"strings"

	"github.com/secateur/secateur/internal/format"
	"github.com/secateur/secateur/internal/gateway/body"
	"github.com/secateur/secateur/internal/gateway/sessionid"
	"github.com/secateur/secateur/internal/gateway/usage"
	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/wire"
)

// All lists every provider, in the order in which FindProvider tries them.
var All = append(Table{Vertex, GeminiOnVertex, Gemini, Bedrock, BedrockInvoke, BedrockMessages}, GatewayAPIs...)

// GatewayAPIs are the providers whose URL may point to a third-party gateway, which also serves the paths of the other
// providers.
var GatewayAPIs = Table{Anthropic, OpenAI}

// A Table is a list of providers in matching order.
type Table []*Provider

// ListHosts returns one provider for each configurable base URL.
func ListHosts() Table {
	return slices.CompactFunc(slices.Clone(All), func(a, b *Provider) bool { return a.Name == b.Name })
}

// A Provider describes one API, independently of the server that implements it.
type Provider struct {
	// Name identifies the base URL, and adjacent entries of All may share it. Title is the display name in messages.
	Name, Title string
	// RouteName is the provider name in a wire.Route, if that differs from Name.
	RouteName string
	// ExampleURL is shown in error messages for a provider without a DefaultURL.
	DefaultURL, ExampleURL string
	// MapHost, if set, maps the host of the configured URL to the host that serves this API.
	MapHost   func(host string) string
	Endpoints []Endpoint
	// MatchesRequest distinguishes providers on shared paths, such as /v1/models. It may be nil.
	MatchesRequest func(path string, header http.Header) bool
	// ParseModel returns a request's model ID, and the deployment if the unescaped path names one.
	ParseModel func(path string, request *body.Body) (id, deployment string)
	// CacheFamily is the model whose cache TTL applies to models without their own TTL, or "".
	CacheFamily     string
	SupportedFields Fields
	// SelectBreakpointStyle returns the syntax for adding cache breakpoints to a request. It is nil, or returns nil, if
	// breakpoints must not be added.
	SelectBreakpointStyle func(request *body.Body, id string, model settings.Model) *format.BreakpointStyle
	// SigningService is the service name in an AWS signature, or "".
	SigningService string
	// NewUsageParser returns a parser for a response with the given Content-Encoding.
	NewUsageParser func(encoding string) *usage.Parser

	traits vendorTraits
	// formatError formats the body of an error that the proxy generates. message is a quoted JSON string.
	formatError func(failure Failure, message []byte) string
}

// An Endpoint is a path whose requests contain a history.
type Endpoint struct {
	// A matching path ends in suffix and contains infix.
	suffix, infix string
	Format        wire.Format
	API           string
	// IsPeek marks a request that is not a conversation turn: it gets the active edits and changes no session state.
	IsPeek bool
	// Envelope is the member path to the model request, for a body that wraps one.
	Envelope []string
	// RequiredMember, if set, is a top-level member whose absence means that the body is in another format.
	RequiredMember string
}

// Fields lists the request fields that the proxy may add for a provider.
type Fields struct {
	Betas, ContextManagement, BlockBinding, CacheTTLs bool
	// BetasInBody is set if the provider reads betas from the body instead of the header.
	BetasInBody bool
}

func (f Fields) withBetasInBody() Fields {
	f.BetasInBody = true
	return f
}

// FindProvider routes a request by its unescaped path: to the first provider with a matching endpoint, else to the
// first whose MatchesRequest accepts it, else to the last provider. The Endpoint is zero for a pass-through request.
func (t Table) FindProvider(method, path string, header http.Header) (*Provider, Endpoint) {
	for _, candidate := range t {
		for _, endpoint := range candidate.Endpoints {
			if prefix, found := strings.CutSuffix(path, endpoint.suffix); found && method == http.MethodPost && strings.Contains(prefix+"/", endpoint.infix) {
				return candidate, endpoint
			}
		}
	}
	for _, candidate := range t {
		if candidate.MatchesRequest != nil && candidate.MatchesRequest(path, header) {
			return candidate, Endpoint{}
		}
	}
	return t[len(t)-1], Endpoint{}
}

// URLFlag returns the name of the flag that overrides DefaultURL.
func (p *Provider) URLFlag() string { return p.Name + "-url" }

// ParseRequestedWindow returns the context window, in tokens, that a request's betas enable, or 0.
func (p *Provider) ParseRequestedWindow(header http.Header, request *body.Body) int64 {
	betaLists := header.Values("Anthropic-Beta")
	if p.SupportedFields.BetasInBody {
		betaLists = request.ParseBetas()
	}
	for _, betaList := range betaLists {
		for beta := range strings.SplitSeq(betaList, ",") {
			if p.SupportedFields.Betas && strings.HasPrefix(strings.TrimSpace(beta), "context-1m") {
				return 1_000_000 // the context window, in tokens, that this beta enables
			}
		}
	}
	return 0
}

// ClassifyAuth returns the type of a request's credential: none, OAuth token or API key.
func ClassifyAuth(header http.Header) string {
	switch credential := sessionid.ExtractCredential(header); {
	case credential == "":
		return settings.AuthNone
	case strings.Contains(credential, anthropicOAuthPrefix):
		return settings.AuthOAuth
	}
	return settings.AuthAPIKey
}
