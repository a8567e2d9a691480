package proxy

import (
	"strings"
	"testing"

	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/wire"
)

func TestModelAlias_IsResolvedForRemotePool(t *testing.T) {
	fixture := newProxyFixture(t, wire.Config{}, func(options *Options) {
		options.Settings.Models = settings.Table{"prod": {AliasOf: "gpt-6.3-astra"}, "writer": {AliasOf: opusModel}}
	})
	for _, testCase := range []struct{ prefix, bodyModel, expected string }{
		{"/v1", "writer", opusModel},
		{"/v1", "writer-2", "writer-2"},
		{"/openai/deployments/prod", "writer", "gpt-6.3-astra"},
		{"/openai/deployments/other", "gpt-5.4", "gpt-5.4"},
		{"/openai/deployments/gpt-5.5", "", "gpt-5.5"},
	} {
		receiveRequest := subscribe[wire.Request](fixture, "session.*.pre-request")
		body := strings.Replace(buildRequestBody(wire.FormatOpenAIChat, "", buildHistory(wire.FormatOpenAIChat, 1)), `"local"`, quoteJSON(testCase.bodyModel), 1)
		check.Equal(t, "upstream request body", string(fixture.post(testCase.prefix+"/chat/completions", body).upstream.RawBody), body)
		poolRequest := receiveRequest()
		for poolRequest.Route == nil {
			poolRequest = receiveRequest()
		}
		check.Equal(t, testCase.prefix+" "+testCase.bodyModel, poolRequest.Route.Model, testCase.expected)
	}
}
