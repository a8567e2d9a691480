package pipeline_test

import (
	"bytes"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/secateur/secateur/internal/wire"
)

func TestRollback_UnsentRoundIsRolledBack(t *testing.T) {
	for _, isOutcomeInRequest := range []bool{false, true} {
		session := newTestSession(t, buildSingleReadHistory()...)
		roundAnswer := session.sendAfterCacheExpiry()
		previousViewOutcome := wire.Outcome{Success: new(true), StartedAtMs: session.nowMs, Version: new(roundAnswer.Version - 1)}
		nextRequest := session.buildFullRequest()
		if nextRequest.Version = previousViewOutcome.Version; isOutcomeInRequest {
			nextRequest.Outcome = &previousViewOutcome
		} else {
			session.reportSuccess(previousViewOutcome)
		}
		session.assertAnswer(session.sendRequest(nextRequest), wire.ReasonWarm)
		session.reportSuccess(previousViewOutcome)
		if len(session.events) != 2 || !session.events[1].IsRollback || session.events[1].Round != session.events[0].Round || session.events[1].Results[0].ID != session.events[0].Results[0].ID {
			t.Fatalf("events = %+v, expected a round and its rollback", session.events)
		}
		session.nowMs += longPauseMs
		session.assertAnswer(session.sendHistory(), wire.ReasonPruned, 2)
		session.checkReplay()
	}
}

func TestRollback_RestoresPreviousReplacement(t *testing.T) {
	session := newTestSession(t, buildSingleReadHistory()...)
	trimAnswer := session.sendAfterCacheExpiry()
	session.requestTemplate.Config = &wire.Config{Mode: "cache-ttl", MinPrunableToolChars: new(int64(0)), HardClearRatio: new(0.1)}
	if clearAnswer := session.sendAfterCacheExpiry(); len(clearAnswer.Messages[2]) > 200 {
		t.Fatal("message 2 exceeds 200 bytes after the second round, expected a cleared result")
	}
	session.reloadState()
	session.reportSuccess(wire.Outcome{Version: &trimAnswer.Version})
	if !bytes.Equal(session.sendHistory().Messages[2], trimAnswer.Messages[2]) {
		t.Error("message 2 after the rollback differs from the previous trim")
	}
}

func TestRollback_PossiblySentRoundPersists(t *testing.T) {
	for name, prepareSession := range map[string]func(session *testSession, roundAnswer wire.Answer) (previousViewStartMs int64){
		"an outcome had its version": func(session *testSession, roundAnswer wire.Answer) int64 {
			session.reportSuccess(wire.Outcome{Version: &roundAnswer.Version})
			return session.nowMs
		},
		"an outcome had no version": func(session *testSession, _ wire.Answer) int64 {
			session.reportSuccess(wire.Outcome{})
			return session.nowMs
		},
		"a request had no version":          func(session *testSession, _ wire.Answer) int64 { session.sendHistory(); return session.nowMs },
		"the older view preceded the round": func(session *testSession, _ wire.Answer) int64 { return session.nowMs - 1 },
	} {
		t.Run(name, func(t *testing.T) {
			session := newTestSession(t, buildSingleReadHistory()...)
			roundAnswer := session.sendAfterCacheExpiry()
			session.reportSuccess(wire.Outcome{StartedAtMs: prepareSession(session, roundAnswer), Version: new(uint64(0))})
			session.assertAnswer(session.sendHistory(), wire.ReasonWarm, 2)
		})
	}
}

func TestRollback_FailedOutcomeOfOlderViewIsIgnored(t *testing.T) {
	session := newTestSession(t, buildSingleReadHistory()...)
	session.sendAfterCacheExpiry()
	session.commitStep(session.engine.DecideOutcome(session.state, &wire.Outcome{Success: new(false), StartedAtMs: session.nowMs, Version: new(uint64(0))}, session.nowMs))
	session.assertAnswer(session.sendHistory(), wire.ReasonWarm, 2)
}

