package proxy

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/tidwall/gjson"

	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/fakeprovider"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/subjects"
)

// withDirectRoute sets Anthropic's default URL, with a transport that can reach only the fake provider.
func withDirectRoute(options *Options) {
	address := strings.TrimPrefix(options.AnthropicURL, "http://")
	dial := func(ctx context.Context, _, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "tcp", address)
	}
	options.Transport = &http.Transport{DialContext: dial, DialTLSContext: dial, DisableCompression: true}
	options.AnthropicURL = "https://api.anthropic.com"
}

func TestServerClearing_AddsContextManagementAndIsAudited(t *testing.T) {
	for name, testCase := range map[string]struct {
		side, extraMembers string
		configureRoute     func(*Options)
	}{
		"direct route, streamed": {"", streamMember, withDirectRoute},
		"side server, plain":     {"server", "", func(*Options) {}},
	} {
		t.Run(name, func(t *testing.T) {
			fixture := newProxyFixture(t, wire.Config{Side: testCase.side}, testCase.configureRoute, func(options *Options) { options.LogClearings = true })
			receiveEvent := subscribe[wire.Event](fixture, subjects.Cleared)
			for _, callCount := range []int{16, 16, 17} {
				fixture.advanceClock(time.Hour)
				body := buildToolLoop(callCount, testCase.extraMembers)
				upstreamRequest := fixture.postAndExpect("server-route", messagesPath, body, "Anthropic-Beta", "a", "Accept-Encoding", "gzip").upstream
				addedMember := `,"context_management":` + gjson.GetBytes(upstreamRequest.Body, "context_management").Raw
				check.Equal(t, "body without context_management", strings.Replace(string(upstreamRequest.Body), addedMember, "", 1), body)
				check.Equal(t, "betas", upstreamRequest.Header.Get(betaHeader), "a,"+wire.BetaContextManagement)
				check.Equal(t, "cleared result count", upstreamRequest.ClearedResultCount, callCount-3)
			}
			for _, expectedClearedCount := range []int64{13, 14} {
				event := receiveEvent()
				check.Equal(t, "side", event.Side, "server")
				check.Equal(t, "cleared tool uses in the audit event", event.ServerCleared.ToolUses, expectedClearedCount)
				check.Equal(t, "log lines", fixture.log.countOccurrences(event.ServerCleared.String()), 1)
			}
		})
	}
}

func TestDirectRoute_SideDependsOnCredentialAndCallerEdits(t *testing.T) {
	fixture := newProxyFixture(t, wire.Config{}, withDirectRoute)
	buildContextManagement := func(editType string) string { return `"context_management":{"edits":[{"type":"` + editType + `"}]},` }
	for _, testCase := range []struct{ session, key, extraMembers, reason string }{
		{"subscription", "sk-ant-oat01-token", "", "pruned"},
		{"clears thinking", secretKey, buildContextManagement("clear_thinking_20251015"), "pruned"},
		{"clears tool uses", secretKey, buildContextManagement(wire.EditClearToolUses), "server-route"},
	} {
		headers := []string{"X-Secateur-Session", testCase.session, "X-Api-Key", "", "Authorization", "Bearer " + testCase.key, betaHeader, wire.BetaContextManagement}
		body := buildToolLoop(8, testCase.extraMembers)
		fixture.post(messagesPath, body, headers...)
		fixture.advanceClock(time.Hour)
		sentBody := fixture.postAndExpect(testCase.reason, messagesPath, body, headers...).upstream.Body
		check.Equal(t, "context_management", gjson.GetBytes(sentBody, "context_management").Raw, gjson.Get(body, "context_management").Raw)
		check.Equal(t, "body is edited", string(sentBody) != body, testCase.reason == "pruned")
	}
}

// A thinkingAgent is an agent whose model signs its thinking blocks. Each turn reads one file.
type thinkingAgent struct {
	*proxyFixture
	messages [][]byte
}

func (a *thinkingAgent) sendMessage(message string, reply fakeprovider.Reply) postResult {
	a.t.Helper()
	a.setReply(reply)
	a.messages = append(a.messages, []byte(message))
	actual := a.post(messagesPath, replaceModel(opusModel, buildRequestBody(wire.FormatAnthropic, `"thinking":{"type":"adaptive"},`, a.messages)))
	if actual.status != http.StatusOK {
		a.t.Fatalf("reason %s: status = %d, expected 200: %s", actual.reason, actual.status, actual.body)
	}
	a.messages = append(a.messages, fmt.Appendf(nil, `{"role":"assistant","content":%s}`, gjson.Get(actual.body, "content").Raw))
	return actual
}

// runTurns runs turnCount turns and returns the result of each turn's first request.
func (a *thinkingAgent) runTurns(turnCount int) (firstResults []postResult) {
	a.t.Helper()
	for range turnCount {
		id := fmt.Sprint("call_", len(a.messages))
		firstResults = append(firstResults, a.sendMessage(`{"role":"user","content":"Go on."}`,
			fakeprovider.Reply{Thinking: "Which file?", Calls: []fakeprovider.Call{{ID: id, Name: "read"}}}))
		a.sendMessage(fmt.Sprintf(`{"role":"user","content":[{"type":"tool_result","tool_use_id":%q,"content":%s}]}`, id, quoteJSON(buildToolOutput(len(a.messages)+1))),
			fakeprovider.Reply{Thinking: "I see."})
	}
	return firstResults
}

func TestBoundThinking_SkipPreventsRound(t *testing.T) {
	agent := &thinkingAgent{proxyFixture: newProxyFixture(t, wire.Config{})}
	agent.runTurns(5)
	for range 2 {
		agent.advanceClock(time.Hour)
		check.Equal(t, "reason", agent.runTurns(5)[0].reason, "bound-thinking")
	}
	check.Equal(t, "log lines", agent.log.countOccurrences("pruning skipped"), 1)
	check.Equal(t, "a request has a beta header", slices.ContainsFunc(agent.provider.Exchanges(), func(upstreamRequest fakeprovider.Exchange) bool {
		return upstreamRequest.Header.Get(betaHeader) != ""
	}), false)
}

func TestBoundThinking_DropAllowsRound(t *testing.T) {
	agent := &thinkingAgent{proxyFixture: newProxyFixture(t, wire.Config{BoundThinking: "drop"})}
	check.Equal(t, "betas before the round", agent.runTurns(5)[4].upstream.Header.Get(betaHeader), "")
	agent.advanceClock(time.Hour)
	resultsAfterExpiry := agent.runTurns(5)
	check.Equal(t, "reason", resultsAfterExpiry[0].reason, "pruned")
	for _, actual := range resultsAfterExpiry {
		check.Equal(t, "thinking was dropped", actual.upstream.DroppedThinkingCount > 0, true)
	}

	// Without the edits, the thinking blocks created since the round are bound to a different history.
	agent.restartProxy()
	agent.pool.RestartWorkers(0)
	actual := agent.runTurns(1)[0]
	check.Equal(t, "reason", actual.reason, "degraded")
	check.Equal(t, "thinking was dropped", actual.upstream.DroppedThinkingCount > 0, true)
}
