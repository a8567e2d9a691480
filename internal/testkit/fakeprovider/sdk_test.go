package fakeprovider

import (
	"errors"
	"net/http"
	"testing"

	"github.com/anthropics/anthropic-sdk-go/v2"
	anthropicoption "github.com/anthropics/anthropic-sdk-go/v2/option"
	"github.com/openai/openai-go/v3"
	openaioption "github.com/openai/openai-go/v3/option"
	"github.com/openai/openai-go/v3/responses"

	"github.com/secateur/secateur/internal/testkit/check"
)

var fullReply = Reply{
	Thinking: "Let me see.", Text: "Two \"files\",\n100% née.",
	Calls: []Call{{Name: "read", Input: `{"path":"a"}`}, {ID: "second", Name: "list"}},
}

func (f *providerFixture) newAnthropicClient() anthropic.Client {
	return anthropic.NewClient(anthropicoption.WithoutEnvironmentDefaults(),
		anthropicoption.WithBaseURL(f.url), anthropicoption.WithAPIKey("dummy"), anthropicoption.WithMaxRetries(0))
}

func (f *providerFixture) newOpenAIClient() openai.Client {
	return openai.NewClient(openaioption.WithBaseURL(f.url+"/v1"), openaioption.WithAPIKey("dummy"), openaioption.WithMaxRetries(0))
}

func TestAnthropicSDK_ParsesResponsesStreamsAndErrors(t *testing.T) {
	fixture := newProviderFixture(t)
	fixture.setReply(fullReply)
	client := fixture.newAnthropicClient()
	params := anthropic.BetaMessageNewParams{
		Model: opus55Model, MaxTokens: 100, Betas: []anthropic.AnthropicBeta{contextBeta, bindingBeta},
		Messages:     []anthropic.BetaMessageParam{anthropic.NewBetaUserMessage(anthropic.NewBetaTextBlock(largeText))},
		CacheControl: anthropic.NewBetaCacheControlEphemeralParam(),
	}
	editsOption := anthropicoption.WithJSONSet("context_management.edits", []map[string]any{{
		"type": clearToolUsesEdit, "trigger": map[string]any{"type": "tool_uses", "value": 1}, "keep": map[string]any{"type": "tool_uses", "value": 1},
	}})
	// Each turn sends back the message that the SDK parsed, so its thinking signatures must remain valid.
	for turn := range 4 {
		message := &anthropic.BetaMessage{}
		if turn%2 == 0 {
			var err error
			message, err = client.Beta.Messages.New(t.Context(), params, editsOption)
			check.NoError(t, err)
		} else {
			events := client.Beta.Messages.NewStreaming(t.Context(), params, editsOption)
			for events.Next() {
				check.NoError(t, message.Accumulate(events.Current()))
			}
			check.NoError(t, events.Err())
		}
		check.Equal(t, "thinking", message.Content[0].Thinking, fullReply.Thinking)
		check.Equal(t, "text", message.Content[1].Text, fullReply.Text)
		check.Equal(t, "input", string(message.Content[2].Input), fullReply.Calls[0].Input)
		check.Equal(t, "stop reason", message.StopReason, "tool_use")
		usage := message.Usage
		check.Equal(t, "usage", Usage{
			UncachedTokens: int(usage.InputTokens), CacheReadTokens: int(usage.CacheReadInputTokens), ShortWriteTokens: int(usage.CacheCreationInputTokens), OutputTokens: int(usage.OutputTokens),
		}, fixture.waitForLastExchange().Usage)
		if turn > 0 {
			check.Equal(t, "cache hit", usage.CacheReadInputTokens >= 2000, true)
			check.Equal(t, "cleared tool uses", int(message.ContextManagement.AppliedEdits[0].ClearedToolUses), 2*turn-1)
		}
		params.Messages = append(params.Messages, message.ToParam(), anthropic.NewBetaUserMessage(
			anthropic.NewBetaToolResultBlock(message.Content[2].ID, "x", false), anthropic.NewBetaToolResultBlock("second", "y", false)))
	}

	countResponse, err := client.Messages.CountTokens(t.Context(), anthropic.MessageCountTokensParams{
		Model: sonnetModel, Messages: []anthropic.MessageParam{anthropic.NewUserMessage(anthropic.NewTextBlock(largeText))},
	})
	check.NoError(t, err)
	check.Equal(t, "token count", countResponse.InputTokens, 2000)

	fixture.setReply(Reply{Status: 529, Header: http.Header{"Retry-After": {"3"}}})
	_, err = client.Beta.Messages.New(t.Context(), params)
	apiErr, isAPIError := errors.AsType[*anthropic.Error](err)
	if !isAPIError {
		t.Fatalf("Messages.New error = %v, expected *anthropic.Error", err)
	}
	check.Equal(t, "error type", apiErr.Type(), "overloaded_error")
	check.Equal(t, "Retry-After header", apiErr.Response.Header.Get("Retry-After"), "3")
}

