package pipeline_test

import (
	"bytes"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/secateur/secateur/internal/engine"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/pipeline"
)

const (
	unboundModel = "claude-sonnet-4-6"
	boundModel   = "claude-opus-5-6"
)

// autoLoop simulates an agent in mode auto. The provider's cache is warm unless a test changes that, and commitStep
// replays every record into replayedState.
type autoLoop struct {
	*agentLoop
	poolContext   engine.PoolContext
	replayedState *pipeline.State
	// modifyOutcome changes an outcome before it is reported.
	modifyOutcome func(*wire.Outcome)
	cachedTokens  int64
	outcomeStep   engine.Step
}

func newAutoLoop(t *testing.T, model string) *autoLoop {
	agent := &autoLoop{agentLoop: newAgentLoop(t), replayedState: new(pipeline.State), modifyOutcome: func(*wire.Outcome) {}}
	agent.engine.Defaults.Mode = "auto"
	agent.request.Format, agent.request.CacheTTL, agent.request.Route = wire.FormatAnthropic+wire.BranchOptInSuffix, "5m", &wire.Route{Model: model, Auth: "api-key"}
	agent.request.Branch = &wire.BranchRequest{Capabilities: []wire.Capability{wire.CapabilityBreakpoints, wire.CapabilityTTLs, wire.CapabilityServerClearing}}
	return agent
}

func (a *autoLoop) commitStep(step engine.Step, err error) engine.Step {
	a.t.Helper()
	if err != nil {
		a.t.Fatal(err)
	}
	if a.state = step.NextState; step.Record == nil {
		return step
	}
	var record pipeline.Record
	encodedRecord, _ := step.Record.MarshalBinary()
	if err := record.UnmarshalBinary(encodedRecord); err != nil || a.replayedState.Apply(&record) != nil {
		a.t.Fatalf("replay record: decoding or applying failed; decode error: %v", err)
	}
	liveSnapshot, _ := a.state.MarshalBinary()
	if replayedSnapshot, _ := a.replayedState.MarshalBinary(); !bytes.Equal(liveSnapshot, replayedSnapshot) {
		a.t.Fatal("replayed state differs from the live state")
	}
	if err := a.replayedState.UnmarshalBinary(liveSnapshot); err != nil {
		a.t.Fatal(err)
	}
	return step
}

func (a *autoLoop) sendRequest(delay time.Duration) wire.Reason {
	a.t.Helper()
	a.request.TimestampMs, a.request.Messages, a.request.IncludeView = a.request.TimestampMs+delay.Milliseconds(), a.history, true
	a.request.ID = fmt.Sprint(a.request.TimestampMs)
	step := a.commitStep(a.engine.DecideRequestInPool(a.state, &a.request, 0, a.request.TimestampMs, a.poolContext))
	a.view, a.answer, a.events = step.Answer.Messages, step.Answer, step.Events

	branch, promptTokens := a.answer.Branch, 10_000+a.answer.CharsAfter*10/29
	readTokens := min(a.cachedTokens, promptTokens)
	if a.answer.Reason == wire.ReasonPruned {
		readTokens = min(readTokens, promptTokens-8000) // only the newest results follow the previous prune boundary
	}
	if delay > 5*time.Minute && (delay > time.Hour || branch.Breakpoints == nil || branch.Breakpoints.Settled == "" || a.answer.Reason != wire.ReasonPruned) {
		readTokens = 0
	}
	outcome := &wire.Outcome{
		ID: a.request.ID, Success: new(true), Revision: a.answer.Revision, Branch: &wire.BranchOutcome{ID: branch.ID, ViewVersion: branch.ViewVersion, IsComplete: true},
		Usage: &wire.Usage{PromptTokens: promptTokens, CacheReadTokens: readTokens, CacheWriteTokens: promptTokens - readTokens},
	}
	if serverClearing := branch.ServerClearing; serverClearing != nil {
		outcome.ServerCleared = &wire.ServerCleared{InputTokens: branch.CharsRemoved * 10 / 29}
		for i := 1; i < serverClearing.Through; i += 2 {
			if !slices.ContainsFunc(serverClearing.ExcludeTools, func(tool string) bool { return bytes.Contains(a.history[i], []byte(`"`+tool+`"`)) }) {
				outcome.ServerCleared.ToolUses++
			}
		}
	}
	a.modifyOutcome(outcome)
	a.cachedTokens, a.outcomeStep = promptTokens, a.commitStep(a.engine.DecideOutcome(a.state, outcome, a.request.TimestampMs))
	return a.answer.Reason
}

