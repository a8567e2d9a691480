//go:build unix

package cluster

import "github.com/secateur/secateur/internal/testkit/fakeprovider"

const (
	unboundThinkingModel = "claude-sonnet-4-6"
	boundThinkingModel   = "claude-opus-5-6"
	chatModel            = "local"
	gptModel             = "gpt-5.6"
	geminiModel          = "gemini-2.5-pro"
)

// apiFormat holds the fmt templates and JSON fragments for the requests of one provider API.
type apiFormat struct {
	// userTemplate takes a text, replyTemplate a thinking block and a text, callTemplate a thinking block and a call
	// ID, and resultTemplate a call ID and a text.
	userTemplate, replyTemplate, callTemplate, resultTemplate string
	// historyKey is the JSON key of the messages, and systemTemplate takes the system prompt.
	historyKey, toolsField, systemTemplate string
	// shortBreakpoint or longBreakpoint is inserted before the messageSuffix of the last message.
	shortBreakpoint, longBreakpoint, messageSuffix string
}

var (
	anthropicFormat = &apiFormat{
		userTemplate:   `{"role":"user","content":[{"type":"text","text":"%s"}]}`,
		replyTemplate:  `{"role":"assistant","content":[%s{"type":"text","text":"%s"}]}`,
		callTemplate:   `{"role":"assistant","content":[%s{"type":"tool_use","id":"%s","name":"read","input":{}}]}`,
		resultTemplate: `{"role":"user","content":[{"type":"tool_result","tool_use_id":"%s","content":"%s"}]}`,
		historyKey:     "messages", toolsField: `"tools":[{"name":"read","input_schema":{"type":"object"}}],`, systemTemplate: `"system":"%s",`,
		shortBreakpoint: `,"cache_control":{"type":"ephemeral"}`, longBreakpoint: `,"cache_control":{"type":"ephemeral","ttl":"1h"}`, messageSuffix: "}]}",
	}
	chatFormat = &apiFormat{
		userTemplate:   `{"role":"user","content":[{"type":"text","text":"%s"}]}`,
		replyTemplate:  `{"role":"assistant","content":[%s{"type":"text","text":"%s"}]}`,
		callTemplate:   `{"role":"assistant","tool_calls":[%s{"id":"%s","type":"function","function":{"name":"read","arguments":"{}"}}]}`,
		resultTemplate: `{"role":"tool","tool_call_id":"%s","content":"%s"}`,
		historyKey:     "messages", toolsField: `"tools":[{"type":"function","function":{"name":"read"}}],`,
	}
	responsesFormat = &apiFormat{
		userTemplate:   `{"role":"user","content":[{"type":"input_text","text":"%s"}]}`,
		replyTemplate:  `{"role":"assistant","content":[%s{"type":"output_text","text":"%s"}]}`,
		callTemplate:   `{"type":"function_call",%s"call_id":"%s","name":"read","arguments":"{}"}`,
		resultTemplate: `{"type":"function_call_output","call_id":"%s","output":[{"type":"input_text","text":"%s"}]}`,
		historyKey:     "input", toolsField: `"tools":[{"type":"function","name":"read"}],`, systemTemplate: `"instructions":"%s",`,
	}
	geminiFormat = &apiFormat{
		userTemplate:   `{"role":"user","parts":[{"text":"%s"}]}`,
		replyTemplate:  `{"role":"model","parts":[%s{"text":"%s"}]}`,
		callTemplate:   `{"role":"model","parts":[%s{"functionCall":{"id":"%s","name":"read","args":{}}}]}`,
		resultTemplate: `{"role":"user","parts":[{"functionResponse":{"id":"%s","name":"read","response":{"output":"%s"}}}]}`,
		historyKey:     "contents", toolsField: `"tools":[{"functionDeclarations":[{"name":"read"}]}],`,
	}
	converseFormat = &apiFormat{
		userTemplate:   `{"role":"user","content":[{"text":"%s"}]}`,
		replyTemplate:  `{"role":"assistant","content":[%s{"text":"%s"}]}`,
		callTemplate:   `{"role":"assistant","content":[%s{"toolUse":{"toolUseId":"%s","name":"read","input":{}}}]}`,
		resultTemplate: `{"role":"user","content":[{"toolResult":{"toolUseId":"%s","content":[{"text":"%s"}]}}]}`,
		historyKey:     "messages", toolsField: `"toolConfig":{"tools":[{"toolSpec":{"name":"read"}}]},`, systemTemplate: `"system":[{"text":"%s"}],`,
		shortBreakpoint: `,{"cachePoint":{"type":"default"}}`, longBreakpoint: `,{"cachePoint":{"type":"default","ttl":"1h"}}`, messageSuffix: "]}",
	}
)

// route is a provider endpoint with a model. fixedFields holds the JSON fields that are the same in every request.
type route struct {
	*apiFormat
	name, path, fixedFields string
	// hasBoundThinking is true if the model binds its thinking blocks to the preceding history.
	hasBoundThinking bool
}

const maxTokensField = `"max_tokens":9,`

var (
	chatRoute = &route{apiFormat: chatFormat, name: "Chat", path: string(fakeprovider.Chat), fixedFields: `"model":"` + chatModel + `",`}
	routes    = []*route{
		chatRoute,
		{apiFormat: anthropicFormat, name: "Messages", path: string(fakeprovider.Messages), fixedFields: maxTokensField + `"model":"` + unboundThinkingModel + `",`},
		{
			apiFormat: anthropicFormat, name: "Messages with bound thinking", path: string(fakeprovider.Messages), hasBoundThinking: true,
			fixedFields: maxTokensField + `"model":"` + boundThinkingModel + `","thinking":{"type":"adaptive"},`,
		},
		{apiFormat: responsesFormat, name: "Responses", path: string(fakeprovider.Responses), fixedFields: `"model":"` + gptModel + `",`},
		{apiFormat: geminiFormat, name: "Gemini", path: "/v1beta/models/" + geminiModel + ":generateContent"},
		{apiFormat: converseFormat, name: "Converse", path: "/model/us.anthropic." + unboundThinkingModel + "/converse"},
		{
			apiFormat: anthropicFormat, name: "Claude on Vertex", path: "/v1/projects/p/locations/l/publishers/anthropic/models/" + unboundThinkingModel + ":rawPredict",
			fixedFields: maxTokensField + `"anthropic_version":"vertex-2023-10-16",`,
		},
	}
)
