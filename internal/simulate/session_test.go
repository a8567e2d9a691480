package simulate

import (
	"testing"
	"time"

	"github.com/secateur/secateur/internal/agentlog"
	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/wire"
)

func TestBaselineCost_FollowsCacheState(t *testing.T) {
	// Each case adds one billed request after prompts of 30k, 31k and 32k tokens.
	for name, test := range map[string]struct {
		addLastRequest func(*sessionBuilder)
		readTokens     int64
	}{
		"warm":             {func(builder *sessionBuilder) { builder.addRead(5*time.Minute, 1000) }, 32_000},
		"expired":          {func(builder *sessionBuilder) { builder.addRead(5*time.Minute+time.Second, 1000) }, 0},
		"another model":    {func(builder *sessionBuilder) { builder.model = "claude-sonnet-4-6"; builder.addRead(0, 1000) }, 0},
		"branch":           {func(builder *sessionBuilder) { builder.messageCount -= 2; builder.addRead(0, 1000) }, 31_000},
		"stale branch":     {func(builder *sessionBuilder) { builder.messageCount -= 4; builder.addRead(295*time.Second, 1000) }, 20_000},
		"refreshed branch": {func(builder *sessionBuilder) { builder.messageCount -= 2; builder.addRead(295*time.Second, 1000) }, 31_000},
		"compaction": {func(builder *sessionBuilder) {
			builder.messageCount = 0
			builder.addRead(0, 1000).FollowsCompaction = true
		}, 20_000},
		"after a failure": {func(builder *sessionBuilder) {
			builder.addRead(4*time.Minute, 500).HasFailed = true
			builder.addRead(4*time.Minute, 500)
		}, 0},
	} {
		builder := newSessionBuilder(30_000).addReads(2, 1000)
		test.addLastRequest(builder)
		actual := builder.replay(t, Options{})
		readTokens := 61_000 + test.readTokens
		if actual.RequestCount != 4 || actual.Baseline.ReadTokens != readTokens || actual.Baseline.WriteTokens != 126_000-readTokens {
			t.Errorf("%s: request count = %d, Baseline = %+v, expected 4 requests and %d read tokens", name, actual.RequestCount, actual.Baseline, readTokens)
		}
		checkNear(t, name, actual.Baseline.Cost, (0.1*float64(readTokens)+1.25*float64(126_000-readTokens))*dollarsPerToken, 1e-9)
	}
}

func TestReplay_TTLAndPricesFollowLogUnlessOverridden(t *testing.T) {
	builder := newSessionBuilder(10_000)
	builder.addRead(30*time.Minute, 1000).Usage = agentlog.Usage{PromptTokens: 11_000, CacheReadTokens: 10_000, CacheWriteTokens: 1000, CacheWrite1hTokens: 1000}
	customPrices := settings.Defaults{Models: settings.Table{"sonnet": {InputPrice: new(6.0), ReadPrice: new(0.5)}}}
	for name, test := range map[string]struct {
		options    Options
		tokenUnits float64
	}{
		"as recorded":        {Options{}, 11_000*2 + 10_000*0.1},
		"5m":                 {Options{CacheTTL: "5m"}, 21_000 * 1.25},
		"read price":         {Options{ReadPrice: new(0.05)}, 11_000*2 + 10_000*0.05},
		"custom model table": {Options{Defaults: customPrices}, 2 * (11_000*2 + 10_000*0.5)},
		"both":               {Options{Defaults: customPrices, ReadPrice: new(0.0)}, 2 * 11_000 * 2},
	} {
		checkNear(t, name, builder.replay(t, test.options).Baseline.Cost, test.tokenUnits*dollarsPerToken, 1e-9)
	}
	checkNear(t, "recorded cost", builder.replay(t, Options{ReadPrice: new(0.5)}).RecordedUsage.Cost, (10_000+10_000*0.1+1000*2)*dollarsPerToken, 1e-9)
}

func TestRound_ColdCacheSavesRemovedTokens(t *testing.T) {
	builder := newSessionBuilder(30_000).addReads(3, 10_000)
	builder.addRead(time.Hour, 1000)
	builder.addRead(time.Second, 1000)
	actual := builder.replay(t, Options{KeepLastAssistants: new(3)})
	if actual.Payback.RoundCount != 1 || actual.PauseCount != 1 || !actual.Points[4].PromptByPolicy["payback"].HasRound || !actual.Points[4].IsAfterPause {
		t.Fatalf("session = %+v, expected one round, at the pause", actual)
	}
	// The pruned first result is neither rewritten after the pause nor read by the following request.
	checkNear(t, "saving", actual.Baseline.Cost-actual.Payback.Cost, 10_000*(1.25+0.1)*dollarsPerToken, 0.01)
	if len(actual.StubTotals) != 1 || actual.StubTotals[0].Tool != "read" || actual.StubTotals[0].ResultCount != 1 {
		t.Errorf("StubTotals = %+v, expected one result of the tool read", actual.StubTotals)
	}
}

func TestRound_WarmCacheCanIncreaseCost(t *testing.T) {
	builder := newSessionBuilder(30_000).addReads(12, 8000)
	builder.addRead(2*time.Minute, 1000)
	actual := builder.replay(t, Options{Defaults: settings.Defaults{Config: wire.Config{TTL: "1m"}}})
	lastPoint := actual.Points[13]
	if actual.CacheTTL.RoundCount != 1 || !lastPoint.PromptByPolicy["cache-ttl"].HasRound || actual.CacheTTL.Saving >= 0 {
		t.Fatalf("CacheTTL = %+v, expected one round and a negative saving", actual.CacheTTL)
	}
	baselineUnits, prunedUnits := 126_000*0.1+1000*1.25, 20_000*0.1+float64(lastPoint.PromptByPolicy["cache-ttl"].Tokens-20_000)*1.25
	checkNear(t, "loss", actual.CacheTTL.Cost-actual.Baseline.Cost, (prunedUnits-baselineUnits)*dollarsPerToken, 1e-6)
}

