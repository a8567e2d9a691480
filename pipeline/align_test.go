package pipeline_test

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/secateur/secateur/internal/wire"
)

func TestAlignment_ReplacementFollowsResult(t *testing.T) {
	alphaText := buildLongText("alpha")
	blockResult := fmt.Appendf(nil, `{"role":"user","content":[{"tool_use_id":"a","type":"tool_result","content":[{"text":%q,"type":"text","cache_control":{"type":"ephemeral"}}]}]}`, alphaText)
	escapedResult := bytes.ReplaceAll(buildToolResult("a", alphaText), []byte("ph"), []byte(`\u0070h`))
	for name, testCase := range map[string]struct {
		historyPrefix [][]byte
		expectedIndex int
	}{
		"to a later index":                {[][]byte{buildUserMessage("go"), buildUserMessage("again"), buildToolCall("a"), buildToolResult("a", alphaText)}, 3},
		"under another id":                {[][]byte{buildUserMessage("go"), buildToolCall("b"), buildToolResult("b", alphaText)}, 2},
		"into a block with a breakpoint":  {[][]byte{buildUserMessage("go"), buildToolCall("a"), blockResult}, 2},
		"with different JSON escapes":     {[][]byte{buildUserMessage("go"), buildToolCall("a"), escapedResult}, 2},
		"after a rewritten first message": {[][]byte{buildUserMessage("summary"), buildToolCall("a"), buildToolResult("a", alphaText)}, 2},
	} {
		t.Run(name, func(t *testing.T) {
			session := newTestSession(t, buildSingleReadHistory()...)
			prunedText := extractResultText(t, session.sendAfterCacheExpiry().Messages[2])
			session.history = append(testCase.historyPrefix, buildProtectedTail()...)
			answer := session.sendHistory()
			session.assertAnswer(answer, wire.ReasonWarm, testCase.expectedIndex)
			if actual := extractResultText(t, answer.Messages[testCase.expectedIndex]); actual != prunedText || len(actual) > 3200 {
				t.Errorf("result text has %d bytes, expected the previous trim of at most 3200", len(actual))
			}
			if breakpoint := []byte(`"cache_control":{"type":"ephemeral"}`); bytes.Count(answer.Messages[testCase.expectedIndex], breakpoint) != bytes.Count(session.history[testCase.expectedIndex], breakpoint) {
				t.Error("cache breakpoint count differs between the view and the history")
			}
			session.checkReplay()
		})
	}
}

func TestAlignment_ChangedResultIsNotEdited(t *testing.T) {
	session := newTestSession(t, buildSingleReadHistory()...)
	session.sendAfterCacheExpiry()
	session.history[2] = buildToolResult("a", buildLongText("other"))
	session.assertAnswer(session.sendHistory(), wire.ReasonWarm)
}

func TestAlignment_NewDuplicateInheritsNoReplacement(t *testing.T) {
	for _, id := range []string{"a", "b"} {
		for _, firstMessageText := range []string{"go", "rewritten"} {
			session := newTestSession(t, buildSingleReadHistory()...)
			session.sendAfterCacheExpiry()
			session.history[0] = buildUserMessage(firstMessageText)
			session.history = slices.Concat(session.history, [][]byte{buildToolCall(id), buildToolResult(id, buildLongText("alpha"))}, buildProtectedTail())
			session.assertAnswer(session.sendHistory(), wire.ReasonWarm, 2)
		}
	}
}

func TestAlignment_RemainingDuplicateKeepsState(t *testing.T) {
	session := newTestSession(t, buildSingleReadHistory()...)
	session.sendAfterCacheExpiry()
	duplicateMessages := slices.Concat([][]byte{buildAssistantMessage("next"), buildToolCall("a"), buildToolResult("a", buildLongText("alpha"))}, buildProtectedTail())
	session.history = append(session.history, duplicateMessages...)
	session.sendHistory()
	session.history = append([][]byte{buildUserMessage("summary")}, duplicateMessages...)
	session.assertAnswer(session.sendHistory(), wire.ReasonWarm)
}

func TestAlignment_SharedCallIDIsMatchedByText(t *testing.T) {
	session := newTestSession(t, buildSingleReadHistory()...)
	session.sendAfterCacheExpiry()
	session.history = slices.Concat([][]byte{buildUserMessage("go"), buildToolCall("a"), buildToolResult("a", buildLongText("beta"))}, buildSingleReadHistory()[1:])
	session.assertAnswer(session.sendHistory(), wire.ReasonWarm, 4)
}