func TestClock_UsesLatestSuccessOfCurrentEpoch(t *testing.T) {
	session := newTestSession(t, buildSingleReadHistory()...)
	session.reportSuccess(wire.Outcome{}) // an outcome sets the clock even before the first request
	session.reportSuccess(wire.Outcome{StartedAtMs: session.nowMs - longPauseMs})
	firstAnswer := session.sendHistory()
	if session.assertAnswer(firstAnswer, wire.ReasonWarm); firstAnswer.ColdAtMs != session.nowMs+5*60_000 {
		t.Errorf("ColdAtMs = %d, expected 5 minutes after the latest success", firstAnswer.ColdAtMs)
	}
	session.commitStep(session.engine.DecideReset(session.state, firstRequestMs), nil)
	session.reportSuccess(wire.Outcome{Epoch: firstAnswer.Epoch})
	secondAnswer := session.sendHistory()
	if session.assertAnswer(secondAnswer, wire.ReasonNoClock); secondAnswer.Epoch <= firstAnswer.Epoch {
		t.Errorf("epoch changed from %d to %d, expected an increase", firstAnswer.Epoch, secondAnswer.Epoch)
	}
	session.checkReplay()
}

func TestCacheTTL_FollowsRequestThatWroteCache(t *testing.T) {
	session := newTestSession(t, buildSingleReadHistory()...)
	session.requestTemplate.CacheTTL = "1h"
	session.assertAnswer(session.sendAfterCacheExpiry(), wire.ReasonWarm)
	session.requestTemplate.CacheTTL = "5m"
	session.assertAnswer(session.sendAfterCacheExpiry(), wire.ReasonWarm)
	session.requestTemplate.Config = &wire.Config{Mode: "cache-ttl", TTL: "5m"}
	session.assertAnswer(session.sendHistory(), wire.ReasonPruned, 2)
}

func TestRetryAndPeek_CommitNoRecord(t *testing.T) {
	session := newTestSession(t, buildSingleReadHistory()...)
	session.reportSuccess(wire.Outcome{StartedAtMs: session.nowMs - longPauseMs})
	request := session.buildFullRequest()
	request.ID, request.IsPeek = "r1", true
	session.assertAnswer(session.sendRequest(request), wire.ReasonPeek)
	request.IsPeek = false
	firstAnswer := session.commitStep(session.engine.DecideRequest(session.state, &request, 7, session.nowMs))
	session.reportSuccess(wire.Outcome{ID: "r1"})
	retryAnswer := session.commitStep(session.engine.DecideRequest(session.state, &request, 7, session.nowMs))
	request.IsPeek = true
	session.assertAnswer(session.sendRequest(request), wire.ReasonPeek, 2)
	if firstAnswer.Reason != wire.ReasonPruned || !reflect.DeepEqual(firstAnswer, retryAnswer) || len(session.records) != 3 || len(session.events) != 1 {
		t.Errorf("reason = %s, retry reason = %s, %d records, %d events; expected identical pruned answers, 3 records and 1 event", firstAnswer.Reason, retryAnswer.Reason, len(session.records), len(session.events))
	}
}

func TestServerClearing_IsAuditedWhenCountGrows(t *testing.T) {
	session := newTestSession(t, buildSingleReadHistory()...)
	for _, count := range []int64{0, 2, 2, 1, 5} {
		session.reportSuccess(wire.Outcome{ServerCleared: &wire.ServerCleared{ToolUses: count, InputTokens: 100 * count}})
	}
	if len(session.events) != 2 || session.events[1].Side != "server" || session.events[1].ServerCleared.ToolUses != 5 {
		t.Errorf("events = %+v, expected 2, the second for 5 tool uses cleared by the server", session.events)
	}
}

func TestSettingsConflict_IsReportedOnce(t *testing.T) {
	session := newTestSession(t, buildSingleReadHistory()...)
	session.requestTemplate.Config = nil
	session.requestTemplate.Route = &wire.Route{Provider: "anthropic", API: "anthropic-messages", Auth: "api-key", BaseURL: "https://proxy.example.com"}
	firstAnswer := session.sendHistory()
	session.reloadState()
	if secondAnswer := session.sendHistory(); len(firstAnswer.Warnings) != 1 || !strings.Contains(firstAnswer.Warnings[0], "heartbeat") || len(secondAnswer.Warnings) != 0 {
		t.Errorf("warnings = %q, then %q; expected one about the heartbeat, then none", firstAnswer.Warnings, secondAnswer.Warnings)
	}
}