func TestRound_InFailedRequestIsChargedToNextRequest(t *testing.T) {
	builder := newSessionBuilder(30_000).addReads(12, 8000)
	builder.addRead(2*time.Minute, 1000).HasFailed = true
	builder.addRequest(time.Second)
	actual := builder.replay(t, Options{Defaults: settings.Defaults{Config: wire.Config{TTL: "1m"}}})
	if lostReadTokens := actual.Baseline.ReadTokens - actual.CacheTTL.ReadTokens; lostReadTokens != 106_000 || !actual.Points[13].PromptByPolicy["cache-ttl"].HasRound {
		t.Errorf("lost read tokens = %d, last point = %+v, expected 106000 (all but the static prefix) and a round", lostReadTokens, actual.Points[13])
	}
}

func TestPayback_UsesReadPriceOption(t *testing.T) {
	builder := newSessionBuilder(10_000).addReads(70, 1000)
	highPriceSession, zeroPriceSession := builder.replay(t, Options{ReadPrice: new(0.25)}), builder.replay(t, Options{ReadPrice: new(0.0)})
	if highPriceSession.Payback.RoundCount == 0 || highPriceSession.Payback.Saving <= 0 || zeroPriceSession.Payback.RoundCount != 0 {
		t.Errorf("Payback = %+v at read price 0.25 and %+v at read price 0, expected rounds and a saving only at 0.25", highPriceSession.Payback, zeroPriceSession.Payback)
	}
}

func TestReplay_ImagesAreNotAgedOnEveryTurn(t *testing.T) {
	builder := newSessionBuilder(30_000)
	for range 8 {
		builder.promptTokens += 2000
		builder.addRequest(time.Second, `{"role":"assistant","content":[{"type":"text","text":"Yes."}]}`,
			`{"role":"user","content":[{"type":"text","text":"See."},{"type":"image","data":"AAAA","mimeType":"image/png"}]}`)
	}
	if actual := builder.replay(t, Options{}); actual.CacheTTL.Cost != actual.Baseline.Cost || actual.Payback.Cost != actual.Baseline.Cost {
		t.Errorf("Totals = %+v, expected the baseline cost for cache-ttl and payback", actual.Totals)
	}
}

func TestReplay_RemovedTokensScaleWithRecordedPrompt(t *testing.T) {
	builder := newSessionBuilder(2).addReads(3, 20_000)
	builder.addRead(time.Hour, 20_000)
	for i := range builder.Requests {
		builder.Requests[i].Usage.PromptTokens /= 2
	}
	checkNear(t, "pruned prompt", float64(builder.replay(t, Options{KeepLastAssistants: new(1)}).Points[4].PromptByPolicy["payback"].Tokens), 10_000, 0.02)
}

func TestReplay_MissingSizesAreEstimated(t *testing.T) {
	for name, test := range map[string]struct {
		recordedIndex int
		expected      float64
	}{"from the text": {-1, 2000}, "from an earlier request": {1, 7000}, "from a later request": {4, 7000}} {
		builder := newSessionBuilder(5000).addReads(4, 1000)
		for i := range builder.Requests {
			if i != test.recordedIndex {
				builder.Requests[i].Usage = agentlog.Usage{}
			}
		}
		actual := builder.replay(t, Options{})
		checkNear(t, name, float64(actual.Points[2].PromptByPolicy["none"].Tokens), test.expected, 0.01)
		checkNote(t, actual, "estimated from the text")
	}
}

func TestReplay_LargePromptExpandsWindow(t *testing.T) {
	actual := newSessionBuilder(250_000).addReads(14, 2000).replay(t, Options{})
	checkNote(t, actual, "1M tokens")
	if actual.Payback.RoundCount != 0 {
		t.Errorf("Payback.RoundCount = %d, expected 0 in the expanded window", actual.Payback.RoundCount)
	}
}

func TestReplay_UnknownModelUsesDefaultPrice(t *testing.T) {
	builder := newSessionBuilder(1000)
	builder.Requests[0].Model = "house-model"
	actual := builder.replay(t, Options{})
	checkNote(t, actual, "house-model is not in the model table: priced at $3")
	checkNear(t, "cost", actual.Baseline.Cost, 1000*1.25*3e-6, 1e-9)
}

func TestReplay_BoundThinkingSettingDeterminesSaving(t *testing.T) {
	builder := newSessionBuilder(10_000).addReads(14, 5000)
	builder.addRequest(time.Hour, `{"role":"assistant","content":[{"type":"thinking","thinking":"Hm.","thinkingSignature":"c2ln"}]}`,
		`{"role":"user","content":"More."}`)
	for i := range builder.Requests {
		builder.Requests[i].Model = "claude-opus-5-5"
	}
	dropSession := builder.replay(t, Options{})
	skipSession := builder.replay(t, Options{Defaults: settings.Defaults{Config: wire.Config{BoundThinking: "skip"}}})
	if !dropSession.BindsThinking || dropSession.Payback.Saving <= 0 || skipSession.Payback.Saving != 0 {
		t.Errorf("BindsThinking = %v, saving = %v with drop and %v with skip, expected true, positive and 0", dropSession.BindsThinking, dropSession.Payback.Saving, skipSession.Payback.Saving)
	}
	checkNote(t, dropSession, `needs boundThinking "drop"`)
	checkNote(t, skipSession, `boundThinking is "skip"`)
}
