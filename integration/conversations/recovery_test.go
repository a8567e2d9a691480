package conversations

import (
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/testenv"
	"github.com/secateur/secateur/internal/wire"
)

// nonBindingThinkingModel is a model whose thinking blocks, according to the model table, are not bound to the history
// before them. The agent sends thinking blocks for this model.
const nonBindingThinkingModel = "claude-opus-4-8"

func isAlwaysBinding(string) bool { return true }

func TestRecovery_TwentyTurnsSucceedWithOneRetry(t *testing.T) {
	for name, testCase := range map[string]struct{ model, fault, mode string }{
		"rejects edits":          {nonBindingModel, faultRejectEdits, settings.ModeCacheTTL},
		"rejects edits, payback": {chatModel, faultRejectEdits, settings.ModePayback},
		"binds thinking":         {nonBindingThinkingModel, "", settings.ModeCacheTTL},
	} {
		t.Run(name, func(t *testing.T) {
			testFixture := newFixture(t, wire.Config{Mode: testCase.mode, KeepLastAssistants: new(3)})
			testFixture.provider.BindsThinking = isAlwaysBinding
			proxies := []*proxyInstance{testFixture.startProxy(), testFixture.startProxy()}
			testAgent, attemptCount, recoveries := testFixture.newAgent(testSessionID, testCase.model, "Do the task."), 0, ""
			var actual sendResult
			for turn := range 20 {
				testFixture.advanceClock(time.Hour)
				actual = testAgent.addReadCall("log").send(proxies[turn%2].url, testCase.fault)
				check.Equal(t, "status", actual.status, http.StatusOK)
				attemptCount, recoveries = attemptCount+len(actual.attemptBodies), recoveries+actual.recovery
			}
			check.Equal(t, "attempts", attemptCount, 21)
			check.Equal(t, "retries_total", proxies[0].sumCounter("retries_total")+proxies[1].sumCounter("retries_total"), 1)
			check.Equal(t, "recovery headers", recoveries, "original")
			check.Equal(t, "reason", actual.reason, "edits-refused")
			events := testFixture.readAuditEvents()
			if len(events) != 2 || events[1].Cause != wire.CauseRejected || events[1].Round != 1 || len(events[1].Results) != len(events[0].Results) {
				t.Errorf("audit events = %+v, expected a round and its full rollback with the cause rejected", events)
			}
			check.Equal(t, "models", testFixture.readSummary(testSessionID).RejectingModels, []string{testCase.model})
		})
	}
}

func TestRecovery_RejectedRoundFallsBackToLastAcceptedView(t *testing.T) {
	testFixture := newFixture(t, wire.Config{})
	testProxy := testFixture.startProxy()
	testAgent, roundResult := testFixture.startPrunedParent(testProxy, testSessionID, nonBindingThinkingModel)
	// Remove the thinking blocks: they predate the round, so a provider that starts to bind thinking would reject them.
	for i, message := range testAgent.messages {
		if _, remainder, hasThinking := strings.Cut(message, `},{"type":"tool_use"`); hasThinking {
			testAgent.messages[i] = `{"role":"assistant","content":[{"type":"tool_use"` + remainder
		}
	}
	testAgent.thinkingBlock = ""
	testFixture.provider.BindsThinking = isAlwaysBinding
	acceptedResult := testAgent.runSteps(testProxy.url, "log", 20)
	check.Equal(t, "edits", acceptedResult.countEdits(), roundResult.countEdits())
	testFixture.advanceClock(time.Hour)
	actual := testAgent.runSteps(testFixture.startProxy().url, "log", 1)
	check.Equal(t, "recovery", actual.recovery, "last-accepted")
	check.Equal(t, "changed messages", countChangedMessages(acceptedResult.view, actual.view), 0)
	nextResult := testAgent.runSteps(testProxy.url, "log", 1)
	check.Equal(t, "attempts", len(nextResult.attemptBodies), 1)
	check.Equal(t, "changed messages", countChangedMessages(acceptedResult.view, nextResult.view), 0)
}

func TestRecovery_CallerErrorRollsBackNothing(t *testing.T) {
	testFixture := newFixture(t, wire.Config{})
	testProxy := testFixture.startProxy()
	testAgent, roundResult := testFixture.startPrunedParent(testProxy, testSessionID, nonBindingModel)
	invalidAgent := testAgent.forkAt(81).addReadCall("log")
	invalidAgent.messages = invalidAgent.messages[:82] // a call without its result
	actual := invalidAgent.send(testProxy.url, "")
	check.Equal(t, "status", actual.status, http.StatusBadRequest)
	check.Equal(t, "attempts", len(actual.attemptBodies), 2)
	check.Equal(t, "attempts after a 529", len(testAgent.addReadCall("log").send(testProxy.url, faultOverloaded).attemptBodies), 1)
	check.Equal(t, "changed messages", countChangedMessages(roundResult.view, testAgent.mustSend(testProxy.url).view), 0)
	check.Equal(t, "events", len(testFixture.readAuditEvents()), 1)
	uneditedAgent := testFixture.newAgent("other", nonBindingModel, "Go.").addReadCall("log")
	uneditedAgent.messages = uneditedAgent.messages[:2]
	check.Equal(t, "attempts without edits", len(uneditedAgent.send(testProxy.url, "").attemptBodies), 1)
}