func TestOpenAISDK_ParsesChatResponsesAndErrors(t *testing.T) {
	fixture := newProviderFixture(t)
	fixture.setReply(fullReply)
	client := fixture.newOpenAIClient()
	params := openai.ChatCompletionNewParams{Model: "gpt-5.4", Messages: []openai.ChatCompletionMessageParamUnion{openai.UserMessage(largeText)}}
	streamCompletion := func() *openai.ChatCompletion {
		var accumulator openai.ChatCompletionAccumulator
		events := client.Chat.Completions.NewStreaming(t.Context(), params)
		for events.Next() {
			check.Equal(t, "chunk accepted", accumulator.AddChunk(events.Current()), true)
		}
		check.NoError(t, events.Err())
		return &accumulator.ChatCompletion
	}
	check.Equal(t, "prompt tokens without include_usage", streamCompletion().Usage.PromptTokens, 0)
	unaryResponse, err := client.Chat.Completions.New(t.Context(), params)
	check.NoError(t, err)
	params.StreamOptions.IncludeUsage = openai.Bool(true)
	for _, completion := range []*openai.ChatCompletion{unaryResponse, streamCompletion()} {
		choice := completion.Choices[0]
		check.Equal(t, "text", choice.Message.Content, fullReply.Text)
		check.Equal(t, "arguments", choice.Message.ToolCalls[0].Function.Arguments, fullReply.Calls[0].Input)
		check.Equal(t, "id", choice.Message.ToolCalls[1].ID, "second")
		check.Equal(t, "finish reason", choice.FinishReason, "tool_calls")
		check.Equal(t, "prompt tokens", completion.Usage.PromptTokens, 2000)
		check.Equal(t, "cached tokens", completion.Usage.PromptTokensDetails.CachedTokens, 1920)
	}

	fixture.setReply(Reply{Status: 429, Text: "Slow down."})
	_, err = client.Chat.Completions.New(t.Context(), params)
	apiErr, isAPIError := errors.AsType[*openai.Error](err)
	if !isAPIError {
		t.Fatalf("Completions.New error = %v, expected *openai.Error", err)
	}
	check.Equal(t, "error", apiErr.Code+" "+apiErr.Message, "rate_limit_exceeded Slow down.")
}

func TestOpenAISDK_ParsesResponsesAPIOutput(t *testing.T) {
	fixture := newProviderFixture(t)
	fixture.setReply(fullReply)
	client := fixture.newOpenAIClient()
	params := responses.ResponseNewParams{Model: "gpt-5.6", Input: responses.ResponseNewParamsInputUnion{OfString: openai.String(largeText)}}
	unaryResponse, err := client.Responses.New(t.Context(), params)
	check.NoError(t, err)
	check.Equal(t, "cache write tokens", unaryResponse.Usage.InputTokensDetails.CacheWriteTokens, 2000)

	var streamedResponse responses.Response
	textByEventType := map[string]string{}
	events := client.Responses.NewStreaming(t.Context(), params)
	for events.Next() {
		event := events.Current()
		textByEventType[event.Type] += event.Delta
		streamedResponse = event.Response
	}
	check.NoError(t, events.Err())
	check.Equal(t, "text deltas", textByEventType["response.output_text.delta"], fullReply.Text)
	check.Equal(t, "argument deltas", textByEventType["response.function_call_arguments.delta"], fullReply.Calls[0].Input+"{}")
	check.Equal(t, "cached tokens", streamedResponse.Usage.InputTokensDetails.CachedTokens, 2000)
	for _, response := range []*responses.Response{unaryResponse, &streamedResponse} {
		check.Equal(t, "reasoning", response.Output[0].AsReasoning().Summary[0].Text, fullReply.Thinking)
		check.Equal(t, "text", response.OutputText(), fullReply.Text)
		check.Equal(t, "arguments", response.Output[2].AsFunctionCall().Arguments, fullReply.Calls[0].Input)
		check.Equal(t, "prompt tokens", response.Usage.InputTokens, 2000)
	}
}
