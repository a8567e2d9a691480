package fakeprovider

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/secateur/secateur/internal/testkit/check"
)

var largeText = makeFillerText("a", 2000)

func TestCache_EntryIsRenewedByReadsAndExpiresAfterTTL(t *testing.T) {
	for _, testCase := range []struct {
		api                API
		request            string
		ttl                time.Duration
		coldCost           float64
		expectedReadTokens int
	}{
		{Messages, buildMessagesBody(sonnetModel, "", buildUserMessage(addBreakpoint("5m", formatTextBlock(largeText)))), 5 * time.Minute, 2500, 2000},
		{Messages, buildMessagesBody(sonnetModel, "", buildUserMessage(addBreakpoint("1h", formatTextBlock(largeText)))), time.Hour, 4000, 2000},
		{Messages, buildMessagesBody(sonnetModel, topLevelBreakpoint, buildUserText(largeText)), 5 * time.Minute, 2500, 2000},
		{Chat, buildMessagesBody("gpt-5.4", "", buildUserText(largeText)), 30 * time.Minute, 2000, 1920},
		{Chat, buildMessagesBody("gpt-5.4", `"prompt_cache_retention":"in_memory",`, buildUserText(largeText)), 5 * time.Minute, 2000, 1920},
		{Responses, buildInputBody("gpt-5.6", "", buildUserText(largeText)), 30 * time.Minute, 2500, 2000},
		{Responses, buildInputBody("gpt-6.1", `"prompt_cache_options":{"ttl":"12h"},`, buildUserText(largeText)), 12 * time.Hour, 5000, 2000},
	} {
		t.Run(fmt.Sprint(testCase.api, testCase.ttl), func(t *testing.T) {
			fixture := newProviderFixture(t)
			check.Equal(t, "cold cost", fixture.mustPost(testCase.api, testCase.request).Cost, testCase.coldCost)
			for range 2 {
				fixture.advanceClock(testCase.ttl - time.Second)
				warmExchange := fixture.mustPost(testCase.api, testCase.request)
				check.Equal(t, "warm usage", warmExchange.Usage, Usage{CacheReadTokens: testCase.expectedReadTokens, UncachedTokens: 2000 - testCase.expectedReadTokens, OutputTokens: 2})
				check.Equal(t, "warm cost", warmExchange.Cost, float64(2000-testCase.expectedReadTokens+testCase.expectedReadTokens/10))
			}
			fixture.advanceClock(testCase.ttl)
			check.Equal(t, "cost after expiry", fixture.mustPost(testCase.api, testCase.request).Cost, testCase.coldCost)
		})
	}
}

