package conversations

import (
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/secateur/secateur/client"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/testenv"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/pipeline"
)

const testSessionID = "30425a6a-9503-4f34-8963-ba541d8138bd"

// startPrunedParent runs a conversation of 40 steps whose last request opens a round with 37 edits. It returns the
// agent and that request's result.
func (f *fixture) startPrunedParent(testProxy *proxyInstance, id, model string) (*agent, sendResult) {
	f.t.Helper()
	parent := f.newAgent(id, model, "Do the task.")
	parent.runSteps(testProxy.url, "log", 39)
	f.advanceClock(time.Hour)
	roundResult := parent.runSteps(testProxy.url, "log", 1)
	if roundResult.reason != "pruned" || roundResult.countEdits() != 37 {
		f.t.Fatalf("last request has reason %q and %d edits, expected pruned and 37", roundResult.reason, roundResult.countEdits())
	}
	return parent, roundResult
}

func (f *fixture) readSummary(id string) pipeline.Summary {
	f.t.Helper()
	return testenv.DecodeJSONLines[pipeline.Summary](f.t, f.runCommand("session", id, "--json"))[0]
}

func TestBranches_ParentKeepsEditsAfterOtherConversations(t *testing.T) {
	testFixture := newFixture(t, wire.Config{})
	firstProxy, secondProxy := testFixture.startProxy(), testFixture.startProxy()
	for name, testCase := range map[string]struct {
		deriveAgent       func(*agent) *agent
		expectedEditCount int
	}{
		"fork with a user message": {func(parent *agent) *agent { return parent.forkAt(21).addUserMessage("Try again.") }, 7},
		"fork with a step":         {func(parent *agent) *agent { return parent.forkAt(21).addReadCall("other") }, 8},
		"old retry":                {func(parent *agent) *agent { return parent.forkAt(71) }, 32},
		"sub-agent": {func(parent *agent) *agent {
			return parent.forkAt(81).addUserMessage("You search.").addReadCall("a").addReadCall("b")
		}, 37},
		"unrelated conversation": {func(parent *agent) *agent {
			return testFixture.newAgent(parent.sessionID, parent.model, "Search.").addReadCall("a")
		}, 0},
		"unrelated conversation with the same suffix": {func(parent *agent) *agent {
			unrelatedAgent := testFixture.newAgent(parent.sessionID, parent.model, "Search.")
			for i := range 38 {
				unrelatedAgent.addReadCall(fmt.Sprint("other", i))
			}
			unrelatedAgent.messages = append(unrelatedAgent.messages, parent.messages[77:]...)
			return unrelatedAgent.addReadCall("next")
		}, 0},
		"second run": {func(parent *agent) *agent { return parent.forkAt(3) }, 0},
		"sub-agent with the recent steps": {func(parent *agent) *agent {
			subAgent := testFixture.newAgent(parent.sessionID, parent.model, "You search.")
			subAgent.messages = append(subAgent.messages, parent.messages[17:]...)
			return subAgent.addReadCall("a")
		}, 29},
		"sub-agent with a sliding window": {func(parent *agent) *agent {
			subAgent := parent.forkAt(81).addUserMessage("You search.")
			for i := range 25 {
				subAgent.runSteps(secondProxy.url, fmt.Sprint("sub", i), 1)
				subAgent.messages = append(subAgent.messages[:1], subAgent.messages[3:]...)
			}
			return subAgent.addReadCall("a")
		}, 12},
		"compaction": {func(parent *agent) *agent {
			compactedAgent := testFixture.newAgent(parent.sessionID, parent.model, "A summary.")
			compactedAgent.messages = append(compactedAgent.messages, parent.messages[61:]...)
			return compactedAgent
		}, 7},
	} {
		parent, roundResult := testFixture.startPrunedParent(firstProxy, name, nonBindingModel)
		check.Equal(t, name+": edit count", testCase.deriveAgent(parent).mustSend(secondProxy.url).countEdits(), testCase.expectedEditCount)
		nextResult := parent.runSteps(firstProxy.url, "log", 1)
		check.Equal(t, name+": reason", nextResult.reason, "warm")
		check.Equal(t, name+": changed messages", countChangedMessages(roundResult.view, nextResult.view), 0)
	}
}

