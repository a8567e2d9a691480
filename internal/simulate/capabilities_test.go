package simulate

import (
	"testing"
	"time"

	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/wire"
)

// fakePruner replaces a policy, so that the cache's billing is tested in isolation.
type fakePruner struct {
	updateView func(*prompt)
	usages     []wire.Usage
}

func (f *fakePruner) prune(requestPrompt *prompt) (bool, []wire.Event, error) {
	f.updateView(requestPrompt)
	return false, nil, nil
}

func (f *fakePruner) reportOutcome(_ *prompt, usage *wire.Usage) error {
	f.usages = append(f.usages, *usage)
	return nil
}

func TestPromptCache_WritesAtBreakpointsAndPricesEachRange(t *testing.T) {
	// The prompts grow from 20k to 50k tokens in steps of 1k. Message 10 is the last message of the 25k prompt.
	boundaryPlan := wire.BreakpointPlan{At: []int{10}, Settled: "1h", Rest: "5m"}
	for name, test := range map[string]struct {
		breakpointPlan              wire.BreakpointPlan
		planStartKiloTokens         int
		pause                       time.Duration
		editIndex                   int
		readTokens, longWriteTokens int64
	}{
		"pause without a boundary breakpoint":        {wire.BreakpointPlan{}, 0, 10 * time.Minute, 0, 0, 0},
		"pause within the boundary breakpoint's TTL": {boundaryPlan, 49, 10 * time.Minute, 0, 25_000, 0},
		"pause longer than every TTL":                {boundaryPlan, 49, 2 * time.Hour, 0, 0, 25_000},
		"edit outside every lookback window":         {wire.BreakpointPlan{}, 0, 0, 12, 20_000, 0},
		"edit after the prune boundary":              {boundaryPlan, 49, 0, 12, 25_000, 0},
		"edit within the last lookback window":       {wire.BreakpointPlan{}, 0, 0, 50, 44_000, 0},
	} {
		builder := newSessionBuilder(20_000)
		for range 29 {
			builder.addRead(20*time.Second, 1000)
		}
		builder.addRead(test.pause, 1000)
		prepared, err := newPreparedSession(&builder.Session, nil, &Options{})
		check.NoError(t, err)
		testPruner := &fakePruner{updateView: func(requestPrompt *prompt) {
			if requestPrompt.promptTokens >= int64(test.planStartKiloTokens)*1000 {
				requestPrompt.view.breakpointPlan = test.breakpointPlan
			}
			if requestPrompt.promptTokens == 50_000 && test.editIndex > 0 {
				requestPrompt.view.edits = appendChange(nil, change{index: test.editIndex, ownEffect: effect{digest: 1}})
			}
		}}
		policyReplay, err := runReplay(t.Context(), prepared, testPruner, false)
		check.NoError(t, err)
		lastUsage := testPruner.usages[30]
		if lastUsage.CacheReadTokens != test.readTokens || *lastUsage.LongWriteTokens != test.longWriteTokens {
			t.Errorf("%s: read tokens = %d, long write tokens = %d, expected %d and %d", name, lastUsage.CacheReadTokens, *lastUsage.LongWriteTokens, test.readTokens, test.longWriteTokens)
		}
		checkNear(t, name, policyReplay.billedPrompts[30].cost, (0.1*float64(test.readTokens)+2*float64(test.longWriteTokens)+1.25*float64(50_000-test.readTokens-test.longWriteTokens))*dollarsPerToken, 1e-9)
	}
}

func TestAuto_SubscriptionChoosesNoTTLs(t *testing.T) {
	builder := newSessionBuilder(10_000).addReads(5, 100)
	apiKeySession, subscriptionSession := builder.replay(t, Options{CacheTTL: "1h"}), builder.replay(t, Options{CacheTTL: "1h", IsSubscription: true})
	if apiKeySession.Auto.Cost >= apiKeySession.Baseline.Cost || subscriptionSession.Auto.Cost != subscriptionSession.Baseline.Cost {
		t.Errorf("baseline cost = %v, auto cost = %v with an API key and %v with a subscription, expected a saving only with the API key", apiKeySession.Baseline.Cost, apiKeySession.Auto.Cost, subscriptionSession.Auto.Cost)
	}
}

func TestAuto_PrunesAfterShortTTLExpires(t *testing.T) {
	builder := newSessionBuilder(30_000).addReads(8, 5000)
	builder.addRead(10*time.Minute, 100)
	if lastPoint := builder.replay(t, Options{CacheTTL: "1h"}).Points[9]; !lastPoint.PromptByPolicy["auto"].HasRound {
		t.Errorf("last point = %+v, expected an auto round", lastPoint)
	}
}

func TestAuto_BoundThinkingUsesServerClearing(t *testing.T) {
	builder := newSessionBuilder(10_000).addReads(100, 2000)
	for i := range builder.Requests {
		builder.Requests[i].Model = "claude-opus-5-5"
	}
	options := &Options{ReadPrice: new(0.1)}
	prepared, err := newPreparedSession(&builder.Session, nil, options)
	check.NoError(t, err)
	policyReplay, err := runReplay(t.Context(), prepared, newGatewayFactory("auto")(prepared, options), false)
	check.NoError(t, err)
	lastView := policyReplay.historyByMessage[prepared.calls[100].transcript.value].value.view
	if disabledCapabilities := policyReplay.pruner.(*gateway).answer.Branch.DisabledCapabilities; lastView.edits != nil || lastView.clearedResults.len() < 50 || policyReplay.costTotals.RoundCount < 2 || disabledCapabilities != nil {
		t.Errorf("edits = %d, cleared messages = %d, rounds = %d, disabled capabilities = %v, expected 0, at least 50, at least 2 and none", lastView.edits.len(), lastView.clearedResults.len(), policyReplay.costTotals.RoundCount, disabledCapabilities)
	}
}

func TestServerClearing_OpenClawSettingsTriggerRounds(t *testing.T) {
	// With a 200k window, OpenClaw's settings clear all but three results from 60k tokens on. Sticky clears at results
	// 11, 18 and 25, and sliding at every result from 11 on.
	serverClearing := newSessionBuilder(10_000).addReads(25, 5000).replay(t, Options{}).ServerClearing
	if serverClearing.Sticky.RoundCount != 3 || serverClearing.Sticky.PeakTokens > 61_000 || serverClearing.Sliding.RoundCount != 15 || serverClearing.Sliding.Cost <= serverClearing.Sticky.Cost {
		t.Errorf("ServerClearing = %+v, expected 3 sticky rounds with a peak of at most 61000 tokens, and 15 sliding rounds at a higher cost", serverClearing)
	}
}

func TestComputeDistribution_IgnoresEmptySessions(t *testing.T) {
	sessions := []Session{{}}
	for _, saving := range []float64{0.3, -0.06, 0.1, -0.02, -0.03, 0.2, 0, 0.4} {
		sessions = append(sessions, Session{RequestCount: 1, CacheTTL: CostTotals{NetSaving: saving}})
	}
	check.Equal(t, "distribution", computeDistribution(sessions, Modes[0]), SavingDistribution{Median: 0.05, Minimum: -0.06, Over2PercentShare: 0.25, Over5PercentShare: 0.125})
}
