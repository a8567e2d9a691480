package pipeline

import (
	"github.com/secateur/secateur/internal/jstext"
	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/wire"
)

// openClawCharsPerToken is the constant that OpenClaw uses for its window ratios. Real text has fewer characters per
// token.
const openClawCharsPerToken = 4

// planCacheTTLRound implements OpenClaw's policy: after the cache expires, trim long results, then clear old results if
// trimming is insufficient. It returns the round's replacement changes, or sets decision.Reason if there is no round.
func (b *branch) planCacheTTLRound(config *settings.Settings, cache cacheState, decision *requestDecision) []replacementChange {
	ttlMs := cache.resolveTTL(config)
	scope, skipReason := b.findPruneRange(config)
	switch {
	case cache.LastCacheAccessMs == 0:
		decision.Reason = wire.ReasonNoClock
	case ttlMs == 0:
		decision.Reason = wire.ReasonTTLZero
	case decision.TimestampMs-cache.LastCacheAccessMs < ttlMs:
		decision.Reason, decision.ColdAtMs = wire.ReasonWarm, cache.LastCacheAccessMs+ttlMs
	case skipReason != "":
		decision.Reason = skipReason
	case computeWindowRatio(decision.CharsBefore, config) < config.SoftTrimRatio:
		decision.Reason = wire.ReasonBelowRatio
	default:
		changes := planTrimAndClear(scope.excludeBoundThinking(), decision.CharsBefore)
		decision.Reason = wire.ReasonNothingToPrune
		if len(changes) == 0 && config.IsThinkingProtected() && len(planTrimAndClear(scope, decision.CharsBefore)) > 0 {
			decision.Reason = wire.ReasonBoundThinking
		}
		return changes
	}
	return nil
}

func computeWindowRatio(chars int64, config *settings.Settings) float64 {
	return float64(chars) / float64(openClawCharsPerToken*config.WindowTokens)
}

func planTrimAndClear(scope pruneRange, chars int64) []replacementChange {
	config, plan := scope.settings, scope.newRoundPlan()
	agingEndIndex := 0
	if config.ImageCleanup != settings.ImagesOff {
		agingEndIndex = plan.findImageAgingEnd()
	}
	var prunableChars int64
	for i, slot := range plan.iterateCandidates() {
		if activeReplacement := plan.lookupReplacement(i); activeReplacement == nil || activeReplacement.Action == actionAged {
			sizes, isOversized := slot.FindInitialTrimSizes()
			trimReplacement := slotReplacement{Action: actionTrim, TrimSizes: sizes, IsAged: activeReplacement != nil || int(slot.MessageIndex) < agingEndIndex}
			if isOversized && slot.supportsReplacement(&trimReplacement) {
				plan.setPlannedReplacement(i, trimReplacement)
			}
		}
		prunableChars += plan.computeSlotWeight(i)
	}
	if config.IsHardClearEnabled && prunableChars >= config.MinPrunableChars {
		clearReplacement := slotReplacement{Action: actionClear, Text: config.Placeholder, TextWeight: measureTextWeight(config.Placeholder)}
		for i := range plan.iterateCandidates() {
			if computeWindowRatio(chars-plan.savedChars, config) < config.HardClearRatio {
				break
			}
			plan.setPlannedReplacement(i, clearReplacement)
		}
	}
	return plan.listChanges()
}

func measureTextWeight(text string) uint32 { return uint32(jstext.Measure([]byte(text)).Weight) }
