package pipeline_test

import (
	"math"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/wire"
)

func TestPayback_ColdCacheStubsEveryOldResult(t *testing.T) {
	for cacheTTL, coldDelay := range map[wire.Duration]time.Duration{"": 6 * time.Minute, "1h": 61 * time.Minute} {
		agent := newAgentLoop(t).appendReads(20, 8000)
		agent.request.CacheTTL = cacheTTL
		agent.request.Route = &wire.Route{Provider: "anthropic", API: "anthropic-messages", Auth: "api-key"}
		agent.assertDecision(0, wire.ReasonNoClock, "")
		agent.assertDecision(coldDelay-time.Millisecond, wire.ReasonWarm, "")
		agent.assertDecision(coldDelay, wire.ReasonPruned, "cold")
		for i := range agent.history {
			if shouldBeEdited := i > 0 && i%2 == 0 && i <= 20; agent.isEdited(i) != shouldBeEdited {
				t.Errorf("isEdited(%d) = %v, expected %v", i, !shouldBeEdited, shouldBeEdited)
			}
		}
		if agent.answer.ContextManagement != nil || len(agent.events) != 1 || !reflect.DeepEqual(agent.events[0].Payback, agent.answer.Payback) {
			t.Errorf("context management = %v, events = %+v; expected nil and one event with the answer's payback metrics", agent.answer.ContextManagement, agent.events)
		}
		agent.assertDecision(coldDelay, wire.ReasonNothingToPrune, "")
		if agent.prefixChangeCount != 1 {
			t.Errorf("prefix change count = %d, expected 1", agent.prefixChangeCount)
		}
	}
}

func TestPayback_WarmCacheIsPrunedAtBreakEven(t *testing.T) {
	for _, prices := range []struct {
		cacheTTL              wire.Duration
		readPrice, writePrice float64
	}{{"5m", 0.1, 1.25}, {"1h", 0.1, 2}, {"5m", 0.05, 1.25}} {
		// The prompt has 90k tokens, of which 10k are the static prefix and 30k are removable.
		agent := newAgentLoop(t).appendReads(6, 14_500).appendReads(10, 14_500)
		agent.request.CacheTTL, agent.engine.Defaults.Models = prices.cacheTTL, settings.Table{"*": {ReadPrice: &prices.readPrice}}
		expected := (80_000*(prices.writePrice-prices.readPrice) - 30_000*prices.writePrice) / (30_000 * prices.readPrice)
		actual, metrics := agent.countRequestsUntilRound(100), agent.answer.Payback
		if math.Abs(float64(actual)-expected-0.5) > 1 || metrics.Trigger != "paid-back" || metrics.RereadCost < metrics.RewriteCost {
			t.Errorf("%+v: round on request %d with metrics %+v, expected on request %.1f", prices, actual, metrics, expected)
		}
	}
}

func TestPayback_CompactionResetsRereadCost(t *testing.T) {
	compactedAgent := newAgentLoop(t).appendReads(6, 14_500).appendReads(10, 29_000)
	if compactedAgent.countRequestsUntilRound(25) != 25 {
		t.Fatal("a round ran before the compaction, expected none")
	}
	compactedAgent.history = compactedAgent.history[:1]
	continueUntilRound := func(agent *agentLoop) int {
		agent.appendReads(10, 14_000).sendRequest(time.Second)
		return agent.appendReads(4, 14_000).countRequestsUntilRound(100)
	}
	if actual, expected := continueUntilRound(compactedAgent), continueUntilRound(newAgentLoop(t)); actual != expected || expected < 5 {
		t.Errorf("round on request %d after the compaction, expected on request %d (at least 5) as in a new session", actual, expected)
	}
}

func TestPayback_NearlyFullWindowPrunesNewSession(t *testing.T) {
	// An estimate of four characters per token would put this history at only 60% of the window.
	agent := newAgentLoop(t).appendReads(60, 8000)
	agent.assertDecision(0, wire.ReasonPruned, "full-window")
	newAgentLoop(t).appendReads(50, 8000).assertDecision(0, wire.ReasonNoClock, "")
}

func TestPayback_UsesReportedTokens(t *testing.T) {
	agent := newAgentLoop(t).appendReads(20, 8000)
	agent.computeUsage = func(int64) *wire.Usage { return &wire.Usage{PromptTokens: 155_000} }
	agent.assertDecision(0, wire.ReasonNoClock, "")
	agent.assertDecision(time.Second, wire.ReasonWarm, "")
	agent.appendReads(1, 29_000).assertDecision(time.Second, wire.ReasonPruned, "full-window")
	if actual := agent.answer.Payback.PromptTokens; actual < 165_000 || actual > 165_100 {
		t.Errorf("estimated prompt tokens = %d, expected the reported 155,000 plus 10,000", actual)
	}
}

