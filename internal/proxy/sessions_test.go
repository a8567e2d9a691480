package proxy

import (
	"bytes"
	"strings"
	"testing"
	"time"

	"github.com/tidwall/gjson"

	"github.com/secateur/secateur/internal/gateway/sessionid"
	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/fakeprovider"
	"github.com/secateur/secateur/internal/wire"
)

func replaceModel(model, body string) string { return strings.Replace(body, sonnetModel, model, 1) }

func TestCacheTTL_FollowsProviderRequestAndSetting(t *testing.T) {
	buildChatBody := func(extraMembers string) string {
		return buildRequestBody(wire.FormatOpenAIChat, extraMembers, buildHistory(wire.FormatOpenAIChat, 8))
	}
	longTTLBody := strings.Replace(buildToolLoop(8, ""), `"ephemeral"`, `"ephemeral","ttl":"1h"`, 1)
	for name, testCase := range map[string]struct {
		ttl         wire.Duration
		path, body  string
		expectedTTL time.Duration
	}{
		"Anthropic":     {"", messagesPath, buildToolLoop(8, ""), 5 * time.Minute},
		"1h breakpoint": {"", messagesPath, longTTLBody, time.Hour},
		"OpenAI":        {"", chatPath, buildChatBody(""), 30 * time.Minute},
		"retention":     {"", chatPath, buildChatBody(`"prompt_cache_retention":"24h",`), 24 * time.Hour},
		"ttl":           {"2m", messagesPath, longTTLBody, 2 * time.Minute},
	} {
		t.Run(name, func(t *testing.T) {
			fixture := newProxyFixture(t, wire.Config{TTL: testCase.ttl})
			fixture.postAndExpect("no-clock", testCase.path, testCase.body)
			fixture.advanceClock(testCase.expectedTTL - time.Millisecond)
			fixture.postAndExpect("warm", testCase.path, testCase.body)
			fixture.advanceClock(testCase.expectedTTL)
			fixture.postAndExpect("pruned", testCase.path, testCase.body)
			check.Equal(t, "warnings of a short ttl", fixture.log.countOccurrences("shorter than the cache"), min(len(testCase.ttl), 1))
		})
	}
}

func TestSideRequests_DoNotAffectMainBranch(t *testing.T) {
	fixture := newProxyFixture(t, wire.Config{})
	prunedBody := fixture.triggerRound().upstream.Body
	taskBody := strings.NewReplacer("Read the logs.", "Search.", "output", "finding").Replace(buildToolLoop(2, ""))
	sendSideRequests := func() {
		fixture.post(messagesPath, replaceModel("claude-haiku-4-5", buildToolLoop(3, "")))
		fixture.post(messagesPath, replaceModel("claude-haiku-4-5", taskBody))
		fixture.post(messagesPath, strings.Replace(buildToolLoop(8, ""), `"tools":[{"name":"read"`, `"tools":[{"name":"title"`, 1))
		for _, actual := range []postResult{fixture.post(messagesPath, taskBody, "X-Claude-Code-Agent-Id", "a1"), fixture.post("/t/other"+messagesPath, taskBody)} {
			check.Equal(t, "has the main session ID", actual.header.Get(sessionid.SessionHeader) == sessionID, false)
		}
	}
	sendSideRequests()
	check.Equal(t, "view", string(fixture.postAndExpect("warm", messagesPath, buildToolLoop(8, "")).upstream.Body), string(prunedBody))
	fixture.advanceClock(4 * time.Minute)
	sendSideRequests()
	fixture.advanceClock(time.Minute)
	fixture.postAndExpect("pruned", messagesPath, buildToolLoop(12, ""))
}

func TestSideRequests_FirstAfterRestartPreservesEdits(t *testing.T) {
	fixture := newProxyFixture(t, wire.Config{})
	convertToTask := strings.NewReplacer("Read the logs.", "Search.", "output", "finding").Replace
	const systemMember = `"system":"You search.",`
	prunedBody := fixture.triggerRound().upstream.Body
	fixture.postAndExpect("no-clock", messagesPath, convertToTask(buildToolLoop(7, systemMember)))
	fixture.advanceClock(time.Hour)
	prunedTaskBody := fixture.postAndExpect("pruned", messagesPath, convertToTask(buildToolLoop(8, systemMember))).upstream.Body
	for _, sideRequestBody := range []string{buildToolLoop(0, ""), replaceModel("claude-haiku-4-5", convertToTask(buildToolLoop(2, ""))), convertToTask(buildToolLoop(8, systemMember))} {
		fixture.restartProxy()
		fixture.post(messagesPath, sideRequestBody)
		check.Equal(t, "main view", string(fixture.post(messagesPath, buildToolLoop(8, "")).upstream.Body), string(prunedBody))
		check.Equal(t, "task's view", string(fixture.post(messagesPath, convertToTask(buildToolLoop(8, systemMember))).upstream.Body), string(prunedTaskBody))
	}
}