func TestBranchEviction_ParentSurvivesManySubAgents(t *testing.T) {
	testFixture := newFixture(t, wire.Config{})
	testProxy := testFixture.startProxy()
	parent, roundResult := testFixture.startPrunedParent(testProxy, testSessionID, chatModel)
	for i := range 100 {
		testFixture.advanceClock(time.Second)
		subAgent := testFixture.newAgent(parent.sessionID, parent.model, fmt.Sprint("Task ", i))
		if i%2 == 0 {
			subAgent = parent.forkAt(41).addUserMessage(fmt.Sprint("Task ", i))
		}
		subAgent.runSteps(testProxy.url, "part", 1)
	}
	check.Equal(t, "changed messages", countChangedMessages(roundResult.view, parent.runSteps(testProxy.url, "log", 1).view), 0)
	if branchCount := len(testFixture.readSummary(testSessionID).Branches); branchCount < 3 || branchCount > 64 {
		t.Errorf("branch count = %d, expected 3 to 64", branchCount)
	}
}

func TestBranchEviction_ParentSurvivesSubAgentThatAlwaysForks(t *testing.T) {
	testFixture := newFixture(t, wire.Config{})
	testProxy := testFixture.startProxy()
	testFixture.newAgent(testSessionID, chatModel, "A title, please.").mustSend(testProxy.url) // occupies the trunk, which is never evicted
	parent, roundResult := testFixture.startPrunedParent(testProxy, testSessionID, chatModel)
	subAgent := testFixture.newAgent(parent.sessionID, parent.model, "Search.")
	for i := range 45 {
		testFixture.advanceClock(time.Hour)
		subAgent.addReadCall(fmt.Sprint("sub", i)).addUserMessage(fmt.Sprint("Steps left: ", 45-i)).mustSend(testProxy.url)
		subAgent.messages = subAgent.messages[:len(subAgent.messages)-1]
	}
	testFixture.advanceClock(-45 * time.Hour)
	check.Equal(t, "changed messages", countChangedMessages(roundResult.view, parent.runSteps(testProxy.url, "log", 1).view), 0)
}

func TestBranches_WaitingParentDoesNotMatchForkWithSameCall(t *testing.T) {
	testFixture := newFixture(t, wire.Config{})
	testProxy := testFixture.startProxy()
	parent := testFixture.newAgent(testSessionID, chatModel, "Do the task.")
	previousResult := parent.runSteps(testProxy.url, "log", 39)
	forkIndex := len(parent.messages)
	parent.forkAt(forkIndex).addUserMessage("You are the sub-agent.").mustSend(testProxy.url)
	fork := parent.forkAt(forkIndex).addReadCall("status")
	fork.mustSend(testProxy.url)
	testFixture.advanceClock(time.Hour)
	check.Equal(t, "the fork's reason", fork.runSteps(testProxy.url, "log", 1).reason, "pruned")

	parent.addReadCall("status")
	parent.messages[forkIndex+1] = strings.ReplaceAll(parent.messages[forkIndex+1], "a line", "other text")
	if resumedResult := parent.mustSend(testProxy.url); resumedResult.reason != "pruned" && countChangedMessages(previousResult.view, resumedResult.view) > 0 {
		t.Errorf("%d messages changed with reason %q, expected none without a round", countChangedMessages(previousResult.view, resumedResult.view), resumedResult.reason)
	}
}

func TestBranches_SubAgentsDoNotInheritRejectedEdits(t *testing.T) {
	testFixture := newFixture(t, wire.Config{})
	testProxy := testFixture.startProxy()
	parent, _ := testFixture.startPrunedParent(testProxy, testSessionID, chatModel)
	recoveryResult := parent.addReadCall("next").send(testProxy.url, faultRejectEdits)
	check.Equal(t, "status and edits", []int{recoveryResult.status, recoveryResult.countEdits()}, []int{http.StatusOK, 0})
	for _, name := range []string{"first", "second"} {
		check.Equal(t, "edits of the "+name, parent.forkAt(len(parent.messages)).addUserMessage("You are the "+name+" sub-agent.").mustSend(testProxy.url).countEdits(), 0)
	}
	check.Equal(t, "edits of the parent", parent.runSteps(testProxy.url, "log", 1).countEdits(), 0)
}