func TestPayback_LongSessionStaysWithinWindow(t *testing.T) {
	for name, testCase := range map[string]struct {
		readPrice    float64
		reportsUsage bool
	}{"default price": {0.1, true}, "free reads, so that only the window counts": {0, true}, "no usage reported": {0, false}} {
		agent := newAgentLoop(t)
		agent.engine.Defaults.Models = settings.Table{"*": {ReadPrice: &testCase.readPrice}}
		computeUsage, peakTokens := agent.computeUsage, int64(0)
		if !testCase.reportsUsage {
			agent.computeUsage = func(int64) *wire.Usage { return nil }
		}
		for range 300 {
			agent.appendReads(1, 8192).sendRequest(40 * time.Second)
			peakTokens = max(peakTokens, computeUsage(agent.answer.CharsAfter).PromptTokens)
		}
		if t.Logf("%s: peak %d tokens, %d rounds", name, peakTokens, agent.prefixChangeCount); peakTokens > 200_000 || agent.prefixChangeCount > 30 {
			t.Errorf("%s: peak tokens = %d, round count = %d; expected at most 200,000 and 30", name, peakTokens, agent.prefixChangeCount)
		}
	}
}

func TestPayback_OscillationAtThresholdChangesPrefixOnce(t *testing.T) {
	agent := newAgentLoop(t).appendReads(10, 8000).appendReads(10, 400)
	promptTokenCounts := [...]int64{159_000, 161_000}
	for i := range 40 {
		agent.computeUsage = func(int64) *wire.Usage { return &wire.Usage{PromptTokens: promptTokenCounts[i%2]} }
		agent.appendReads(1, 400).sendRequest(10 * time.Second)
	}
	if agent.prefixChangeCount != 1 || agent.answer.Payback.RemovableTokens == 0 {
		t.Errorf("prefix change count = %d, final metrics = %+v; expected 1 change and removable tokens", agent.prefixChangeCount, agent.answer.Payback)
	}
}

func TestPayback_SmallReadsAreNotPruned(t *testing.T) {
	for _, keepCount := range []int{10, 1} {
		agent := newAgentLoop(t)
		agent.engine.Defaults.KeepLastAssistants = &keepCount
		agent.computeUsage = func(sizeChars int64) *wire.Usage { return &wire.Usage{PromptTokens: sizeChars * 10 / 29} }
		for range 12 {
			agent.appendReads(1, 4850).sendRequest(40 * time.Second)
		}
		agent.countRequestsUntilRound(50)
		agent.assertDecision(time.Hour, wire.ReasonBelowMinimum, "")
		if agent.prefixChangeCount != 0 || agent.peakTokens < 20_000 {
			t.Errorf("keepLastAssistants %d: prefix change count = %d, peak tokens = %d; expected 0 and at least 20,000", keepCount, agent.prefixChangeCount, agent.peakTokens)
		}
	}
}

func TestPayback_SavingBelowMinimumOpensNoRound(t *testing.T) {
	agent := newAgentLoop(t).appendReads(2, 8000).appendReads(10, 30_000)
	agent.sendRequest(0)
	agent.assertDecision(time.Hour, wire.ReasonBelowMinimum, "")
}

func TestPayback_IgnoresSingleCacheMiss(t *testing.T) {
	controlAgent, cacheMissAgent := newAgentLoop(t).appendReads(16, 14_500), newAgentLoop(t).appendReads(16, 14_500)
	computeUsage := cacheMissAgent.computeUsage
	cacheMissAgent.sendRequest(0)
	cacheMissAgent.computeUsage = func(sizeChars int64) *wire.Usage {
		cacheMissAgent.computeUsage = computeUsage
		return &wire.Usage{PromptTokens: computeUsage(sizeChars).PromptTokens, CacheWriteTokens: computeUsage(sizeChars).PromptTokens}
	}
	if actual, expected := 1+cacheMissAgent.countRequestsUntilRound(100), controlAgent.countRequestsUntilRound(100); actual != expected || expected < 5 {
		t.Errorf("round on request %d, expected on request %d (at least 5) as without the cache miss", actual, expected)
	}
}