// addThinkingAfterRound opens a round under boundThinking skip, by sending no thinking before it, and then adds
// thinking blocks that are bound to the edited view.
func (f *fixture) addThinkingAfterRound(testAgent *agent, testProxy *proxyInstance) {
	for range 10 {
		testAgent.runSteps(testProxy.url, "log", 1)
		testAgent.thinkingBlock = ""
	}
	f.advanceClock(time.Hour)
	check.Equal(f.t, "reason", testAgent.runSteps(testProxy.url, "log", 1).reason, "pruned")
	testAgent.runSteps(testProxy.url, "log", 2)
	testProxy.waitForOutcomes()
}

func TestRecovery_DropsThinkingBoundToLostEdits(t *testing.T) {
	for name, loseEdits := range map[string]func(testFixture *fixture, testAgent *agent, testProxy *proxyInstance) (recoveryResult sendResult){
		"outage": func(testFixture *fixture, testAgent *agent, _ *proxyInstance) sendResult {
			testFixture.pool.RestartWorkers(0)
			restartedProxy := testFixture.startProxy()
			defer restartedProxy.waitForOutcomes()
			defer testFixture.pool.RestartWorkers(1)
			return testAgent.runSteps(restartedProxy.url, "log", 1)
		},
		"labelled sub-agent": func(_ *fixture, testAgent *agent, testProxy *proxyInstance) sendResult {
			testAgent.subAgentID = "a1"
			return testAgent.runSteps(testProxy.url, "log", 1)
		},
		"forget, then restore": func(testFixture *fixture, testAgent *agent, testProxy *proxyInstance) sendResult {
			testFixture.runCommand("forget", testSessionID)
			check.Equal(t, "status", testAgent.addReadCall("log").send(testProxy.url, "").status, http.StatusBadRequest)
			testFixture.runCommand("restore", testSessionID)
			return testAgent.mustSend(testProxy.url)
		},
	} {
		testFixture := newFixture(t, wire.Config{KeepLastAssistants: new(1)})
		testProxy, testAgent := testFixture.startProxy(), testFixture.newAgent(testSessionID, bindingModel, "Do the task.")
		testFixture.addThinkingAfterRound(testAgent, testProxy)
		check.Equal(t, name+": recovery", loseEdits(testFixture, testAgent, testProxy).recovery, "drop-block")
		nextResult := testAgent.runSteps(testProxy.url, "log", 1)
		check.Equal(t, name+": attempts", len(nextResult.attemptBodies), 1)
		check.Equal(t, name+": next request has drop_block", strings.Contains(string(nextResult.attemptBodies[0]), "drop_block"), true)
	}
}

func TestOutage_RejectedStaleViewDoesNotDisablePruning(t *testing.T) {
	testFixture := newFixture(t, wire.Config{BoundThinking: settings.ThinkingDrop})
	staleProxy := testFixture.startProxy()
	testAgent, _ := testFixture.startPrunedParent(staleProxy, testSessionID, chatModel)
	staleProxy.waitForOutcomes()
	testFixture.pool.RestartWorkers(0)
	check.Equal(t, "recovery", testAgent.addReadCall("log").send(staleProxy.url, faultRejectEdits).recovery, "original")
	testFixture.pool.RestartWorkers(1)
	staleProxy.waitForOutcomes()
	testFixture.advanceClock(time.Hour)
	check.Equal(t, "reason", testAgent.runSteps(staleProxy.url, "log", 1).reason, "pruned")
}

func TestRestore_AuditsEachRoundOnce(t *testing.T) {
	testFixture := newFixture(t, wire.Config{})
	testProxy := testFixture.startProxy()
	testAgent, _ := testFixture.startPrunedParent(testProxy, testSessionID, chatModel)
	for range 29 {
		testFixture.advanceClock(time.Hour)
		testAgent.runSteps(testProxy.url, "log", 1)
	}
	for i := range 40 {
		sideAgent := testAgent.forkAt(len(testAgent.messages)).addUserMessage("Aside.")
		sideAgent.toolName = fmt.Sprint("tool", i)
		sideAgent.mustSend(testProxy.url)
	}
	roundCount := len(testFixture.readAuditEvents())
	testFixture.runCommand("restore", testSessionID)
	check.Equal(t, "events", len(testFixture.readAuditEvents()), 2*roundCount)
}