func TestCacheTTL_ModelTableAppliesToOpenAI(t *testing.T) {
	fixture := newProxyFixture(t, wire.Config{}, func(options *Options) { options.Settings.Models = settings.Table{"local": {CacheTTL: "5m"}} })
	chatBody := buildRequestBody(wire.FormatOpenAIChat, "", buildHistory(wire.FormatOpenAIChat, 8))
	fixture.postAndExpect("no-clock", chatPath, chatBody)
	fixture.advanceClock(5 * time.Minute)
	fixture.postAndExpect("pruned", chatPath, chatBody)
}

func TestModelSwitch_KeepsEditsAndNewCache(t *testing.T) {
	fixture := newProxyFixture(t, wire.Config{})
	prunedBody := fixture.triggerRound().upstream.Body
	fixture.advanceClock(time.Hour)
	const otherModel = "claude-opus-4-8"
	check.Equal(t, "view", string(fixture.post(messagesPath, replaceModel(otherModel, buildToolLoop(8, ""))).upstream.Body), replaceModel(otherModel, string(prunedBody)))
	for callCount := 9; callCount < 12; callCount++ {
		fixture.advanceClock(4 * time.Minute)
		check.Equal(t, "cache hit", fixture.postAndExpect("warm", messagesPath, replaceModel(otherModel, buildToolLoop(callCount, ""))).upstream.Usage.CacheReadTokens > 0, true)
	}
	fixture.advanceClock(5 * time.Minute)
	fixture.postAndExpect("pruned", messagesPath, replaceModel(otherModel, buildToolLoop(12, "")))
}

func TestEdits_PersistAcrossCompactionAndRestart(t *testing.T) {
	fixture := newProxyFixture(t, wire.Config{})
	prunedMessage := gjson.GetBytes(fixture.triggerRound().upstream.Body, "messages.8").Raw
	check.Equal(t, "retained message was pruned", strings.Contains(prunedMessage, "Tool result trimmed"), true)
	compactedHistory := append([][]byte{[]byte(`{"role":"user","content":"A summary."}`)}, buildHistory(wire.FormatAnthropic, 8)[7:]...)
	for range 2 {
		sentBody := fixture.postAndExpect("warm", messagesPath, buildRequestBody(wire.FormatAnthropic, "", compactedHistory)).upstream.Body
		check.Equal(t, "retained message", gjson.GetBytes(sentBody, "messages.2").Raw, prunedMessage)
		fixture.restartProxy()
	}
}

func TestCountTokens_UsesPrunedView(t *testing.T) {
	fixture := newProxyFixture(t, wire.Config{})
	promptTokens := fixture.triggerRound().upstream.Usage.PromptTokens()
	fixture.advanceClock(time.Hour)
	actual := fixture.postAndExpect("peek", string(fakeprovider.CountTokens), buildToolLoop(8, ""))
	check.Equal(t, "tokens", gjson.Get(actual.body, "input_tokens").Int(), int64(promptTokens))
	fixture.postAndExpect("peek", string(fakeprovider.CountTokens), buildToolLoop(12, ""))
	fixture.postAndExpect("pruned", messagesPath, buildToolLoop(12, ""))
}

func TestPoolOutage_KeepsLastEdits(t *testing.T) {
	fixture := newProxyFixture(t, wire.Config{})
	prunedBody := fixture.triggerRound().upstream.Body
	fixture.pool.RestartWorkers(0)
	for range 3 {
		fixture.advanceClock(4 * time.Minute)
		actual := fixture.postAndExpect("degraded", messagesPath, buildToolLoop(9, ""))
		check.Equal(t, "keeps the edits", bytes.HasPrefix(actual.upstream.Body, bytes.TrimRight(prunedBody, " ]}\n")), true)
	}
	check.Equal(t, "log lines", fixture.log.countOccurrences("last known edits"), 1)
	fixture.pool.RestartWorkers(1)
	fixture.advanceClock(4 * time.Minute)
	fixture.postAndExpect("warm", messagesPath, buildToolLoop(10, ""))
}

func TestPoolTimeout_ForwardsOriginalBody(t *testing.T) {
	fixture := newProxyFixture(t, wire.Config{}, func(options *Options) { options.Deadline = 20 * time.Millisecond })
	fixture.pool.RestartWorkers(0)
	receiveRequest := subscribe[wire.Request](fixture, "session.*.pre-request")
	check.Equal(t, "body", string(fixture.postAndExpect("degraded", messagesPath, buildToolLoop(1, "")).upstream.RawBody), buildToolLoop(1, ""))
	check.Equal(t, "route", *receiveRequest().Route, wire.Route{
		Provider: "anthropic", API: "anthropic-messages", Model: sonnetModel, BaseURL: fixture.options.AnthropicURL, Auth: "api-key",
	})
}