func TestForget_ListsRemainingSubAgentSessions(t *testing.T) {
	testFixture := newFixture(t, wire.Config{})
	testProxy := testFixture.startProxy()
	parent := testFixture.newAgent(testSessionID, nonBindingModel, "Do the task.")
	parent.runSteps(testProxy.url, "log", 1)
	parent.subAgentID = "a1"
	parent.runSteps(testProxy.url, "log", 1)
	testProxy.waitForOutcomes()
	_, stderr, exitCode := testenv.Run(t, "secateur", "forget", testSessionID, "--nats-url", testFixture.pool.URL())
	check.Equal(t, stderr, exitCode == 0 && strings.Contains(stderr, testSessionID+"+a1"), true)
}

func TestBranches_RewrittenHistoryKeepsItsBranch(t *testing.T) {
	testFixture := newFixture(t, wire.Config{})
	testProxy := testFixture.startProxy()
	for name, rewrite := range map[string]func(parent *agent, stepIndex int){
		"first message": func(parent *agent, stepIndex int) {
			parent.messages[0] = testFixture.newAgent("", "", fmt.Sprint("It is ", stepIndex)).messages[0]
		},
		"window": func(parent *agent, _ int) { parent.messages = append(parent.messages[:1], parent.messages[3:]...) },
	} {
		parent, lastResult := testFixture.startPrunedParent(testProxy, name, nonBindingModel)
		for stepIndex := range 5 {
			rewrite(parent, stepIndex)
			lastResult = parent.runSteps(testProxy.url, fmt.Sprint("more", stepIndex), 1)
		}
		check.Equal(t, name+": edits", lastResult.countEdits(), map[string]int{"first message": 37, "window": 32}[name])
		// The first window shift leaves a copy of the branch, in case the request came from a sub-agent.
		summary := testFixture.readSummary(lastResult.sessionID)
		check.Equal(t, name+": branches", len(summary.Branches), map[string]int{"first message": 1, "window": 2}[name])
		check.Equal(t, name+": branch in use", summary.BranchID, 0)
	}
}

func TestBranches_DuplicateConversationsGetOneRoundEach(t *testing.T) {
	for _, id := range []string{"", testSessionID} {
		testFixture := newFixture(t, wire.Config{})
		proxies := []*proxyInstance{testFixture.startProxy(), testFixture.startProxy()}
		duplicateAgents := []*agent{testFixture.newAgent(id, chatModel, "Do the task.").addReadCall("same"), testFixture.newAgent(id, chatModel, "Do the task.").addReadCall("same")}
		roundCount, views := 0, make([][]string, 2)
		for stepIndex := range 15 {
			if stepIndex == 10 {
				testFixture.advanceClock(time.Hour)
			}
			for i, duplicateAgent := range duplicateAgents {
				actual := duplicateAgent.runSteps(proxies[(stepIndex+i)%2].url, fmt.Sprint("run", i), 1)
				if actual.reason == "pruned" {
					roundCount++
				} else {
					check.Equal(t, "changed messages", countChangedMessages(views[i], actual.view), 0)
				}
				views[i] = actual.view
			}
		}
		check.Equal(t, "rounds", roundCount, 2)
		for i, event := range testFixture.readAuditEvents() {
			check.Equal(t, "the round's number", event.Round, uint64(i+1))
		}
	}
}

func TestBranches_RequestWithoutToolsGetsEdits(t *testing.T) {
	testFixture := newFixture(t, wire.Config{})
	testProxy := testFixture.startProxy()
	parent, roundResult := testFixture.startPrunedParent(testProxy, testSessionID, nonBindingModel)
	summaryAgent := parent.forkAt(81).addUserMessage("Summarize.")
	summaryAgent.toolName = ""
	actual := summaryAgent.mustSend(testProxy.url)
	check.Equal(t, "reason", actual.reason, "no-tools")
	check.Equal(t, "changed messages", countChangedMessages(roundResult.view, actual.view), 0)
}