// runUntilRound appends reads and sends requests, at most 40, until a round runs. It reports whether a round ran.
func (a *autoLoop) runUntilRound() bool {
	a.t.Helper()
	for range 40 {
		if a.appendReads(1, 8000); a.sendRequest(10*time.Second) == wire.ReasonPruned {
			return true
		}
	}
	return false
}

func TestRound_SetsBreakpointsAtBothBoundariesAndKeepsPrefix(t *testing.T) {
	agent := newAutoLoop(t, unboundModel)
	agent.runUntilRound()
	firstBreakpoints, previousView := agent.answer.Branch.Breakpoints.At, agent.view
	if expected := []int{0, len(agent.history) - 7}; !slices.Equal(firstBreakpoints, expected) {
		t.Fatalf("breakpoints = %v, expected %v", firstBreakpoints, expected)
	}
	agent.runUntilRound()
	secondBreakpoints := []int{firstBreakpoints[1], len(agent.history) - 7}
	if actual := agent.answer.Branch.Breakpoints; !reflect.DeepEqual(actual, &wire.BreakpointPlan{At: secondBreakpoints}) || !reflect.DeepEqual(agent.view[:firstBreakpoints[1]+1], previousView[:firstBreakpoints[1]+1]) {
		t.Fatalf("breakpoints = %+v, expected %v and an unchanged prefix", actual, secondBreakpoints)
	}
	if agent.sendRequest(time.Second); !slices.Equal(agent.answer.Branch.Breakpoints.At, secondBreakpoints[1:]) {
		t.Errorf("breakpoints after the round = %v, expected %v", agent.answer.Branch.Breakpoints.At, secondBreakpoints[1:])
	}
}

func TestTTLSelection_AppliesOnlyWhereTTLsArePriced(t *testing.T) {
	for name, testCase := range map[string]struct {
		configure                            func(*autoLoop)
		expectedPrefixTTL, expectedSuffixTTL wire.Duration
	}{
		"five minutes":   {func(*autoLoop) {}, "", ""},
		"an hour":        {func(agent *autoLoop) { agent.request.CacheTTL = "1h" }, "1h", "5m"},
		"a subscription": {func(agent *autoLoop) { agent.request.CacheTTL, agent.request.Route.Auth = "1h", "oauth" }, "", ""},
		"TTL selection off": {func(agent *autoLoop) {
			agent.request.CacheTTL, agent.engine.Defaults.ChooseLifetimes = "1h", new(false)
		}, "", ""},
		"breakpoints only": {func(agent *autoLoop) {
			agent.request.CacheTTL, agent.request.Branch.Capabilities = "1h", []wire.Capability{wire.CapabilityBreakpoints}
		}, "", ""},
	} {
		agent := newAutoLoop(t, unboundModel)
		testCase.configure(agent)
		if agent.runUntilRound(); agent.answer.Branch.Breakpoints.Settled != testCase.expectedPrefixTTL || agent.answer.Branch.Breakpoints.Rest != testCase.expectedSuffixTTL {
			t.Errorf("%s: breakpoints = %+v, expected TTLs %q and %q", name, agent.answer.Branch.Breakpoints, testCase.expectedPrefixTTL, testCase.expectedSuffixTTL)
		}
	}
}

func TestTTLSelection_PauseSelectsLongTTLOnceSavingsCoverCost(t *testing.T) {
	agent := newAutoLoop(t, unboundModel)
	agent.sendRequest(0)
	if agent.sendRequest(10 * time.Minute); agent.answer.Branch.Breakpoints.Settled != "" {
		t.Fatalf("breakpoints without savings = %+v, expected no prefix TTL", agent.answer.Branch.Breakpoints)
	}
	for range 4 {
		agent.runUntilRound()
	}
	if agent.sendRequest(10 * time.Minute); agent.answer.Branch.Breakpoints.Settled != "1h" {
		t.Errorf("breakpoints after four rounds and a pause = %+v, expected a prefix TTL of 1h", agent.answer.Branch.Breakpoints)
	}
}

