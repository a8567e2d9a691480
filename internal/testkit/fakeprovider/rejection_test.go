package fakeprovider

import (
	"testing"

	"github.com/secateur/secateur/internal/testkit/check"
)

func TestContextWindow_OversizedPromptIsRejected(t *testing.T) {
	for api, expectedMessage := range map[API]string{
		Messages:  "prompt is too long: 101 tokens > 100 maximum",
		Chat:      "maximum context length is 100 tokens. However, your messages resulted in 101 tokens",
		Responses: "exceeds the context window",
		Compact:   "exceeds the context window",
	} {
		fixture := newProviderFixture(t)
		fixture.ContextWindow = 100
		buildSizedBody := func(tokenCount int) string {
			if api == Responses || api == Compact {
				return buildInputBody("m", "", buildUserText(makeFillerText("x", tokenCount)))
			}
			return buildMessagesBody("m", "", buildUserText(makeFillerText("x", tokenCount)))
		}
		fixture.mustPost(api, buildSizedBody(100))
		rejectedExchange := fixture.postRequest(api, buildSizedBody(101))
		assertRejection(t, rejectedExchange, 400, expectedMessage)
		check.Equal(t, "has error code context_length_exceeded", getResponseField(rejectedExchange, "error.code").Str == "context_length_exceeded", api != Messages)
		fixture.mustPost(CountTokens, buildMessagesBody("m", "", buildUserText(makeFillerText("x", 101))))
	}
}

func TestVendor_RejectsOtherVendorsKeysAndPaths(t *testing.T) {
	for _, testCase := range []struct {
		vendor         Vendor
		api            API
		header, key    string
		expectedStatus int
	}{
		{Anthropic, Messages, "X-Api-Key", "sk-ant-dummy", 200},
		{Anthropic, Chat, "Authorization", "Bearer sk-ant-dummy", 200},
		{Anthropic, Messages, "Authorization", "Bearer sk-proj-dummy", 401},
		{Anthropic, Responses, "X-Api-Key", "dummy", 404},
		{OpenAI, Compact, "Authorization", "Bearer sk-proj-dummy", 200},
		{OpenAI, Chat, "Authorization", "Bearer sk-ant-dummy", 401},
		{OpenAI, "/v1beta/models/m:generateContent", "X-Goog-Api-Key", "dummy", 401},
		{OpenAI, Messages, "X-Api-Key", "dummy", 404},
		{"", Chat, "X-Api-Key", "sk-ant-dummy", 200},
	} {
		fixture := newProviderFixture(t)
		fixture.Vendor = testCase.vendor
		check.Equal(t, string(testCase.vendor)+string(testCase.api)+" with "+testCase.key, fixture.postRequest(testCase.api, buildMinimalBody(testCase.api, ""), testCase.header, testCase.key).Status, testCase.expectedStatus)
	}
}
