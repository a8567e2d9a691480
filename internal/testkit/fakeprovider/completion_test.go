package fakeprovider

import (
	"io"
	"strings"
	"testing"

	"github.com/secateur/secateur/internal/testkit/check"
)

func TestServerSteps_UsageIsSummedOverIterations(t *testing.T) {
	fixture := newProviderFixture(t)
	fixture.setReply(Reply{ServerStepCount: 2})
	userMessage := buildUserMessage(addBreakpoint("5m", formatTextBlock(makeFillerText("x", 2000))), formatTextBlock(makeFillerText("y", 10)))
	exchange := fixture.mustPost(Messages, buildMessagesBody(sonnetModel, "", userMessage))
	const tokenCountsPath = "[input_tokens,cache_creation_input_tokens,cache_read_input_tokens]"
	check.Equal(t, "total usage", getResponseField(exchange, "usage."+tokenCountsPath).Raw, "[30,2000,4000]")
	check.Equal(t, "iterations", getResponseField(exchange, "usage.iterations.#."+tokenCountsPath).Raw, "[[10,2000,0],[10,0,2000],[10,0,2000]]")
	check.Equal(t, "prompt tokens", exchange.Usage.PromptTokens(), 2010)
	check.Equal(t, "cost", exchange.Cost, 30+2500+400)

	_, finalEvents, _ := strings.Cut(string(fixture.mustPost(Messages, buildMessagesBody(sonnetModel, `"stream":true,`, userMessage)).Response), "event: message_delta")
	check.Equal(t, "message_delta reports total usage", strings.Contains(finalEvents, `"cache_read_input_tokens":6000`) && strings.Contains(finalEvents, `"iterations"`), true)
}

func TestResponses_RendersCustomAndNamespacedCalls(t *testing.T) {
	fixture := newProviderFixture(t)
	fixture.setReply(Reply{Calls: []Call{{Name: "exec", Input: "1+1", IsCustom: true}, {Name: "add", Namespace: "mcp__notes"}}})
	check.Equal(t, "output items", getResponseField(fixture.mustPost(Responses, buildMinimalBody(Responses, "")), "output.#.[type,namespace,input,arguments]").Raw,
		`[["custom_tool_call","1+1"],["function_call","mcp__notes","{}"]]`)
}

func TestDisableRecording_StoresNoExchangesAndKeepsSequentialIDs(t *testing.T) {
	fixture := newProviderFixture(t)
	fixture.DisableRecording = true
	for _, expectedID := range []string{"fake000000", "fake000001"} {
		response, err := fixture.startRequest(t.Context(), Chat, `{"model":"m","messages":[{"role":"user","content":"Hi"}]}`)
		check.NoError(t, err)
		responseBody := string(check.Must(io.ReadAll(response.Body)))
		check.NoError(t, response.Body.Close())
		check.Equal(t, responseBody, strings.Contains(responseBody, expectedID), true)
	}
	check.Equal(t, "exchange count", len(fixture.Wait()), 0)
}