func TestForget_RemovesSessionWithoutID(t *testing.T) {
	testFixture := newFixture(t, wire.Config{})
	testProxy := testFixture.startProxy()
	testAgent := testFixture.newAgent("", nonBindingModel, "A private matter.")
	check.Equal(t, "reason", testAgent.mustSend(testProxy.url).reason, "no-results")
	lastResult := testAgent.runSteps(testProxy.url, "log", 2)
	testProxy.waitForOutcomes()
	testFixture.runCommand("forget", lastResult.sessionID)
	check.Equal(t, "sessions", testFixture.runCommand("sessions"), "")
}

func TestOutage_AcceptedUnprunedViewIsKept(t *testing.T) {
	testFixture := newFixture(t, wire.Config{})
	originalProxy := testFixture.startProxy()
	parent, _ := testFixture.startPrunedParent(originalProxy, testSessionID, nonBindingModel)
	originalProxy.waitForOutcomes()
	testFixture.pool.RestartWorkers(0)
	restartedProxy := testFixture.startProxy()
	unprunedResult := parent.runSteps(restartedProxy.url, "log", 2)
	check.Equal(t, "edits in the outage", unprunedResult.countEdits(), 0)
	testFixture.pool.RestartWorkers(1)
	// The proxy backfills on a timer, without a further request.
	testenv.WaitUntil(t, "the pool has recorded both backfilled requests", func() bool { return testFixture.readSummary(testSessionID).MessageCount == len(parent.messages) })
	for _, testProxy := range []*proxyInstance{originalProxy, restartedProxy} {
		nextResult := parent.runSteps(testProxy.url, "log", 1)
		check.Equal(t, "reason", nextResult.reason, "warm")
		check.Equal(t, "edits", nextResult.countEdits(), 0)
	}
	check.Equal(t, "cause", testFixture.readAuditEvents()[1].Cause, wire.CauseOutage)
	testFixture.advanceClock(time.Hour)
	check.Equal(t, "edits of the next round", parent.runSteps(originalProxy.url, "log", 1).countEdits(), 42)
}

func TestCacheClock_RequestWithLostOutcomeCountsAsWarm(t *testing.T) {
	testFixture := newFixture(t, wire.Config{})
	testProxy := testFixture.startProxy()
	testAgent := testFixture.newAgent(testSessionID, nonBindingModel, "Do the task.")
	testAgent.runSteps(testProxy.url, "log", 20)
	testFixture.advanceClock(4 * time.Minute)
	disconnectedProxy := testFixture.startProxy()
	testFixture.setNextRequestHook(disconnectedProxy.disconnect)
	testAgent.runSteps(disconnectedProxy.url, "log", 1)
	testFixture.advanceClock(2 * time.Minute)
	check.Equal(t, "reason", testAgent.mustSend(testProxy.url).reason, "warm")
}

func TestCharsRemovedMetric_CountsEveryRequest(t *testing.T) {
	testFixture := newFixture(t, wire.Config{})
	testProxy := testFixture.startProxy()
	parent, _ := testFixture.startPrunedParent(testProxy, testSessionID, nonBindingModel)
	event := testFixture.readAuditEvents()[0]
	parent.runSteps(testProxy.url, "log", 2)
	check.Equal(t, "characters", testProxy.sumCounter("chars_removed_total"), float64(3*(event.CharsBefore-event.CharsAfter)))
}

func TestCommands_ShowBranches(t *testing.T) {
	testFixture := newFixture(t, wire.Config{})
	testProxy := testFixture.startProxy()
	parent, _ := testFixture.startPrunedParent(testProxy, testSessionID, chatModel)
	parent.forkAt(21).addUserMessage("Try again.").mustSend(testProxy.url)
	if output := testFixture.runCommand("session", testSessionID); !strings.Contains(output, "Branches: 2") || !strings.Contains(output, "Replacements: 37") {
		t.Errorf("session output lacks the expected 2 branches and 37 replacements:\n%s", output)
	}
	check.Equal(t, "the parent's messages", strings.Count(testFixture.runCommand("export", testSessionID), "\n"), 81)
	check.Equal(t, "the fork's messages", strings.Count(testFixture.runCommand("export", testSessionID, "--branch", "1"), "\n"), 22)
	_, stderr, _ := testenv.Run(t, "secateur", "export", testSessionID, "--branch", "7", "--nats-url", testFixture.pool.URL())
	check.Equal(t, stderr, strings.Contains(stderr, "has no branch 7"), true)
}