func TestCostLimit_RejectsWarmRoundNotCoveredBySavings(t *testing.T) {
	reasonByCostLimit := map[bool]wire.Reason{}
	for _, hasCostLimit := range []bool{true, false} {
		agent := newAutoLoop(t, unboundModel)
		agent.engine.Defaults.Guard, agent.engine.Defaults.Patience = &hasCostLimit, new(0.0)
		agent.appendReads(3, 8000).appendReads(3, 40_000)
		agent.sendRequest(0)
		reasonByCostLimit[hasCostLimit] = agent.sendRequest(time.Second)
	}
	if reasonByCostLimit[true] != wire.ReasonCostLimit || reasonByCostLimit[false] != wire.ReasonPruned {
		t.Errorf("reason = %s with the cost limit and %s without, expected %s and %s", reasonByCostLimit[true], reasonByCostLimit[false], wire.ReasonCostLimit, wire.ReasonPruned)
	}
}

func TestPlanResults_ProtectedInAutoButNotPayback(t *testing.T) {
	for _, mode := range []string{"auto", "payback"} {
		agent := newAutoLoop(t, unboundModel)
		agent.engine.Defaults.Mode = mode
		longOutput := strings.Repeat("x", 3000)
		planIndexes := []int{agent.appendToolCall("TodoWrite", "", longOutput, false), agent.appendToolCall("update_plan", "", longOutput, false), agent.appendToolCall("read", "docs/PLAN.md", longOutput, false)}
		nonPlanIndex := agent.appendToolCall("read", "floorplan.md", longOutput, false)
		if agent.runUntilRound(); !agent.isEdited(nonPlanIndex) || slices.ContainsFunc(planIndexes, func(i int) bool { return agent.isEdited(i) == (mode == "auto") }) {
			t.Errorf("mode %s: edits = %+v, expected plan results to be protected only in mode auto", mode, agent.answer.Edits)
		}
	}
}

func TestServerClearing_EditsNothingAndStopsBeforeUserText(t *testing.T) {
	agent := newAutoLoop(t, boundModel)
	agent.request.Tools = []string{"read", "Skill", "AskUserQuestion", "TodoWrite"}
	agent.appendToolCall("ask_user", "", "yes", false)
	agent.runUntilRound()
	expected := &wire.ServerClearing{Through: len(agent.history) - 7, ExcludeTools: []string{"AskUserQuestion", "Skill", "TodoWrite", "ask_user"}}
	if !reflect.DeepEqual(agent.answer.Branch.ServerClearing, expected) || len(agent.answer.Edits) > 0 || agent.answer.DropBlock || len(agent.events) != 1 || len(agent.outcomeStep.Events) > 0 {
		t.Fatalf("answer = %+v, server clearing = %+v, events = %+v; expected server clearing up to the protected tail, no edits and one event", agent.answer, agent.answer.Branch.ServerClearing, append(agent.events, agent.outcomeStep.Events...))
	}
	userTextIndex := agent.appendToolCall("read", "a.go", "ok. The user sent a new message: stop", false)
	agent.request.Tools = append(agent.request.Tools, "memory_get")
	if agent.sendRequest(time.Second); !reflect.DeepEqual(agent.answer.Branch.ServerClearing, expected) {
		t.Fatalf("server clearing between rounds = %+v, expected no change", agent.answer.Branch.ServerClearing)
	}
	agent.runUntilRound()
	if agent.sendRequest(time.Hour); agent.answer.Branch.ServerClearing.Through != userTextIndex-2 || len(agent.answer.Branch.DisabledCapabilities) > 0 {
		t.Errorf("prune boundary = %d, expected 2 before the user text at %d and no disabled capability; warnings: %v", agent.answer.Branch.ServerClearing.Through, userTextIndex, agent.answer.Warnings)
	}
	agent.engine.Defaults.Mode = "off"
	if agent.sendRequest(time.Hour); agent.answer.Branch.ServerClearing == nil || agent.answer.Branch.Breakpoints == nil {
		t.Errorf("branch with mode off = %+v, expected server clearing and breakpoints", agent.answer.Branch)
	}
}

