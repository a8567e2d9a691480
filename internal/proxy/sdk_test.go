package proxy

import (
	"context"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/anthropics/anthropic-sdk-go/v2"
	anthropicoption "github.com/anthropics/anthropic-sdk-go/v2/option"
	"github.com/openai/openai-go/v3"
	openaioption "github.com/openai/openai-go/v3/option"
	"github.com/openai/openai-go/v3/responses"

	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/fakeprovider"
	"github.com/secateur/secateur/internal/wire"
)

// An sdkAgent runs one conversation through an official SDK. Each call sends a model request and appends output as the
// result of the model's tool call. If onEvent is not nil, the response is streamed and onEvent is called for each
// event.
type sdkAgent func(ctx context.Context, onEvent func(), output string)

func newAnthropicAgent(t *testing.T, url string) sdkAgent {
	sdk := anthropic.NewClient(anthropicoption.WithoutEnvironmentDefaults(),
		anthropicoption.WithBaseURL(url), anthropicoption.WithAPIKey(secretKey), anthropicoption.WithMaxRetries(0))
	params := anthropic.MessageNewParams{
		Model: sonnetModel, MaxTokens: 100, Messages: []anthropic.MessageParam{anthropic.NewUserMessage(anthropic.NewTextBlock("Read."))},
		Tools: []anthropic.ToolUnionParam{{OfTool: &anthropic.ToolParam{Name: "read", InputSchema: anthropic.ToolInputSchemaParam{Properties: map[string]any{}}}}},
	}
	return func(ctx context.Context, onEvent func(), output string) {
		message := new(anthropic.Message)
		if onEvent == nil {
			var err error
			message, err = sdk.Messages.New(ctx, params)
			check.NoError(t, err)
		} else {
			events := sdk.Messages.NewStreaming(ctx, params)
			for ; events.Next(); onEvent() {
				check.NoError(t, message.Accumulate(events.Current()))
			}
			check.NoError(t, events.Err())
		}
		params.Messages = append(params.Messages, message.ToParam(),
			anthropic.NewUserMessage(anthropic.NewToolResultBlock(message.Content[0].ID, output, false)))
	}
}

func newOpenAIClient(url string) openai.Client {
	return openai.NewClient(openaioption.WithBaseURL(url+"/v1"), openaioption.WithAPIKey(secretKey), openaioption.WithMaxRetries(0))
}

func newChatAgent(t *testing.T, url string) sdkAgent {
	sdk := newOpenAIClient(url)
	params := openai.ChatCompletionNewParams{
		Model: "gpt-5.4", Messages: []openai.ChatCompletionMessageParamUnion{openai.UserMessage("Read.")},
		Tools: []openai.ChatCompletionToolUnionParam{openai.ChatCompletionFunctionTool(openai.FunctionDefinitionParam{Name: "read"})},
	}
	return func(ctx context.Context, onEvent func(), output string) {
		var accumulator openai.ChatCompletionAccumulator
		completion := &accumulator.ChatCompletion
		if onEvent == nil {
			var err error
			completion, err = sdk.Chat.Completions.New(ctx, params)
			check.NoError(t, err)
		} else {
			events := sdk.Chat.Completions.NewStreaming(ctx, params)
			for ; events.Next(); onEvent() {
				accumulator.AddChunk(events.Current())
			}
			check.NoError(t, events.Err())
		}
		message := completion.Choices[0].Message
		params.Messages = append(params.Messages, message.ToParam(), openai.ToolMessage(output, message.ToolCalls[0].ID))
	}
}

func newResponsesAgent(t *testing.T, url string) sdkAgent {
	sdk := newOpenAIClient(url)
	params := responses.ResponseNewParams{Model: "gpt-5.6", Tools: []responses.ToolUnionParam{{OfFunction: &responses.FunctionToolParam{Name: "read"}}}}
	input := &params.Input.OfInputItemList
	*input = append(*input, responses.ResponseInputItemParamOfMessage("Read.", responses.EasyInputMessageRoleUser))
	return func(ctx context.Context, onEvent func(), output string) {
		response := new(responses.Response)
		if onEvent == nil {
			var err error
			response, err = sdk.Responses.New(ctx, params)
			check.NoError(t, err)
		} else {
			events := sdk.Responses.NewStreaming(ctx, params)
			for ; events.Next(); onEvent() {
				*response = events.Current().Response
			}
			check.NoError(t, events.Err())
		}
		call := response.Output[0].AsFunctionCall()
		callOutput := responses.ResponseInputItemParamOfFunctionCallOutput(output)
		callOutput.OfFunctionCallOutput.CallID = openai.String(call.CallID)
		*input = append(*input, responses.ResponseInputItemParamOfFunctionCall(call.Arguments, call.CallID, call.Name), callOutput)
	}
}

func TestOfficialSDKs_ConversationIsStreamedAndPruned(t *testing.T) {
	for name, newAgent := range map[string]func(*testing.T, string) sdkAgent{
		"messages": newAnthropicAgent, "chat": newChatAgent, "responses": newResponsesAgent,
	} {
		t.Run(name, func(t *testing.T) {
			fixture := newProxyFixture(t, wire.Config{})
			runTurn := newAgent(t, fixture.server.URL)
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			defer cancel()
			for callIndex := range 10 {
				if callIndex == 7 {
					fixture.advanceClock(time.Hour)
				}
				reply := fakeprovider.Reply{Calls: []fakeprovider.Call{{Name: "read"}}}
				var onEvent func()
				if callIndex%2 == 1 {
					// The provider sends its last event only after the client has received the first event.
					firstEventReceived := make(chan struct{})
					reply.LastChunkGate, onEvent = firstEventReceived, sync.OnceFunc(func() { close(firstEventReceived) })
				}
				fixture.setReply(reply)
				runTurn(ctx, onEvent, buildToolOutput(callIndex))
				check.Equal(t, "pruned", strings.Contains(string(fixture.getLastExchange().Body), "Tool result trimmed"), callIndex >= 7)
			}
		})
	}
}