func TestPayback_StubsDescribeRemovedResults(t *testing.T) {
	agent := newAgentLoop(t)
	longOutput := strings.Repeat("line of output\n", 1000)
	readIndex := agent.appendToolCall("read", `src/"main".go`, longOutput, false)
	errorIndex := agent.appendToolCall("bash", "build.sh", longOutput+"main.go:7: undefined: x\nexit status 1", true)
	longPathIndex := agent.appendToolCall("read", strings.Repeat("directory/", 100)+"leaf.go", longOutput, false)
	shortResultIndex := agent.appendToolCall("write", "main.go", "Wrote 12 lines.", false)
	agent.appendReads(10, 8000).sendRequest(0)
	agent.assertDecision(time.Hour, wire.ReasonPruned, "cold")

	if actual, expected := agent.extractViewResult(readIndex), `[Removed 15002 chars of old output from read (src/"main".go)]`; actual != expected {
		t.Errorf("stub = %s, expected %s", actual, expected)
	}
	if actual := agent.extractViewResult(errorIndex); !strings.Contains(actual, "bash (build.sh)") || !strings.HasSuffix(actual, "\nmain.go:7: undefined: x\nexit status 1") || len(actual) > 700 {
		t.Errorf("error stub = %q, expected the call and the error's tail in at most 700 bytes", actual)
	}
	if actual := agent.extractViewResult(longPathIndex); !strings.Contains(actual, "/leaf.go") || len(actual) > 120 {
		t.Errorf("stub of a long path = %q, expected the file name in at most 120 bytes", actual)
	}
	if agent.isEdited(shortResultIndex) {
		t.Errorf("result shorter than its stub = %q, expected no edit", agent.extractViewResult(shortResultIndex))
	}
}

func TestPayback_ProtectsInstructionsAndDeniedTools(t *testing.T) {
	calls := [][2]string{
		{"Skill", ""}, {"read", "tools/pdf/SKILL.md"}, {"memory_search", ""}, {"read", "memory/2026-01-01.md"},
		{"read", "internal/memory/pool.go"}, {"browser", ""},
	}
	for name, testCase := range map[string]struct {
		config   wire.Config
		expected []bool
	}{
		"by default":  {wire.Config{}, []bool{false, false, false, false, true, true}},
		"denied":      {wire.Config{Tools: &wire.ToolPolicy{Deny: []string{"brow*"}}}, []bool{false, false, false, false, true, false}},
		"not allowed": {wire.Config{Tools: &wire.ToolPolicy{Allow: []string{"browser"}}}, []bool{false, false, false, false, false, true}},
		"unprotected": {wire.Config{SpareInstructions: new(false)}, []bool{true, true, true, true, true, true}},
	} {
		agent := newAgentLoop(t)
		agent.request.Config = &testCase.config
		for _, call := range calls {
			agent.appendToolCall(call[0], call[1], strings.Repeat("x", 30_000), false)
		}
		agent.appendReads(10, 20_000).sendRequest(0)
		agent.assertDecision(time.Hour, wire.ReasonPruned, "cold")
		for i, expected := range testCase.expected {
			if agent.isEdited(2*i+2) != expected {
				t.Errorf("%s: %q: isEdited = %v, expected %v", name, calls[i], !expected, expected)
			}
		}
	}
}

func TestPayback_AgesImagesOnlyInRounds(t *testing.T) {
	agent := newAgentLoop(t)
	agent.request.Format = wire.FormatOpenClaw
	for range 18 {
		agent.appendMessage("assistant", `[{"type":"text","text":"Show me."}]`)
		agent.appendMessage("user", `[{"type":"text","text":"Here."},{"type":"image","data":"AAAA","mimeType":"image/png"}]`)
		agent.sendRequest(time.Second)
	}
	if agent.prefixChangeCount != 0 {
		t.Fatalf("prefix change count = %d, expected 0", agent.prefixChangeCount)
	}
	agent.assertDecision(time.Hour, wire.ReasonPruned, "cold")
	if !agent.isEdited(2) || agent.isEdited(len(agent.history)-19) {
		t.Errorf("first image message = %s, expected old images to be edited and recent ones kept", agent.view[2])
	}
}

func TestPayback_BoundThinkingRequiresDrop(t *testing.T) {
	agent := newAgentLoop(t).appendReads(30, 8000)
	agent.request.Route = &wire.Route{Model: "claude-opus-5-5"}
	agent.appendMessage("assistant", `[{"type":"thinking","thinking":"Hm.","signature":"c2ln"},{"type":"text","text":"Done."}]`)
	agent.appendMessage("user", `"More."`)
	agent.sendRequest(0)
	agent.assertDecision(time.Hour, wire.ReasonBoundThinking, "")
	agent.request.Config = &wire.Config{BoundThinking: "drop"}
	if agent.assertDecision(time.Hour, wire.ReasonPruned, "cold"); !agent.answer.DropBlock {
		t.Error("DropBlock = false, expected true")
	}
}
