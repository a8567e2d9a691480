package pipeline_test

import (
	"cmp"
	"slices"
	"testing"
	"time"

	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/wire"
)

func simulateCacheMiss(outcome *wire.Outcome) {
	outcome.Usage.CacheReadTokens, outcome.Usage.CacheWriteTokens = 0, outcome.Usage.PromptTokens
}

func simulateLongTTLWrite(outcome *wire.Outcome) {
	outcome.Usage.LongWriteTokens = new(outcome.Usage.CacheWriteTokens)
}

func TestBreaker_CacheMissFailsServerClearingOnlyOnSameBranch(t *testing.T) {
	for shouldFork, expectedDisabledCount := range map[bool]int{false: 1, true: 0} {
		agent := newAutoLoop(t, boundModel)
		agent.runUntilRound()
		if shouldFork {
			agent.history = append(slices.Clip(agent.history[:len(agent.history)-1]), buildUserMessage(buildLongText("instead")))
		}
		agent.appendReads(1, 8000)
		agent.modifyOutcome = simulateCacheMiss
		agent.sendRequest(time.Second)
		check.Equal(t, "request forks and inherits server clearing", agent.answer.Branch.ID != 0 && agent.answer.Branch.ServerClearing != nil, shouldFork)
		check.Equal(t, "disabled capability count", len(agent.state.Summarize().DisabledCapabilities), expectedDisabledCount)
	}
}

func TestBreaker_CachedViewSetsNoReadThreshold(t *testing.T) {
	agent := newAutoLoop(t, unboundModel)
	var firstViewTokens int64
	agent.modifyOutcome = func(outcome *wire.Outcome) {
		if agent.answer.Reason == wire.ReasonPruned {
			firstViewTokens = cmp.Or(firstViewTokens, outcome.Usage.PromptTokens)
			outcome.Usage.CacheReadTokens, outcome.Usage.CacheWriteTokens = firstViewTokens, outcome.Usage.PromptTokens-firstViewTokens
		}
	}
	check.Equal(t, "first round ran", agent.runUntilRound(), true)
	check.Equal(t, "second round ran", agent.runUntilRound(), true)
	check.Equal(t, "disabled capability count", len(agent.state.Summarize().DisabledCapabilities), 0)
}

func TestBreaker_CachedBoundarySetsNoReadThreshold(t *testing.T) {
	agent := newAutoLoop(t, unboundModel)
	var boundaryTokens int64
	agent.modifyOutcome = func(outcome *wire.Outcome) {
		if breakpointIndexes := agent.answer.Branch.Breakpoints.At; agent.answer.Reason == wire.ReasonPruned {
			boundaryTokens = cmp.Or(boundaryTokens, outcome.Usage.PromptTokens-int64(len(slices.Concat(agent.view[breakpointIndexes[len(breakpointIndexes)-1]+1:]...)))*10/29)
			outcome.Usage.CacheReadTokens, outcome.Usage.CacheWriteTokens = boundaryTokens, outcome.Usage.PromptTokens-boundaryTokens
		}
	}
	check.Equal(t, "first round ran", agent.runUntilRound(), true)
	check.Equal(t, "second round ran", agent.runUntilRound(), true)
	check.Equal(t, "disabled capability count", len(agent.state.Summarize().DisabledCapabilities), 0)
}

func TestBreaker_LongWriteFailsOnlyIfShortTTLWasRequested(t *testing.T) {
	agent := newAutoLoop(t, unboundModel)
	agent.request.CacheTTL, agent.modifyOutcome, agent.history = "1h", simulateLongTTLWrite, [][]byte{buildUserMessage("go")}
	agent.sendRequest(0)
	agent.history = append(agent.history, buildUserMessage(buildLongText("and")))
	agent.sendRequest(time.Second)
	check.Equal(t, "disabled capability count before any reply", len(agent.state.Summarize().DisabledCapabilities), 0)

	agent.appendReads(1, 8000)
	backfillRequest := agent.request
	backfillRequest.TimestampMs, backfillRequest.ID, backfillRequest.Messages, backfillRequest.Branch = backfillRequest.TimestampMs+1, "degraded", agent.history, &wire.BranchRequest{IsBackfill: true, Capabilities: backfillRequest.Branch.Capabilities}
	backfillRequest.Outcome = &wire.Outcome{Success: new(true), Branch: &wire.BranchOutcome{IsComplete: true}, Usage: &wire.Usage{PromptTokens: 20_000, CacheWriteTokens: 20_000}}
	simulateLongTTLWrite(backfillRequest.Outcome)
	agent.modifyOutcome = func(*wire.Outcome) {}
	agent.sendRequest(0)
	agent.commitStep(agent.engine.DecideRequest(agent.state, &backfillRequest, 0, backfillRequest.TimestampMs))
	check.Equal(t, "disabled capability count after a backfill", len(agent.state.Summarize().DisabledCapabilities), 0)

	agent.appendReads(1, 8000)
	agent.modifyOutcome = simulateLongTTLWrite
	agent.sendRequest(time.Second)
	check.Equal(t, "disabled capability count", len(agent.state.Summarize().DisabledCapabilities), 1)
}
