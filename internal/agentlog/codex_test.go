package agentlog

import (
	"fmt"
	"testing"

	"github.com/secateur/secateur/internal/testkit/check"
)

func buildCodexLine(kind, payload string) string {
	return fmt.Sprintf(`{"timestamp":%q,"type":%q,"payload":%s}`, formatTimestamp(0), kind, payload)
}

func buildCodexUser(text string) string {
	return buildCodexLine("response_item", `{"type":"message","role":"user","content":"`+text+`"}`)
}

func buildCodexCall(id string) string {
	return buildCodexLine("response_item", `{"type":"function_call","call_id":"`+id+`"}`)
}

func buildCodexOutput(text string) string {
	return buildCodexLine("response_item", `{"type":"function_call_output","output":"`+text+`"}`)
}

func buildCodexTokenCount(promptTokens int) string {
	return buildCodexLine("event_msg", fmt.Sprintf(`{"type":"token_count","info":{"total_token_usage":{"input_tokens":%d},`+
		`"last_token_usage":{"input_tokens":%[1]d,"cached_input_tokens":4,"output_tokens":2}}}`, promptTokens))
}

var codexSample = joinLines(buildCodexLine("session_meta", `{"model_provider":"azure"}`), buildCodexLine("turn_context", `{"model":"gpt"}`),
	setTimestamp(1, buildCodexUser("u")), buildCodexLine("event_msg", `{"type":"token_count","info":null}`), setTimestamp(2, buildCodexCall("a")), buildCodexTokenCount(10),
	setTimestamp(3, buildCodexOutput("r")), buildCodexTokenCount(10), setTimestamp(4, buildCodexCall("b")), buildCodexTokenCount(20))

func TestCodex_ParsesRequestFields(t *testing.T) {
	session := decodeSingleSession(t, codexSample)
	checkHistories(t, session, "u", "u a r")
	check.Equal(t, "times", listStartSeconds(session), []int{1, 3})
	lastRequest := session.Requests[1]
	check.Equal(t, "source, format, provider and model", []string{session.Source, session.Format, lastRequest.Provider, lastRequest.Model}, []string{"codex", "openai-responses", "azure", "gpt"})
	check.Equal(t, "usage", lastRequest.Usage, Usage{PromptTokens: 20, CacheReadTokens: 4, OutputTokens: 2})
}

func TestCodex_MatchesTokenCountsToReplies(t *testing.T) {
	user, callA, callB, callC, outputR, outputQ := buildCodexUser("u"), buildCodexCall("a"), buildCodexCall("b"), buildCodexCall("c"), buildCodexOutput("r"), buildCodexOutput("q")
	firstCount, secondCount := buildCodexTokenCount(10), buildCodexTokenCount(20)
	for expected, logs := range map[string][]string{
		"u a b r q": {joinLines(user, callA, callB, firstCount, outputR, outputQ, firstCount, callC, secondCount), joinLines(user, callA, callB, outputR, outputQ, firstCount, callC, secondCount)},
		"u a r b q": {joinLines(user, callA, outputR, callB, outputQ, firstCount, callC, secondCount), joinLines(user, firstCount, callA, outputR, callB, outputQ, secondCount, callC)},
	} {
		for _, log := range logs {
			session := decodeSingleSession(t, log)
			checkHistories(t, session, "u", expected)
			check.Equal(t, "prompt tokens", listPromptTokens(session), []int{10, 20})
		}
	}
	sessionWithoutUsage := decodeSingleSession(t, joinLines(user, callA, outputR, callB, outputQ, callC))
	checkHistories(t, sessionWithoutUsage, "u", "u a r", "u a r b q")
	checkNoteContains(t, sessionWithoutUsage, "no usage")
}

func TestCodex_AppliesCompactionAndRollback(t *testing.T) {
	for expected, rewriteLines := range map[string]string{
		"*S v":      joinLines(buildCodexTokenCount(25), buildCodexLine("compacted", `{"replacement_history":[{"role":"user","content":"S"}]}`)),
		"*u S v":    joinLines(buildCodexLine("compacted", `{"message":"S"}`)),
		"u a r b v": joinLines(buildCodexUser("undone"), buildCodexLine("event_msg", `{"type":"thread_rolled_back","num_turns":1}`), buildCodexLine("response_item", `{"type":"ghost_snapshot"}`)),
	} {
		session := decodeSingleSession(t, codexSample+rewriteLines+joinLines(buildCodexUser("v"), buildCodexCall("c"), buildCodexTokenCount(30)))
		checkHistories(t, session, "u", "u a r", expected)
		check.Equal(t, "prompt tokens", listPromptTokens(session), []int{10, 20, 30})
	}
}