func TestOverflow_OpensRound(t *testing.T) {
	for name, testCase := range map[string]struct {
		config                        wire.Config
		model                         string
		contextWindow, expectedStatus int
	}{
		"cache-ttl":        {wire.Config{}, nonBindingModel, 10_000, 200},
		"payback":          {wire.Config{Mode: settings.ModePayback, KeepLastAssistants: new(3)}, chatModel, 10_000, 200},
		"drop":             {wire.Config{BoundThinking: settings.ThinkingDrop}, bindingModel, 10_000, 200},
		"skip":             {wire.Config{}, bindingModel, 10_000, 400},
		"off":              {wire.Config{Mode: settings.ModeOff}, nonBindingModel, 10_000, 400},
		"frees too little": {wire.Config{}, nonBindingModel, 1000, 400},
	} {
		t.Run(name, func(t *testing.T) {
			testFixture := newFixture(t, testCase.config)
			testFixture.contextWindow = 1_000_000
			testProxy := testFixture.startProxy()
			testAgent := testFixture.newAgent(testSessionID, testCase.model, "Do the task.")
			testAgent.runSteps(testProxy.url, "log", 20)
			testFixture.provider.ContextWindow = testCase.contextWindow
			actual := testAgent.addReadCall("log").addUserMessage("Three steps are left.").send(testProxy.url, "")
			check.Equal(t, "status", actual.status, testCase.expectedStatus)
			if testCase.expectedStatus != http.StatusOK {
				check.Equal(t, "attempts", len(actual.attemptBodies), 1)
				check.Equal(t, actual.responseBody, strings.Contains(actual.responseBody, "prompt is too long"), true)
				check.Equal(t, "events", len(testFixture.readAuditEvents()), 0)
				check.Equal(t, "reason is bound-thinking", actual.reason == "bound-thinking", name == "skip")
				return
			}
			check.Equal(t, "recovery", actual.recovery, "overflow")
			check.Equal(t, "audit event has IsOverflow", testFixture.readAuditEvents()[0].IsOverflow, true)
			testAgent.messages = testAgent.messages[:len(testAgent.messages)-1] // remove the transient user message
			nextResult := testAgent.runSteps(testProxy.url, "log", 1)
			check.Equal(t, "attempts", len(nextResult.attemptBodies), 1)
			check.Equal(t, "changed messages", countChangedMessages(actual.view[:len(actual.view)-1], nextResult.view), 0)
		})
	}
}

func TestRestore_RemovesEditsFromAllBranches(t *testing.T) {
	testFixture := newFixture(t, wire.Config{BoundThinking: settings.ThinkingDrop})
	testProxy := testFixture.startProxy()
	testAgent, _ := testFixture.startPrunedParent(testProxy, testSessionID, bindingModel)
	fork := testAgent.forkAt(41).addUserMessage("Try again.")
	fork.mustSend(testProxy.url)
	testAgent.runSteps(testProxy.url, "log", 2)
	stdout, stderr, exitCode := testenv.Run(t, "secateur", "restore", testSessionID, "--nats-url", testFixture.pool.URL())
	if exitCode != 0 || !strings.Contains(stdout, "1 round ") || !strings.Contains(stderr, "invalidates the prompt cache") || !strings.Contains(stderr, "overflow") {
		t.Fatalf("restore: exit code %d, expected 0 with one round and the cache and overflow warnings: %s%s", exitCode, stdout, stderr)
	}
	for _, conversation := range []*agent{testAgent, fork, testAgent} {
		testFixture.advanceClock(time.Hour)
		actual := conversation.runSteps(testProxy.url, "log", 1)
		check.Equal(t, "reason", actual.reason, "restored")
		check.Equal(t, "edits", actual.countEdits(), 0)
		check.Equal(t, "attempts", len(actual.attemptBodies), 1)
	}
	check.Equal(t, "cause", testFixture.readAuditEvents()[1].Cause, wire.CauseRestored)
	if _, stderr, exitCode = testenv.Run(t, "replayer", "--verify", "--nats-url", testFixture.pool.URL()); exitCode != 0 {
		t.Errorf("replayer --verify failed, expected exit code 0: %s", stderr)
	}
	_, stderr, _ = testenv.Run(t, "secateur", "restore", "nobody", "--nats-url", testFixture.pool.URL())
	check.Equal(t, stderr, strings.Contains(stderr, "unknown"), true)
}

func TestServerSide_MergesWithCallerEdits(t *testing.T) {
	testFixture := newFixture(t, wire.Config{Side: settings.SideServer})
	testAgent := testFixture.newAgent(testSessionID, bindingModel, "Do the task.")
	testAgent.extraMembers = `"context_management":{"edits":[{"type":"clear_thinking_20251015","keep":"all"}]},`
	actual := testAgent.runSteps(testFixture.startProxy().url, "log", 1)
	check.Equal(t, "reason", actual.reason, "server-route")
	check.Equal(t, "attempts", len(actual.attemptBodies), 1)
	check.Equal(t, "edits are merged", strings.Contains(string(actual.attemptBodies[0]), `"keep":"all"},{"type":"clear_tool_uses_20250919"`), true)
}
