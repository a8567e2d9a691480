package provider

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/secateur/secateur/internal/testkit/check"
)

func newTooLong(promptTokens, limitTokens int64) Rejection {
	return Rejection{IsTooLong: true, PromptTokens: promptTokens, LimitTokens: limitTokens}
}

func TestParseRejection_RecognizesProviderMessages(t *testing.T) {
	const windowPrefix = "This model's maximum context length is 8192 tokens"
	for _, testCase := range []struct {
		message  string
		expected Rejection
	}{
		{"messages.3.content.0: Invalid `signature` in `thinking` block. The block is bound to a different conversation.", Rejection{IsBoundThinking: true}},
		{"messages.3.content.0: Invalid `signature` in `thinking` block", Rejection{}},
		{"max_tokens: 300000 > 128000, which is the maximum allowed number of output tokens", Rejection{}},
		{"Request exceeds the maximum size", Rejection{}},
		{"prompt is too long: 213462 tokens > 200000 maximum", newTooLong(213462, 200000)},
		{"Prompt is too long", newTooLong(0, 0)},
		{"input length and `max_tokens` exceed context limit: 199759 + 8192 > 200000, decrease input length", newTooLong(199759, 191808)},
		{windowPrefix + ". However, your messages resulted in 8545 tokens. Please reduce the length of the messages.", newTooLong(8545, 8192)},
		{windowPrefix + ". However, you requested 9000 tokens (8000 in the messages, 1000 in the completion).", newTooLong(8000, 7192)},
		{windowPrefix + ". However, you requested 9000 tokens (7500 in the messages, 500 in the functions, and 1000 in the completion).", newTooLong(8000, 7192)},
		{windowPrefix + ". However, you requested about 9000 tokens (7000 of text input, 1000 of tool input, 1000 in the output).", newTooLong(8000, 7192)},
		{windowPrefix + ". However, you requested 1000 output tokens and your prompt contains at least 7193 input tokens", newTooLong(7193, 7192)},
		{windowPrefix + " and your request has 7000 input tokens (2000 > 8192 - 7000).", newTooLong(7000, 6192)},
		{windowPrefix + ". However, your request has 9000 input tokens.", newTooLong(9000, 8192)},
		{"Input tokens exceed the configured limit of 272000 tokens. Your messages resulted in 289650 tokens.", newTooLong(289650, 272000)},
		{"Your input exceeds the context window of this model.", newTooLong(0, 0)},
		{"request (69716 tokens) exceeds the available context size (65536 tokens), try increasing it", newTooLong(69716, 65536)},
		{"the request exceeds the available context size, try increasing it", newTooLong(0, 0)},
		{"The number of tokens to keep from the initial prompt is greater than the context length", newTooLong(0, 0)},
		{"Input length (160062 tokens) exceeds the maximum allowed length (59862 tokens).", newTooLong(160062, 59862)},
		{"The input (9000 tokens) is longer than the model's context length (8192 tokens).", newTooLong(9000, 8192)},
		{"Input length (265330) exceeds model's maximum context length (262144).", newTooLong(265330, 262144)},
		{"Requested token count exceeds the model's maximum context length of 131072 tokens", newTooLong(0, 131072)},
		{"Input is too long for requested model.", newTooLong(0, 0)},
		{"The input token count (1196265) exceeds the maximum number of tokens allowed (1048575)", newTooLong(1196265, 1048575)},
		{"This model's maximum prompt length is 131072 but the request contains 537812 tokens", newTooLong(537812, 131072)},
		{"Prompt contains 40000 tokens and 0 draft tokens, too large for model with 32768 maximum context length", newTooLong(40000, 32768)},
		{"prompt token count of 130000 exceeds the limit of 128000", newTooLong(130000, 128000)},
		{"Your request exceeded model token limit: 262144 (requested: 270000)", newTooLong(270000, 262144)},
		{"invalid params, context window exceeds limit", newTooLong(0, 0)},
		{"Please reduce the length of the messages or completion.", newTooLong(0, 0)},
	} {
		// Marshal escapes ">", as servers written in Go do.
		quotedMessage := check.Must(json.Marshal(testCase.message))
		relayedError := check.Must(json.Marshal(Anthropic.FormatErrorBody(Failure{}, testCase.message)))
		for _, body := range []string{
			testCase.message,
			Anthropic.FormatErrorBody(Failure{}, testCase.message),
			OpenAI.FormatErrorBody(Failure{}, testCase.message),
			`[{"error":` + string(quotedMessage) + `}]`,
			`{"error":{"message":"Provider returned error","metadata":{"raw":` + string(relayedError) + `}}}`,
		} {
			check.Equal(t, body, ParseRejection([]byte(body)), testCase.expected)
		}
	}
}

func TestParseRejection_ReadsOnlyErrorMembers(t *testing.T) {
	for body, expected := range map[string]Rejection{
		`{"error":{"message":"Too much.","code":"context_length_exceeded"}}`: newTooLong(0, 0),
		`{"detail":[{"msg":"Field required","input":"prompt is too long"}]}`: {},
		strings.Repeat("[", 1<<20): {},
		"":                         {},
	} {
		check.Equal(t, body[:min(len(body), 80)], ParseRejection([]byte(body)), expected)
	}
}

func FuzzParseRejection(f *testing.F) {
	f.Add(`{"error":{"message":"prompt is too long: 210000 tokens > 200000 maximum"}}`)
	f.Add(`[{"error":{"metadata":{"raw":"{\"message\":\"bound to a different conversation\"}"}}}]`)
	f.Add(`maximum context length is 10 tokens. You requested 20 tokens (30 in the completion)`)
	f.Fuzz(func(t *testing.T, body string) {
		rejection := ParseRejection([]byte(body))
		if rejection.IsBoundThinking && rejection.IsTooLong || min(rejection.PromptTokens, rejection.LimitTokens) < 0 || !rejection.IsTooLong && rejection.PromptTokens+rejection.LimitTokens > 0 {
			t.Errorf("ParseRejection(%q) = %+v, expected at most one cause, and non-negative token counts only with IsTooLong", body, rejection)
		}
	})
}
