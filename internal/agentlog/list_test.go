package agentlog

import (
	"strings"
	"testing"

	"github.com/secateur/secateur/internal/testkit/check"
)

const (
	chatMessages = `{"role":"user","content":"u"},{"role":"assistant","content":"a","tool_calls":[]},` +
		`{"role":"tool","content":"r"},{"role":"assistant","content":"b"}`
	chatSample      = `{"model":"gpt","messages":[` + chatMessages + `],"usage":{"prompt_tokens":50,"prompt_tokens_details":{"cached_tokens":7}}}`
	responsesSample = `{"input":[{"role":"user","content":"u"},{"type":"reasoning","summary":"t"},{"type":"function_call","call_id":"a"},` +
		`{"type":"function_call_output","call_id":"a","output":"r"}]}`
)

func TestMessageList_DetectsFormat(t *testing.T) {
	for name, test := range map[string]struct{ log, format, secondHistory string }{
		"chat":                 {chatSample, "openai-chat", "u a r"},
		"bare list":            {"[" + chatMessages + "]", "openai-chat", "u a r"},
		"one message per line": {strings.ReplaceAll(chatMessages, "},{", "}\n{"), "openai-chat", "u a r"},
		"responses":            {responsesSample, "openai-responses", "u t a r"},
		"bare responses":       {responsesSample[len(`{"input":`) : len(responsesSample)-1], "openai-responses", "u t a r"},
		"anthropic": {`[{"role":"user","content":"u"},{"role":"assistant","content":[{"type":"tool_use","id":"a"}]},` +
			`{"role":"user","content":[{"type":"tool_result","content":"r"}]}]`, "anthropic", "u a r"},
		"openclaw": {`[{"role":"user","content":"u"},{"role":"assistant","content":"a"},{"role":"toolResult","content":"r"}]`, "openclaw", "u a r"},
	} {
		t.Run(name, func(t *testing.T) {
			session := decodeSingleSession(t, test.log)
			check.Equal(t, "source and format", []string{session.Source, session.Format}, []string{test.format, test.format})
			checkHistories(t, session, "u", test.secondHistory)
			check.Equal(t, "request interval", session.Requests[1].StartedAtMs-session.Requests[0].StartedAtMs, DefaultRequestInterval.Milliseconds())
			checkNoteContains(t, session, "30s apart")
			checkNoteContains(t, session, "no usage")
		})
	}
}

func TestMessageList_UsageAppliesToLastRequest(t *testing.T) {
	session := decodeSingleSession(t, chatSample)
	check.Equal(t, "prompt tokens", listPromptTokens(session), []int{0, 50})
	check.Equal(t, "cache read tokens", session.Requests[1].Usage.CacheReadTokens, 7)
	check.Equal(t, "model", session.Requests[0].Model, "gpt")
}

func TestMessageList_EachHistoryIsSeparateSession(t *testing.T) {
	var actual []string
	for _, session := range mustDecode(t, joinLines(chatSample, responsesSample)) {
		actual = append(actual, session.Name, session.Format)
	}
	check.Equal(t, "sessions", actual, []string{"log#1", "openai-chat", "log#2", "openai-responses"})
}

func TestMessageList_UnknownRoleAddsNote(t *testing.T) {
	checkNoteContains(t, decodeSingleSession(t, strings.Replace(chatSample, "assistant", "Assistant", 1)), "unknown role")
}
