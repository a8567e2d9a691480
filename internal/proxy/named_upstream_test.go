package proxy

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/secateur/secateur/internal/gateway/provider"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/wire"
)

func TestRouting_PathSelectsUpstream(t *testing.T) {
	fixture := newProxyFixture(t, wire.Config{}, withUpstreamHandler(t, "", "", echoAddress), func(options *Options) {
		*options.FindURLOption(provider.Vertex), *options.FindURLOption(provider.Bedrock) = "https://vertex.test/v1", "https://bedrock-runtime.eu-west-1.amazonaws.com"
		check.NoError(t, options.AddUpstream("router=https://router.test/api/v1"))
	})
	const vertexClaudePath = "/v1/projects/p/locations/l/publishers/anthropic/models/m:rawPredict"
	for path, expected := range map[string]string{
		"/v1beta/models/m%3AstreamGenerateContent?alt=sse": "generativelanguage.googleapis.com/v1beta/models/m%3AstreamGenerateContent?alt=sse",
		vertexClaudePath: "vertex.test" + vertexClaudePath,
		"/v1/publishers/google/models/m:generateContent": "vertex.test/v1/publishers/google/models/m:generateContent",
		"/model/a%3Ab%2Fc/converse":                      "bedrock-runtime.eu-west-1.amazonaws.com/model/a%3Ab%2Fc/converse",
		"/anthropic/v1/messages":                         "bedrock-mantle.eu-west-1.api.aws/anthropic/v1/messages",
		"/u/router/v1/chat/completions":                  "router.test/api/v1/chat/completions",
		"/t/a/u/router/v1/models":                        "router.test/api/v1/models",
		"/u/router/t/a/mcp":                              "router.test/api/v1/mcp",
		"/u/router//elsewhere.test/@x":                   "router.test/api/v1//elsewhere.test/@x",
		"/u/router/%2e%2e/admin":                         "400 misdirected",
		"/u/elsewhere.test/v1/messages":                  "404 misdirected",
		"/u//v1/messages":                                "404 misdirected",
		"/v1internal:generateContent":                    "400 misdirected",
	} {
		actual := fixture.post(path, "{}", "X-Api-Key", "")
		if actual.status != http.StatusOK {
			actual.body = fmt.Sprint(actual.status, " ", actual.reason)
		}
		check.Equal(t, path, actual.body, expected)
	}
}

func TestAddUpstream_DescribesInvalidValue(t *testing.T) {
	options := Options{Upstreams: map[string]string{"a": "http://a"}}
	for setting, expected := range map[string]string{
		"http://a": "NAME=URL", "=http://a": "NAME=URL", "a/b=http://a": "NAME=URL", "a=http://b": "twice", "b=b": "https://HOST", "b=http://me:hush@b": "user name",
	} {
		if actual := fmt.Sprint(options.AddUpstream(setting)); !strings.Contains(actual, expected) || strings.Contains(actual, "hush") {
			t.Errorf("AddUpstream(%q) = %s, expected an error with %q and without the password", setting, actual, expected)
		}
	}
}

func TestRejectWebSockets_AppliesOnlyToResponsesPath(t *testing.T) {
	for _, shouldReject := range []bool{false, true} {
		fixture := newProxyFixture(t, wire.Config{}, withUpstreamHandler(t, "", "", echoAddress), func(options *Options) { options.RejectWebSockets = shouldReject })
		for path, isResponses := range map[string]bool{"/t/a" + responsesPath: true, "/v1/realtime": false} {
			request := check.Must(http.NewRequestWithContext(t.Context(), http.MethodGet, fixture.server.URL+path, nil))
			request.Header = http.Header{"Connection": {"Upgrade"}, "Upgrade": {"websocket"}}
			response, err := plainClient.Do(request)
			check.NoError(t, err)
			check.NoError(t, response.Body.Close())
			check.Equal(t, path, response.StatusCode == http.StatusUpgradeRequired, shouldReject && isResponses)
		}
	}
}