func TestServerClearing_UserTextStaysProtectedAfterModelChange(t *testing.T) {
	agent := newAutoLoop(t, unboundModel)
	agent.appendReads(2, 8000)
	userTextIndex := agent.appendToolCall("read", "a.go", "ok. The user sent a new message: stop", false)
	check.Equal(t, "round ran", agent.runUntilRound(), true)
	agent.request.Route.Model = boundModel
	agent.runUntilRound()
	check.Equal(t, "user text is visible", agent.isResultVisible(userTextIndex), true)
}

func TestServerClearing_ExcludesToolLoadingResults(t *testing.T) {
	agent := newAutoLoop(t, boundModel)
	agent.history = append(agent.history,
		[]byte(`{"role":"assistant","content":[{"type":"tool_use","id":"s","name":"ToolSearch","input":{"query":"select:WebFetch"}}]}`),
		[]byte(`{"role":"user","content":[{"type":"tool_result","tool_use_id":"s","content":[{"type":"tool_reference","tool_name":"WebFetch"}]}]}`))
	agent.runUntilRound()
	check.Equal(t, "excluded tools", agent.answer.Branch.ServerClearing.ExcludeTools, []string{"ToolSearch"})
}

func TestBreaker_DisablesOnFirstFailureOrThirdAfterSuccesses(t *testing.T) {
	for successCount, failureCount := range map[int]int{0: 1, 6: 3} {
		agent := newAutoLoop(t, unboundModel)
		agent.sendRequest(0)
		for range 1 + successCount {
			agent.runUntilRound()
		}
		agent.modifyOutcome = func(outcome *wire.Outcome) {
			if agent.answer.Reason == wire.ReasonPruned {
				outcome.Usage.CacheReadTokens, outcome.Usage.CacheWriteTokens = 6000, outcome.Usage.PromptTokens-6000
			}
		}
		for failureIndex := range failureCount {
			if agent.runUntilRound(); len(agent.answer.Branch.DisabledCapabilities) > 0 {
				t.Fatalf("capability disabled too early, after %d failures: %v", failureIndex, agent.state.Summarize().DisabledCapabilities)
			}
		}
		agent.sendRequest(time.Second)
		if branch := agent.answer.Branch; branch.Breakpoints != nil || !slices.Equal(branch.DisabledCapabilities, []wire.Capability{wire.CapabilityBreakpoints}) || len(agent.answer.Warnings) != 1 {
			t.Errorf("after %d failures: branch = %+v, warnings = %q; expected disabled breakpoints and one warning", failureCount, branch, agent.answer.Warnings)
		}
	}
}

func TestServerClearing_ExcessClearingIsRolledBack(t *testing.T) {
	agent := newAutoLoop(t, boundModel)
	agent.modifyOutcome = func(outcome *wire.Outcome) {
		if outcome.ServerCleared != nil {
			outcome.ServerCleared.ToolUses++
		}
	}
	agent.runUntilRound()
	if agent.sendRequest(time.Second) != wire.ReasonServerClearingFailed || agent.answer.Branch.ServerClearing != nil || len(agent.events) != 1 || agent.events[0].Cause != wire.CauseCapabilityDisabled {
		t.Errorf("answer = %+v, events = %+v; expected failed server clearing and one rollback event", agent.answer, agent.events)
	}
}

func TestBaselineUsage_MatchesProviderTokenizer(t *testing.T) {
	for _, model := range []string{unboundModel, boundModel} {
		agent := newAutoLoop(t, model)
		agent.modifyOutcome = func(outcome *wire.Outcome) { // simulates a tokenizer that counts 50% more tokens
			for _, count := range []*int64{&outcome.Usage.PromptTokens, &outcome.Usage.CacheReadTokens, &outcome.Usage.CacheWriteTokens} {
				*count += *count / 2
			}
			if outcome.ServerCleared != nil {
				outcome.ServerCleared.InputTokens += outcome.ServerCleared.InputTokens / 2
			}
		}
		agent.runUntilRound()
		agent.runUntilRound()
		expected := (10_000 + (agent.answer.CharsAfter+agent.answer.Branch.CharsRemoved)*10/29) * 3 / 2
		if actual := agent.outcomeStep.BaselineUsage; actual.PromptTokens < expected*99/100 || actual.PromptTokens > expected*101/100 || actual.CacheWriteTokens > 4500 {
			t.Errorf("%s: baseline usage = %+v, expected %d prompt tokens, all cache reads except the last result", model, actual, expected)
		}
	}
}