func TestBoundThinking_BlocksEarlierEditsUnlessDropped(t *testing.T) {
	boundRoute := &wire.Route{Model: "claude-opus-5-5"}
	session := newTestSession(t, append(buildSingleReadHistory(), buildThinkingMessage())...)
	session.requestTemplate.Route = boundRoute
	session.assertAnswer(session.sendAfterCacheExpiry(), wire.ReasonBoundThinking)

	session.history = slices.Concat(session.history, [][]byte{buildToolCall("b"), buildToolResult("b", buildLongText("beta"))}, buildProtectedTail())
	roundAnswer := session.sendHistory()
	if session.assertAnswer(roundAnswer, wire.ReasonPruned, 8); roundAnswer.DropBlock {
		t.Error("DropBlock = true for an edit after the last thinking block, expected false")
	}

	session.requestTemplate.Config = &wire.Config{Mode: "cache-ttl", BoundThinking: "drop"}
	session.assertAnswer(session.sendAfterCacheExpiry(), wire.ReasonPruned, 2, 8)
	session.requestTemplate.Config = &wire.Config{Mode: "off"}
	if laterAnswer := session.sendHistory(); !laterAnswer.DropBlock || !slices.Contains(laterAnswer.Betas, wire.BetaThinkingBinding) {
		t.Errorf("DropBlock = %v, betas = %q; expected true and the thinking-binding beta", laterAnswer.DropBlock, laterAnswer.Betas)
	}
	session.checkReplay()
}

func TestImageCleanup_AgesImagesPerMode(t *testing.T) {
	history := [][]byte{buildImageMessage("AAAA")}
	for range 4 {
		history = append(history, buildThinkingMessage(), buildUserMessage("more"))
	}
	for _, testCase := range []struct {
		imageCleanup, model              string
		warmEditIndexes, coldEditIndexes []int
		reason                           wire.Reason
	}{
		{"every-turn", "", []int{0}, []int{0}, wire.ReasonBelowRatio},
		{"with-rounds", "", nil, []int{0}, wire.ReasonPruned},
		{"off", "", nil, nil, wire.ReasonNothingToPrune},
		{"every-turn", "claude-opus-5-5", nil, nil, wire.ReasonNothingToPrune},
		{"with-rounds", "claude-opus-5-5", nil, nil, wire.ReasonBoundThinking},
	} {
		t.Run(testCase.imageCleanup+" "+testCase.model, func(t *testing.T) {
			session := newTestSession(t, history...)
			session.requestTemplate.Config.ImageCleanup, session.requestTemplate.Route = testCase.imageCleanup, &wire.Route{Model: testCase.model}
			session.assertAnswer(session.sendHistory(), wire.ReasonNoClock, testCase.warmEditIndexes...)
			session.assertAnswer(session.sendAfterCacheExpiry(), testCase.reason, testCase.coldEditIndexes...)
			if testCase.imageCleanup == "with-rounds" { // the replacement persists although the turns that aged the image are removed
				session.history = session.history[:3]
				session.reportSuccess(wire.Outcome{})
				session.assertAnswer(session.sendHistory(), wire.ReasonWarm, testCase.coldEditIndexes...)
			}
		})
	}
}

func TestImageCleanup_KeepsTrimmedText(t *testing.T) {
	session := newTestSession(t, buildSingleReadHistory()...)
	session.requestTemplate.Config.ImageCleanup = "every-turn"
	session.history[2] = buildToolResult("a", "[media attached: a.png] "+buildLongText("alpha"))
	trimmedMessage := session.sendAfterCacheExpiry().Messages[2]
	for range 5 {
		session.history = append(session.history, buildUserMessage("more"), buildAssistantMessage("yes"))
		if !bytes.Equal(session.sendHistory().Messages[2], trimmedMessage) || len(trimmedMessage) > 3300 {
			t.Fatal("message 2 changed or exceeds 3300 bytes after image aging, expected the previous trim")
		}
	}
}
