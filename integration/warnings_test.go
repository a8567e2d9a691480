package integration

import (
	"bytes"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/nats-io/nats.go"

	"github.com/secateur/secateur/client"
	"github.com/secateur/secateur/internal/agentlog"
	"github.com/secateur/secateur/internal/bootstrap"
	"github.com/secateur/secateur/internal/format"
	"github.com/secateur/secateur/internal/synthetic"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/testenv"
	"github.com/secateur/secateur/internal/testkit/testpool"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/subjects"
)

// requestAfterExpiry sends a history in JSON, reports a success, and returns the answer to the same history two hours later.
func requestAfterExpiry(t *testing.T, nc *nats.Conn, token subjects.Token, members string, history wire.Messages) *wire.Answer {
	t.Helper()
	sendRequest := func(timestampMs int64) *wire.Answer {
		body := fmt.Sprintf(`{"id":"r%d","at":%[1]d,"contextWindow":50000,%s,"messages":%s}`, timestampMs, members, history.AppendJSON(nil))
		answer, err := sendRawRequest(nc, token.PreRequest(), wire.JSON, []byte(body))
		check.NoError(t, err)
		return answer
	}
	sendRequest(synthetic.StartTimeMs)
	check.Must(sendRawRequest(nc, token.Outcome(), wire.JSON, fmt.Appendf(nil, `{"success":true,"startedAt":%d}`, int64(synthetic.StartTimeMs))))
	const expiredAtMs = synthetic.StartTimeMs + 2*3_600_000
	answer := sendRequest(expiredAtMs)
	check.Equal(t, "answer to a retry", sendRequest(expiredAtMs), answer)
	return answer
}

// buildHistory returns a user message and stepCount copies of a call and its result, whose %q is 16 kB of text.
func buildHistory(stepCount int, callMessage, resultTemplate string) wire.Messages {
	history := wire.Messages{[]byte(`{"role":"user","content":"go"}`)}
	for range stepCount {
		history = append(history, []byte(callMessage), fmt.Appendf(nil, resultTemplate, strings.Repeat("line of output.\n", 1000)))
	}
	return history
}

const (
	anthropicCall   = `{"role":"assistant","content":[{"type":"tool_use","id":"c","name":"read","input":{}}]}`
	anthropicResult = `{"role":"user","content":[{"type":"tool_result","tool_use_id":"c","content":%q}]}`
	openClawCall    = `{"role":"assistant","content":[{"type":"toolCall","id":"c","name":"read","arguments":{}}]}`
	openClawResult  = `{"role":"toolResult","toolCallId":"c","toolName":"read","content":[{"type":"text","text":%q}]}`
)

func TestPreRequest_EveryConfigShapeGivesTheSameResult(t *testing.T) {
	pool := testpool.Start(t, bootstrap.Options{})
	nc, history := pool.Connect(), buildHistory(20, openClawCall, openClawResult)
	const plainConfig, credential = `{"mode":"cache-ttl","ttl":"1h","hardClear":{"placeholder":"[${HOME}]"}}`, "sk-not-for-storage"
	expected := requestAfterExpiry(t, nc, "plain", `"config":`+plainConfig, history)
	check.Equal(t, "reason", expected.Reason, wire.ReasonPruned)
	check.Equal(t, "warnings", expected.Warnings, []string{})
	for token, config := range map[subjects.Token]string{
		"wrapped": `{"contextPruning":` + plainConfig + `}`,
		"whole":   `{"models":{"providers":{"a":{"apiKey":"` + credential + `"}}},"tools":{"deny":["read"]},"agents":{"defaults":{"contextPruning":` + plainConfig + `}}}`,
	} {
		actual := requestAfterExpiry(t, nc, token, `"config":`+config, history)
		actual.Epoch = expected.Epoch
		check.Equal(t, string(token), actual, expected)
		storedConfig := check.Must(openStore(t, nc).Load(t.Context(), token)).State.Config()
		check.Equal(t, "stored config", string(check.Must(wire.JSON.Marshal(storedConfig))), plainConfig)
	}
	for name, message := range readStoredMessages(t, nc) {
		if bytes.Contains(message.Data, []byte(credential)) {
			t.Errorf("stored message %s contains the credential from config", name)
		}
	}
}

