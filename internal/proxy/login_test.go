package proxy

import (
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/secateur/secateur/internal/testkit/check"
)

func TestRouting_ChatGPTLoginUsesSeparateDefaultHost(t *testing.T) {
	for _, testCase := range []struct{ configuredURL, path, accountID, expected string }{
		{"", "/v1/responses", "a", "https://chatgpt.com/backend-api/codex/responses"},
		{"", "/codex/responses", "a", "https://chatgpt.com/backend-api/codex/responses"},
		{"", "/v1/responses", "", "https://api.openai.com/v1/responses"},
		{"http://gateway.test", "/v1/responses", "a", "http://gateway.test/v1/responses"},
	} {
		request := httptest.NewRequest(http.MethodPost, testCase.path, nil)
		request.Header.Set("Chatgpt-Account-Id", testCase.accountID)
		check.Equal(t, testCase.path, check.Must(New(Options{OpenAIURL: testCase.configuredURL})).resolveTarget(request).url.String(), testCase.expected)
	}
}