func TestBranches_LongHistoryIsMatchedInPages(t *testing.T) {
	testFixture := newFixture(t, wire.Config{})
	testProxy := testFixture.startProxy()
	testAgent := testFixture.newAgent(testSessionID, chatModel, "Do the task.")
	for i := range 1000 {
		testAgent.addReadCall(fmt.Sprint("log", i))
	}
	testAgent.mustSend(testProxy.url)
	testFixture.advanceClock(time.Hour)
	roundResult := testAgent.runSteps(testProxy.url, "last", 1)
	testAgent.messages[0] = testFixture.newAgent("", "", "Do it today.").messages[0]
	nextResult := testAgent.runSteps(testFixture.startProxy().url, "last", 1)
	check.Equal(t, "status", nextResult.status, http.StatusOK)
	check.Equal(t, "changed messages", countChangedMessages(roundResult.view, nextResult.view), 1)
	check.Equal(t, "branches", len(testFixture.readSummary(testSessionID).Branches), 1)
}

func TestOutage_SecondRunIsUneditedAndForksKeepViews(t *testing.T) {
	testFixture := newFixture(t, wire.Config{})
	testProxy := testFixture.startProxy()
	parent, _ := testFixture.startPrunedParent(testProxy, "", chatModel)
	testProxy.waitForOutcomes()
	testFixture.pool.RestartWorkers(0)
	check.Equal(t, "edits of the second run", parent.forkAt(3).mustSend(testProxy.url).countEdits(), 0)
	// A conversation that diverges before the round may be a waiting parent that never received the round's edits.
	waitingAgent, fork := parent.forkAt(21).addReadCall("other"), parent.forkAt(len(parent.messages)).addUserMessage("Try another way.")
	outageResults := []sendResult{waitingAgent.mustSend(testProxy.url), fork.mustSend(testProxy.url)}
	check.Equal(t, "edits before the round, and after it", []int{outageResults[0].countEdits(), outageResults[1].countEdits()}, []int{0, 37})
	testFixture.pool.RestartWorkers(1)
	testProxy.waitForOutcomes()
	for i, conversation := range []*agent{waitingAgent, fork} {
		check.Equal(t, "changed messages", countChangedMessages(outageResults[i].view, conversation.runSteps(testProxy.url, "log", 1).view), 0)
	}
}

func TestOutage_BacklogEvictsNoEdits(t *testing.T) {
	testFixture := newFixture(t, wire.Config{})
	poolClient := client.New(testFixture.pool.Connect(), client.Options{Deadline: time.Minute, MaxMemory: 512 << 10})
	projectAndCountEdits := func(testAgent *agent) int {
		request := client.Request{Session: testAgent.sessionID, Format: wire.FormatOpenAIChat, At: testFixture.now(), Config: &testFixture.config, ContextWindow: testFixture.contextWindow, Branches: &client.Branches{}}
		for _, message := range testAgent.messages {
			request.Messages = append(request.Messages, []byte(strings.ReplaceAll(message, "MARK", "")))
		}
		view := poolClient.Project(t.Context(), request)
		check.NoError(t, poolClient.Report(t.Context(), view, client.Outcome{Success: true}))
		return len(maps.Collect(view.Edited()))
	}
	var agents []*agent
	for i := range 10 {
		testAgent := testFixture.newAgent(fmt.Sprint("s", i), chatModel, "Go.")
		for range 40 {
			testAgent.addReadCall("log")
		}
		projectAndCountEdits(testAgent)
		testFixture.advanceClock(time.Hour)
		projectAndCountEdits(testAgent)
		agents = append(agents, testAgent)
	}
	testFixture.pool.RestartWorkers(0)
	for _, testAgent := range slices.Repeat(agents, 2) {
		check.Equal(t, "edits", projectAndCountEdits(testAgent.addReadCall("more")), 37)
	}
}