func TestAnthropicCache_ReadDependsOnChangedField(t *testing.T) {
	staticPrefix := `"tools":[{"name":"read"}],"system":[` + addBreakpoint("5m", formatTextBlock(largeText)) + `],`
	history := []string{buildUserMessage(formatTextBlock("hi")), buildAssistantMessage(buildToolUse("a")), buildUserMessage(addBreakpoint("5m", buildToolResult("a", largeText)))}
	initialRequest := buildMessagesBody(sonnetModel, staticPrefix, history...)
	editRequest := func(oldText, newText string) string { return strings.Replace(initialRequest, oldText, newText, 1) }
	appendMessages := func(messages ...string) string {
		return buildMessagesBody(sonnetModel, staticPrefix+topLevelBreakpoint, slices.Concat(history[:2], []string{buildUserMessage(buildToolResult("a", largeText))}, messages)...)
	}
	repeatBlock := func(block string, count int) []string { return slices.Repeat([]string{block}, count) }
	systemTokens := CountTextTokens(`{"name":"read"}`) + 2000
	totalTokens := systemTokens + CountTextTokens("hi") + CountTextTokens(`read{"a":1,"b":2}`) + 2000
	for name, testCase := range map[string]struct {
		request            string
		expectedReadTokens int
	}{
		"string instead of block": {editRequest(history[0], buildUserText("hi")), totalTokens},
		"block key order":         {editRequest(formatTextBlock("hi"), `{"text": "hi", "type": "text"}`), totalTokens},
		"other parameters":        {buildMessagesBody(sonnetModel, staticPrefix+`"temperature":1,`, history...), totalTokens},
		"moved breakpoint":        {appendMessages(buildUserText("more")), totalTokens},
		"19 blocks appended":      {appendMessages(repeatBlock(buildUserText("more"), 19)...), totalTokens},
		"20 blocks appended":      {appendMessages(repeatBlock(buildUserText("more"), 20)...), systemTokens},
		"parallel calls appended": {appendMessages(buildAssistantMessage(repeatBlock(buildToolUse("b"), 30)...), buildUserMessage(repeatBlock(buildToolResult("b", "x"), 30)...)), totalTokens},
		"edited result":           {editRequest(buildToolResult("a", largeText)[1:], buildToolResult("a", "pruned")[1:]), systemTokens},
		"input key order":         {editRequest(`"a":1,"b":2`, `"b":2,"a":1`), systemTokens},
		"tool choice":             {buildMessagesBody(sonnetModel, staticPrefix+`"tool_choice":{"type":"any"},`, history...), systemTokens},
		"thinking":                {buildMessagesBody(sonnetModel, staticPrefix+`"thinking":{"type":"adaptive"},`, history...), systemTokens},
		"effort":                  {buildMessagesBody(sonnetModel, staticPrefix+`"output_config":{"effort":"low"},`, history...), systemTokens},
		"tools":                   {editRequest(`{"name":"read"}`, `{"name":"write"}`), 0},
		"model":                   {editRequest(sonnetModel, "claude-sonnet-4-5"), 0},
		"no breakpoints":          {strings.ReplaceAll(initialRequest, `"cache_control":{"type":"ephemeral","ttl":"5m"},`, ""), 0},
	} {
		fixture := newProviderFixture(t)
		check.Equal(t, "cache write tokens", fixture.mustPost(Messages, initialRequest).Usage.ShortWriteTokens, totalTokens)
		check.Equal(t, name, fixture.mustPost(Messages, testCase.request).Usage.CacheReadTokens, testCase.expectedReadTokens)
	}
}

func TestAnthropicCache_MixedTTLsAreBilledSeparately(t *testing.T) {
	fixture := newProviderFixture(t)
	request := buildMessagesBody(sonnetModel, "", buildUserMessage(addBreakpoint("1h", formatTextBlock(largeText)), addBreakpoint("5m", formatTextBlock(makeFillerText("b", 400))), formatTextBlock(makeFillerText("c", 30))))
	coldExchange := fixture.mustPost(Messages, request)
	check.Equal(t, "usage", getResponseField(coldExchange, "usage").Raw, `{"input_tokens":30,"cache_creation_input_tokens":2400,"cache_read_input_tokens":0,`+
		`"cache_creation":{"ephemeral_5m_input_tokens":400,"ephemeral_1h_input_tokens":2000},"output_tokens":2}`)
	check.Equal(t, "cost", coldExchange.Cost, 30+500+4000)
	fixture.advanceClock(10 * time.Minute)
	check.Equal(t, "usage after 10 minutes", fixture.mustPost(Messages, request).Usage, Usage{UncachedTokens: 30, CacheReadTokens: 2000, ShortWriteTokens: 400, OutputTokens: 2})
}

func TestCache_PrefixBelowMinimumIsNotWritten(t *testing.T) {
	for model, minTokens := range map[string]int{
		opus55Model: 512, "claude-fable-5": 512, "claude-sonnet-5-5": 512, "claude-sonnet-5": 1024, sonnetModel: 1024,
		"claude-opus-4-8": 1024, "claude-opus-4-7": 2048, "claude-opus-4-6": 4096, "claude-haiku-4-5-20251001": 4096, "gpt-5.6": 1024,
	} {
		fixture, api := newProviderFixture(t), Messages
		if model == "gpt-5.6" {
			api = Chat
		}
		check.Equal(t, model+" write tokens below minimum", fixture.mustPost(api, buildMessagesBody(model, topLevelBreakpoint, buildUserText(makeFillerText("a", minTokens-1)))).Usage.CacheWriteTokens(), 0)
		check.Equal(t, model+" write tokens at minimum", fixture.mustPost(api, buildMessagesBody(model, topLevelBreakpoint, buildUserText(makeFillerText("a", minTokens)))).Usage.CacheWriteTokens(), minTokens)
	}
}