func TestBaselineUsage_ExcludesCacheMissAfterRound(t *testing.T) {
	agent := newAutoLoop(t, unboundModel)
	agent.runUntilRound()
	previousPromptTokens := agent.outcomeStep.BaselineUsage.PromptTokens
	agent.cachedTokens = 0
	agent.appendReads(1, 8000)
	if agent.sendRequest(time.Second); agent.outcomeStep.BaselineUsage.CacheReadTokens != previousPromptTokens {
		t.Errorf("baseline usage = %+v, expected %d cache read tokens", agent.outcomeStep.BaselineUsage, previousPromptTokens)
	}
}

func TestObserve_SessionIsNeverEdited(t *testing.T) {
	agent := newAutoLoop(t, unboundModel)
	agent.engine.Defaults.Observe, agent.request.CacheTTL = new(true), "1h"
	for requestIndex := range 40 {
		agent.appendReads(1, 8000)
		if agent.sendRequest(time.Second) != wire.ReasonObserved || len(agent.answer.Edits)+len(agent.events) > 0 || agent.answer.Branch.Breakpoints != nil {
			t.Fatalf("request %d: answer = %+v, expected reason observed without edits, events or breakpoints", requestIndex, agent.answer)
		}
		agent.engine.Defaults.Observe = new(requestIndex < 30)
	}
	if step := agent.outcomeStep; step.PredictedUsage.PromptTokens > step.Usage.PromptTokens/2 || *step.BaselineUsage != *step.Usage {
		t.Errorf("usage = %+v, baseline = %+v, predicted = %+v; expected an equal baseline and at most half the predicted tokens", step.Usage, step.BaselineUsage, step.PredictedUsage)
	}
}

func TestObserve_KeepsEditsOfExistingSession(t *testing.T) {
	agent := newAutoLoop(t, unboundModel)
	agent.runUntilRound()
	edits := agent.answer.Edits
	agent.engine.Defaults.Observe = new(true)
	if agent.runUntilRound() || agent.answer.Reason != wire.ReasonObserved || !reflect.DeepEqual(agent.answer.Edits, edits) || agent.answer.Branch.Breakpoints == nil {
		t.Errorf("answer = %+v, expected reason observed with the previous edits and breakpoints", agent.answer)
	}
}

func TestHoldout_AssignsFractionOfSessionsWithSubAgents(t *testing.T) {
	controlCount := 0
	for sessionIndex := range 1000 {
		parent, child := newAutoLoop(t, unboundModel), newAutoLoop(t, unboundModel)
		parent.poolContext.SessionID, parent.engine.Defaults.Holdout = fmt.Sprint("session-", sessionIndex), new(0.1)
		isControl := parent.sendRequest(0) == wire.ReasonControl
		if isControl {
			controlCount++
		}
		// The holdout has ended by the time the sub-agent starts.
		child.request.Branch.ParentSession, child.poolContext.LoadState = parent.poolContext.SessionID, func(string) (*pipeline.State, error) { return parent.state, nil }
		if isControl != (child.sendRequest(0) == wire.ReasonControl) || child.state.Group() != parent.state.Group() || child.state.RootSessionID() != parent.poolContext.SessionID {
			t.Fatalf("parent group = %q, sub-agent group = %q; expected the same group and root session", parent.state.Group(), child.state.Group())
		}
		if holdoutFractions := [2]float64{parent.outcomeStep.Entries[0].HoldoutFraction, child.outcomeStep.Entries[0].HoldoutFraction}; holdoutFractions != [2]float64{0.1, 0.1} {
			t.Fatalf("holdout fractions in the ledger = %v, expected 0.1 for both", holdoutFractions)
		}
	}
	if controlCount < 75 || controlCount > 125 {
		t.Errorf("control group has %d of 1000 sessions, expected 75 to 125", controlCount)
	}
}