func TestOutage_ParentKeepsRoundAfterSubAgent(t *testing.T) {
	testFixture := newFixture(t, wire.Config{})
	testProxy := testFixture.startProxy()
	parent := testFixture.newAgent("team", nonBindingModel, "Do the task.")
	parent.runSteps(testProxy.url, "file", 12)
	testFixture.advanceClock(time.Hour)
	roundResult := parent.runSteps(testProxy.url, "file", 1)
	check.Equal(t, "reason", roundResult.reason, "pruned")
	subAgent := parent.forkAt(len(parent.messages)).addUserMessage("You are the sub-agent.")
	subAgent.mustSend(testProxy.url)
	subAgent.runSteps(testProxy.url, "other", 1)
	testProxy.waitForOutcomes()
	testProxy.disconnect()
	actual := parent.runSteps(testProxy.url, "file", 1)
	check.Equal(t, "reason", actual.reason, "degraded")
	check.Equal(t, "changed messages", countChangedMessages(roundResult.view, actual.view), 0)
}

func TestDegradedMetric_CountsRejectedRequest(t *testing.T) {
	testFixture := newFixture(t, wire.Config{})
	testProxy := testFixture.startProxy()
	testAgent := testFixture.newAgent("team", nonBindingModel, "Do the task.")
	testAgent.runSteps(testProxy.url, "file", 12)
	testFixture.advanceClock(time.Hour)
	testAgent.runSteps(testProxy.url, "file", 1)
	testProxy.waitForOutcomes()
	testProxy.disconnect()
	actual := testAgent.addReadCall("next").send(testProxy.url, faultRejectEdits)
	check.Equal(t, "recovery and reason", actual.recovery+" "+actual.reason, "original degraded")
	testenv.WaitUntil(t, "degraded_total is 1", func() bool { return testProxy.sumCounter("degraded_total") == 1 })
}

func TestRetry_GetsOriginalViewWhileCached(t *testing.T) {
	for delay, expectedEditCount := range map[time.Duration]int{time.Second: 0, time.Hour: 13} {
		testFixture := newFixture(t, wire.Config{})
		testFixture.contextWindow = 1_000_000
		testProxy := testFixture.startProxy()
		testAgent := testFixture.newAgent(testSessionID, nonBindingModel, "Do the task.")
		testAgent.runSteps(testProxy.url, "log", 20)
		testFixture.provider.ContextWindow = 10_000
		roundResult := testAgent.runSteps(testProxy.url, "log", 1)
		check.Equal(t, "recovery", roundResult.recovery, "overflow")
		testFixture.provider.ContextWindow = 0
		testFixture.advanceClock(delay)
		check.Equal(t, fmt.Sprint("the retry's edits after ", delay), testAgent.forkAt(33).mustSend(testProxy.url).countEdits(), expectedEditCount)
		check.Equal(t, "changed messages", countChangedMessages(roundResult.view, testAgent.runSteps(testProxy.url, "log", 1).view), 0)
	}
}

func TestRetry_FirstRequestOfBranchGetsOriginalView(t *testing.T) {
	testFixture := newFixture(t, wire.Config{})
	testFixture.contextWindow = 1_000_000
	testProxy := testFixture.startProxy()
	testAgent := testFixture.newAgent(testSessionID, nonBindingModel, "A summary.")
	for range 20 {
		testAgent.addReadCall("log")
	}
	testAgent.mustSend(testProxy.url)
	testFixture.provider.ContextWindow = 10_000
	check.Equal(t, "recovery", testAgent.forkAt(41).addUserMessage("You search.").addReadCall("a").mustSend(testProxy.url).recovery, "overflow")
	testFixture.provider.ContextWindow = 0
	check.Equal(t, "edits", testAgent.mustSend(testProxy.url).countEdits(), 0)
}

func TestOutage_ForkKeepsEditsOfItsHistory(t *testing.T) {
	testFixture := newFixture(t, wire.Config{KeepLastAssistants: new(1)})
	testProxy := testFixture.startProxy()
	testAgent := testFixture.newAgent(testSessionID, chatModel, "Do the task.")
	testAgent.runSteps(testProxy.url, "log", 39)
	testFixture.advanceClock(time.Hour)
	roundResult, retryAgent := testAgent.runSteps(testProxy.url, "log", 1), testAgent.forkAt(81)
	check.Equal(t, "edits", roundResult.countEdits(), 39)
	testAgent.runSteps(testProxy.url, "log", 5)
	testProxy.waitForOutcomes()
	testFixture.pool.RestartWorkers(0)
	check.Equal(t, "changed messages", countChangedMessages(roundResult.view, retryAgent.mustSend(testProxy.url).view), 0)
}
