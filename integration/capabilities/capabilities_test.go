package capabilities

import (
	"slices"
	"testing"

	"github.com/secateur/secateur/internal/bootstrap"
	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/fakeprovider"
	"github.com/secateur/secateur/internal/testkit/testpool"
)

const requestCount = 48

func TestAutoMode_CostsLessThanOff(t *testing.T) {
	pool := testpool.Start(t, bootstrap.Options{})
	for name, testCase := range map[string]struct {
		agentProfile
		tokenMultiplier float64
	}{
		"Claude Code": {claudeCode, 1}, "Claude Code, server-side clearing": {claudeCodeServerClearing, 1}, "Codex": {codex, 1},
		"opencode, more tokens": {opencode, 1.4}, "opencode, server-side clearing, fewer tokens": {opencodeServerClearing, 0.7},
	} {
		t.Run(name, func(t *testing.T) {
			faults := fakeprovider.Faults{TokenMultiplier: testCase.tokenMultiplier}
			offAgent, autoAgent := newAgent(t, pool, testCase.agentProfile, settings.ModeOff, faults).runSteps(requestCount), newAgent(t, pool, testCase.agentProfile, settings.ModeAuto, faults).runSteps(requestCount)
			t.Logf("%.3f of the baseline cost, rounds at requests %v", autoAgent.totalCost/offAgent.totalCost, autoAgent.listRoundIndexes())
			if autoAgent.totalCost >= offAgent.totalCost || len(autoAgent.listRoundIndexes()) < 2 {
				t.Fatalf("expected a saving and at least 2 rounds; the last request had reason %q and usage %+v", autoAgent.lastStep().reason, autoAgent.lastStep().Usage)
			}
			check.Equal(t, "disabled capability count", len(autoAgent.lastStep().disabledCapabilities), 0)
			check.Equal(t, "uses server-side clearing", autoAgent.lastStep().ClearedResultCount > 0, testCase.model == bindingModel)
			for _, stepIndex := range autoAgent.listRoundIndexes()[1:] {
				check.Equal(t, "a later round's cache read extends past the system prompt", autoAgent.steps[stepIndex].Usage.CacheReadTokens > autoAgent.steps[0].Usage.PromptTokens(), true)
			}
		})
	}
}

func TestAutoMode_ProviderFaultDisablesCapability(t *testing.T) {
	pool := testpool.Start(t, bootstrap.Options{})
	for name, testCase := range map[string]struct {
		agentProfile
		faults                    fakeprovider.Faults
		capability, referenceMode string
		// firstAffectedRound is the index of the first round at which the fault is observable.
		firstAffectedRound int
	}{
		"ignores added breakpoints": {claudeCode, fakeprovider.Faults{IgnoresAddedBreakpoints: true}, "marks", settings.ModePayback, 1},
		"early entries expire":      {claudeCode, fakeprovider.Faults{ExpiresEarlyEntries: true}, "marks", settings.ModePayback, 1},
		"keep skips excluded tools": {claudeCodeServerClearing, fakeprovider.Faults{KeepSkipsExcluded: true}, "steering", settings.ModeOff, 0},
		"keeps one more":            {claudeCodeServerClearing, fakeprovider.Faults{KeepOffset: 1}, "steering", settings.ModeOff, 0},
		"keeps one fewer":           {claudeCodeServerClearing, fakeprovider.Faults{KeepOffset: -1}, "steering", settings.ModeOff, 1}, // in round 0 the extra result belongs to an excluded tool
	} {
		t.Run(name, func(t *testing.T) {
			referenceAgent, autoAgent := newAgent(t, pool, testCase.agentProfile, testCase.referenceMode, testCase.faults).runSteps(requestCount), newAgent(t, pool, testCase.agentProfile, settings.ModeAuto, testCase.faults).runSteps(requestCount)
			detectionIndex := slices.IndexFunc(autoAgent.steps, func(recordedStep step) bool {
				return slices.Contains(recordedStep.disabledCapabilities, testCase.capability)
			})
			roundIndexes := autoAgent.listRoundIndexes()
			t.Logf("%.3f of the cost in mode %s, rounds at requests %v, fault detected at request %d", autoAgent.totalCost/referenceAgent.totalCost, testCase.referenceMode, roundIndexes, detectionIndex)
			check.Equal(t, "fault is detected within three requests", detectionIndex >= 0 && len(roundIndexes) > testCase.firstAffectedRound && detectionIndex <= roundIndexes[testCase.firstAffectedRound]+3, true)
			check.Equal(t, "cost is at most 5% above the reference mode", autoAgent.totalCost <= 1.05*referenceAgent.totalCost, true)
		})
	}
}

func TestServerClearing_CacheSurvivesOutageAndModeOff(t *testing.T) {
	pool := testpool.Start(t, bootstrap.Options{})
	testAgent := newAgent(t, pool, claudeCodeServerClearing, settings.ModeAuto, fakeprovider.Faults{})
	for len(testAgent.listRoundIndexes()) == 0 && len(testAgent.steps) < requestCount {
		testAgent.runSteps(1)
	}
	clearedCount := testAgent.runSteps(1).lastStep().ClearedResultCount
	check.Equal(t, "uses server-side clearing", clearedCount > 0, true)
	assertCacheHits := func(expectedReason string) {
		t.Helper()
		for range 3 {
			previousStep := testAgent.lastStep()
			actual := testAgent.runSteps(1).lastStep()
			check.Equal(t, "reason", actual.reason, expectedReason)
			check.Equal(t, expectedReason+": cleared result count", actual.ClearedResultCount, clearedCount)
			check.Equal(t, expectedReason+": cache read tokens", actual.Usage.CacheReadTokens, previousStep.Usage.PromptTokens())
		}
	}
	testAgent.waitForOutcomes()
	pool.RestartWorkers(0)
	assertCacheHits("degraded")
	pool.RestartWorkers(1)
	testAgent.waitForOutcomes()
	testAgent.startProxy(settings.ModeOff)
	assertCacheHits("off")
}