func TestAlignment_NoReplacementEntersProtectedTail(t *testing.T) {
	session := newTestSession(t, buildSingleReadHistory()...)
	session.sendAfterCacheExpiry()
	session.history = session.history[:4]
	session.assertAnswer(session.sendHistory(), wire.ReasonWarm, 2) // a replacement within the unchanged prefix persists
	session.history[0] = buildUserMessage("rewritten")
	session.assertAnswer(session.sendHistory(), wire.ReasonWarm)
}

func TestAlignment_RunsAfterLastPage(t *testing.T) {
	session := newTestSession(t, buildSingleReadHistory()...)
	session.sendAfterCacheExpiry()
	session.history = append([][]byte{buildUserMessage("preamble")}, session.history...)
	request := session.requestTemplate
	for i := range session.history {
		request.TimestampMs, request.Base, request.Messages, request.HasMore = session.nowMs, computeBase(session.history[:i]), session.history[i:i+1], i < len(session.history)-1
		if answer := session.sendRequest(request); request.HasMore {
			session.assertAnswer(answer, wire.ReasonPage)
		} else {
			session.assertAnswer(answer, wire.ReasonWarm, 3)
		}
		session.reloadState()
	}
	session.checkReplay()
}

func TestSettingsChange_KeepsExistingReplacements(t *testing.T) {
	session := newTestSession(t, buildSingleReadHistory()...)
	prunedText := extractResultText(t, session.sendAfterCacheExpiry().Messages[2])
	session.requestTemplate.Config = &wire.Config{
		Mode: "cache-ttl", KeepLastAssistants: new(4), SoftTrim: &wire.SoftTrim{HeadChars: new(10), TailChars: new(20)},
	}
	session.history[0] = buildUserMessage("rewritten, so that everything is parsed again")
	session.assertAnswer(session.sendHistory(), wire.ReasonWarm, 2)
	session.history = slices.Concat(session.history, [][]byte{buildToolCall("b"), buildToolResult("b", buildLongText("beta")), buildAssistantMessage("four")}, buildProtectedTail())
	answer := session.sendAfterCacheExpiry()
	session.assertAnswer(answer, wire.ReasonPruned, 2, 7)
	if extractResultText(t, answer.Messages[2]) != prunedText {
		t.Error("trim of message 2 changed, expected the previous text")
	}
	if laterTrim := extractResultText(t, answer.Messages[7]); !strings.Contains(laterTrim, "first 10 chars and last 20 chars of 9000") {
		t.Errorf("trim of message 7 = %q, expected the new head and tail sizes", laterTrim)
	}
}

func TestStaleRequest_CannotRewindSession(t *testing.T) {
	session := newTestSession(t, buildSingleReadHistory()[:2]...)
	firstAnswer := session.sendHistory()
	staleRequest := session.buildFullRequest()
	staleRequest.Epoch, staleRequest.Revision = firstAnswer.Epoch, &firstAnswer.Revision
	session.history = buildSingleReadHistory()
	session.sendAfterCacheExpiry()

	_, err := session.engine.DecideRequest(session.state, &staleRequest, 0, firstRequestMs)
	rejection, ok := errors.AsType[*wire.Error](err)
	if !ok || rejection.Code != wire.CodeBaseMismatch {
		t.Fatalf("DecideRequest error = %v, expected a base mismatch", err)
	}
	staleRequest.Revision = &rejection.Known.Revision // a live caller retries with the revision from the rejection
	session.assertAnswer(session.sendRequest(staleRequest), wire.ReasonWarm)
}

func TestStaleRequest_CannotUndoReset(t *testing.T) {
	session := newTestSession(t, buildSingleReadHistory()...)
	firstAnswer, staleRequest := session.sendHistory(), session.buildFullRequest()
	staleRequest.Epoch, staleRequest.Revision = firstAnswer.Epoch, &firstAnswer.Revision
	session.commitStep(session.engine.DecideReset(session.state, firstRequestMs), nil)
	if _, err := session.engine.DecideRequest(session.state, &staleRequest, 0, firstRequestMs); err == nil {
		t.Error("DecideRequest accepted a request from before the reset, expected an error")
	}
}

func TestSharedCallID_ResultsMatchCallsInOrder(t *testing.T) {
	callsMessage := []byte(`{"role":"assistant","content":[{"type":"tool_use","id":"","name":"memory"},{"type":"tool_use","id":"","name":"read"}]}`)
	session := newTestSession(t, append([][]byte{buildUserMessage("go"), callsMessage, buildToolResult("", buildLongText("alpha")), buildToolResult("", buildLongText("beta"))}, buildProtectedTail()...)...)
	session.requestTemplate.Config.Tools = &wire.ToolPolicy{Deny: []string{"memory"}}
	session.assertAnswer(session.sendAfterCacheExpiry(), wire.ReasonPruned, 3)
}