func TestOpenAICache_ReadsLongestStoredPrefix(t *testing.T) {
	breakpointMessage := buildUserMessage(`{"prompt_cache_breakpoint":{"mode":"explicit"},` + formatTextBlock(largeText)[1:])
	for _, testCase := range []struct {
		model, firstMessage                        string
		readTokensAfterAppend, readTokensAfterEdit int
	}{
		{"gpt-5.4", buildUserText(largeText), 3968, 1920},
		{"gpt-5.6", buildUserText(largeText), 4000, 0},
		{"gpt-5.6", breakpointMessage, 4000, 2000},
	} {
		fixture := newProviderFixture(t)
		measureCacheRead := func(messages ...string) int {
			return fixture.mustPost(Chat, buildMessagesBody(testCase.model, "", messages...)).Usage.CacheReadTokens
		}
		check.Equal(t, "read tokens with cold cache", measureCacheRead(testCase.firstMessage, buildUserText(largeText)), 0)
		check.Equal(t, "read tokens after append", measureCacheRead(buildUserText(largeText), buildUserText(largeText), buildUserText("more")), testCase.readTokensAfterAppend)
		check.Equal(t, "read tokens after edit", measureCacheRead(buildUserText(largeText), buildUserText("pruned")), testCase.readTokensAfterEdit)
		check.Equal(t, "read tokens after editing the first message", measureCacheRead(buildUserText("b"+largeText), buildUserText(largeText)), 0)
	}
}

func TestCache_ErrorResponseDoesNotRenewEntry(t *testing.T) {
	fixture, request := newProviderFixture(t), buildMessagesBody(sonnetModel, topLevelBreakpoint, buildUserText(largeText))
	fixture.mustPost(Messages, request)
	fixture.advanceClock(4 * time.Minute)
	fixture.setReply(Reply{Status: 529})
	check.Equal(t, "usage", fixture.postRequest(Messages, request).Usage, Usage{})
	fixture.advanceClock(2 * time.Minute)
	fixture.setReply(Reply{})
	check.Equal(t, "cache read tokens", fixture.mustPost(Messages, request).Usage.CacheReadTokens, 0)
}

func TestCache_EntryIsReadableAtResponseAndTTLStartsAtRequest(t *testing.T) {
	request := buildMessagesBody(sonnetModel, topLevelBreakpoint, buildUserText(largeText))
	startBlockedRequest := func(fixture *providerFixture) (releaseRequest func()) {
		gate, errChannel := make(chan struct{}), make(chan error)
		fixture.setReply(Reply{FirstChunkGate: gate})
		go func() {
			response, err := fixture.startRequest(t.Context(), Messages, request)
			if err == nil {
				err = response.Body.Close()
			}
			errChannel <- err
		}()
		<-fixture.scriptCalls
		fixture.setReply(Reply{})
		return func() { close(gate); check.Equal(t, "error of blocked request", <-errChannel, nil) }
	}

	fixture := newProviderFixture(t)
	releaseRequest := startBlockedRequest(fixture)
	response, err := fixture.startRequest(t.Context(), Messages, request)
	releaseRequest()
	if err != nil {
		t.Fatal(err)
	}
	response.Body.Close()
	check.Equal(t, "read tokens while the first request is blocked", fixture.waitForLastExchange().Usage.CacheReadTokens, 0)

	for idleTime, expectedReadTokens := range map[time.Duration]int{59 * time.Second: 2000, time.Minute: 0} {
		fixture = newProviderFixture(t)
		releaseRequest = startBlockedRequest(fixture)
		fixture.advanceClock(4 * time.Minute)
		releaseRequest()
		fixture.advanceClock(idleTime)
		check.Equal(t, "read tokens after a slow response", fixture.mustPost(Messages, request).Usage.CacheReadTokens, expectedReadTokens)
	}
}
