package pipeline_test

import (
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/wire"
)

func TestStaleRequest_DelayedCopyIsRejected(t *testing.T) {
	for name, testCase := range map[string]struct {
		wasServed         bool
		laterRequestCount int
	}{
		"the duplicate was served":           {true, 1},
		"the duplicate is no longer tracked": {true, 20},
		"the gateway timed out":              {false, 20},
	} {
		agent := newAutoLoop(t, unboundModel)
		agent.runUntilRound()
		agent.request.Epoch, agent.request.Revision = agent.state.Epoch(), new(agent.state.Revision())
		agent.appendReads(1, 8000)
		staleRequest := agent.request
		staleRequest.TimestampMs, staleRequest.ID, staleRequest.Messages = staleRequest.TimestampMs+1, "never served", agent.history
		if testCase.wasServed {
			agent.sendRequest(time.Second)
			staleRequest = agent.request
		}
		for range testCase.laterRequestCount {
			agent.request.Revision = new(agent.state.Revision())
			agent.appendReads(1, 8000)
			agent.sendRequest(time.Second)
		}
		_, err := agent.engine.DecideRequest(agent.state, &staleRequest, 0, staleRequest.TimestampMs)
		rejection, _ := errors.AsType[*wire.Error](err)
		if rejection == nil || rejection.Code != wire.CodeBaseMismatch {
			t.Fatalf("%s: DecideRequest error = %v, expected a base mismatch", name, err)
		}
		// A live caller, such as a gateway with a slow clock, retries the request after another gateway's request.
		agent.appendReads(1, 8000)
		agent.sendRequest(time.Second)
		staleRequest.Revision = &rejection.Known.Revision
		_, err = agent.engine.DecideRequest(agent.state, &staleRequest, 0, staleRequest.TimestampMs)
		check.NoError(t, err)
	}
}

func TestStaleRequest_ExcludesPagesAndWorkerTimestamps(t *testing.T) {
	for name, testCase := range map[string]struct{ isPage, usesWorkerClock bool }{
		"a page": {isPage: true},
		"a request older than the worker's timestamps": {usesWorkerClock: true},
	} {
		agent := newAutoLoop(t, unboundModel)
		agent.runUntilRound()
		agent.appendReads(1, 8000)
		delayedRequest := agent.request
		delayedRequest.Epoch, delayedRequest.Revision, delayedRequest.ID, delayedRequest.Messages, delayedRequest.HasMore = agent.state.Epoch(), new(agent.state.Revision()), "slow", agent.history, testCase.isPage
		delayedRequest.IncludeView = false
		for i := range 20 {
			agent.appendReads(1, 8000)
			concurrentRequest, nowMs := agent.request, delayedRequest.TimestampMs+int64(i+1)
			concurrentRequest.ID, concurrentRequest.TimestampMs, concurrentRequest.Messages = fmt.Sprint("other ", i), nowMs, agent.history
			if testCase.usesWorkerClock {
				concurrentRequest.TimestampMs = 0
			}
			agent.commitStep(agent.engine.DecideRequest(agent.state, &concurrentRequest, 0, nowMs))
		}
		if _, err := agent.engine.DecideRequest(agent.state, &delayedRequest, 0, delayedRequest.TimestampMs+30); err != nil {
			t.Errorf("%s: DecideRequest error = %v, expected nil", name, err)
		}
	}
}

func TestOutcome_OfLostRevisionRollsBackNoLaterRound(t *testing.T) {
	for offsetFromRoundMs, expectedRollbackCount := range map[int64]int{-1: 0, 1: 1} {
		agent := newAutoLoop(t, unboundModel)
		check.Equal(t, "round ran", agent.runUntilRound(), true)
		uneditedOutcome := &wire.Outcome{
			ID: "not in the log", Success: new(true), Revision: agent.state.Revision(), StartedAtMs: agent.request.TimestampMs + offsetFromRoundMs,
			Branch: &wire.BranchOutcome{ID: agent.answer.Branch.ID},
		}
		check.Equal(t, "rollback count", len(agent.commitStep(agent.engine.DecideOutcome(agent.state, uneditedOutcome, agent.request.TimestampMs+2)).Events), expectedRollbackCount)
	}
}