func TestPreRequest_MisreadInputHasAWarning(t *testing.T) {
	nc := testpool.Start(t, bootstrap.Options{}).Connect()
	const config = `"config":{"mode":"cache-ttl"}`
	openClawHistory := buildHistory(20, openClawCall, openClawResult)
	for _, testCase := range []struct {
		token           subjects.Token
		members         string
		history         wire.Messages
		expectedReason  wire.Reason
		expectedWarning string
	}{
		{"misspelled", `"config":{"mode":"cache-ttl","tools":{"denny":["read"]}}`, openClawHistory, wire.ReasonPruned, `"config.tools.denny"`},
		{"variable", `"config":{"mode":"cache-ttl","tools":{"deny":["${TOOL}"]}}`, openClawHistory, wire.ReasonPruned, "config.tools.deny"},
		{"secret", config + `,"recallSecret":"${SECATEUR_RECALL_SECRET}"`, openClawHistory, wire.ReasonPruned, "recall secret"},
		{"no-format", config, buildHistory(20, anthropicCall, anthropicResult), wire.ReasonBelowRatio, `set format to "anthropic"`},
		{"wrong-format", config + `,"format":"anthropic/2"`, openClawHistory, wire.ReasonBelowRatio, `set format to "openclaw/2"`},
		{"strings", config, buildHistory(20, openClawCall, `{"role":"toolResult","toolCallId":"c","content":%q}`), wire.ReasonBelowRatio, "content is a string"},
	} {
		answer := requestAfterExpiry(t, nc, testCase.token, testCase.members, testCase.history)
		if answer.Reason != testCase.expectedReason || len(answer.Warnings) != 1 || !strings.Contains(answer.Warnings[0], testCase.expectedWarning) {
			t.Errorf("%s: reason %s with warnings %q, expected %s with %s", testCase.token, answer.Reason, answer.Warnings, testCase.expectedReason, testCase.expectedWarning)
		}
	}
}

func TestPreRequest_ResentPageRepeatsItsWarning(t *testing.T) {
	session := newRawSession(t, testpool.Start(t, bootstrap.Options{}).Connect(), "pages", 0)
	page := buildHistory(1, openClawCall, `{"role":"toolResult","toolCallId":"c","content":%q}`)
	session.expectReason(wire.ReasonOff, wire.Request{Messages: slices.Concat(page, buildHistory(3, openClawCall, openClawResult))})
	check.Equal(t, "warning count", len(session.expectReason(wire.ReasonPage, wire.Request{Messages: page, HasMore: true}).Warnings), 1)
}

func TestPreRequest_ToolPolicyAppliesThroughToolCall(t *testing.T) {
	nc := testpool.Start(t, bootstrap.Options{}).Connect()
	for toolName, expectedReason := range map[string]wire.Reason{
		"web_fetch": wire.ReasonPruned, "memory_get": wire.ReasonNothingToPrune, "ask_user": wire.ReasonNothingToPrune,
	} {
		callMessage := fmt.Sprintf(`{"role":"assistant","content":[{"type":"tool_use","id":"c","name":"tool_call","input":{"id":%q}}]}`, toolName)
		answer := requestAfterExpiry(t, nc, subjects.Token(toolName), `"format":"anthropic","config":{"mode":"cache-ttl","tools":{"deny":["memory_*"]}}`,
			buildHistory(20, callMessage, anthropicResult))
		check.Equal(t, toolName, answer.Reason, expectedReason)
	}
}

func TestPreRequest_TokenAuthEqualsOAuth(t *testing.T) {
	nc, history := testpool.Start(t, bootstrap.Options{}).Connect(), buildHistory(20, openClawCall, openClawResult)
	const route = `"route":{"provider":"anthropic","api":"anthropic-messages","model":"claude-sonnet-4-6","auth":%q}`
	expected := requestAfterExpiry(t, nc, "oauth", fmt.Sprintf(route, "oauth"), history)
	actual := requestAfterExpiry(t, nc, "token", fmt.Sprintf(route, "token"), history)
	actual.Epoch = expected.Epoch
	check.Equal(t, "reason under the smart defaults", actual.Reason, wire.ReasonPruned)
	check.Equal(t, "answer", actual, expected)
}

func TestClient_ReturnsTheWarningsOfPages(t *testing.T) {
	nc := testpool.Start(t, bootstrap.Options{}).Connect()
	// The last message is sent in fragments, so the final request has no messages.
	history := append(buildHistory(100, anthropicCall, anthropicResult), fmt.Appendf(nil, `{"role":"user","content":%q}`, strings.Repeat("x", 2<<20)))
	view := client.New(nc, client.Options{Deadline: requestTimeout}).Project(t.Context(), client.Request{Session: "paged", Messages: history})
	if len(view.Warnings) != 1 || !strings.Contains(view.Warnings[0], `set format to "anthropic"`) {
		t.Errorf("warnings are %q (degraded: %v), expected one that names the format", view.Warnings, view.Degraded)
	}
}

func TestMessageWarnings_NoneOnRealTranscripts(t *testing.T) {
	paths := check.Must(filepath.Glob(filepath.Join(testenv.FindCorpusFile(t, "transcripts"), "*", "*.gz")))
	if len(paths) == 0 {
		t.Fatal("the corpus has no transcripts")
	}
	for _, path := range paths {
		for _, session := range check.Must(agentlog.Read(path)) {
			for _, recordedRequest := range session.Requests {
				if warnings := format.LookupSpec(wire.Format(session.Format)).DescribeMismatches(recordedRequest.NewMessages, ""); warnings != nil {
					t.Fatalf("%s: unexpected warnings %q", path, warnings)
				}
			}
		}
	}
}
