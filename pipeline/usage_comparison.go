package pipeline

import (
	"cmp"
	"slices"

	"github.com/secateur/secateur/internal/wire"
)

// usageComparison compares a request's reported usage with the estimated usage of the alternative that was not sent:
// the unmodified request or, in an observed session, the pruned request.
type usageComparison struct {
	cacheForecast
	previousEstimator, nextEstimator tokenEstimator
	// One of prunedUsage and baselineUsage is reported by the provider, and the other is estimated.
	prunedUsage, baselineUsage *wire.Usage
	// extendsHistory is true if the history extends the previously counted history.
	extendsHistory bool
	// isCacheKnown is true if the previously counted request was on the same branch and used breakpoints that the pool
	// chose. Only then is the cache's content known.
	isCacheKnown bool
	// serverClearedChars is the part of the branch's removed characters that the provider clears.
	serverClearedChars int64
}

// countUsage updates the token estimator, the cost totals and the capabilities' circuit breakers from a request's
// usage.
func (tx *transaction) countUsage(outcome *wire.Outcome, decision *requestDecision, isSentAsDecided bool) {
	comparison := tx.compareUsage(outcome, decision, isSentAsDecided)
	tx.usage, tx.baselineUsage = outcome.Usage, comparison.baselineUsage
	if tx.session.Group == GroupObserved {
		tx.predictedUsage = comparison.prunedUsage
	} else if isSentAsDecided && decision.Reason != wire.ReasonBackfill { // a backfill request used its gateway's own breakpoints
		tx.currentMutation.BreakerStates = tx.session.scoreCapabilities(comparison.checkCapabilities(outcome))
	}
	tx.currentMutation.TokenEstimator, tx.currentMutation.CostTotals = &comparison.nextEstimator, comparison.addCosts(tx.session.CostTotals, tx.findModelRequest(outcome, decision), tx.session.Pricing)
	tx.applyMutation(mutation{TokenEstimator: tx.currentMutation.TokenEstimator, CostTotals: tx.currentMutation.CostTotals, BreakerStates: tx.currentMutation.BreakerStates})
}

// compareUsage computes both usages. If the view was not sent as decided, the request is assumed to have used the
// previous view, or no edits.
func (tx *transaction) compareUsage(outcome *wire.Outcome, decision *requestDecision, isSentAsDecided bool) *usageComparison {
	comparison := &usageComparison{cacheForecast: *cmp.Or(decision.Forecast, &cacheForecast{IdleMs: -1}), previousEstimator: tx.TokenEstimator, nextEstimator: tx.TokenEstimator, serverClearedChars: tx.serverClearedChars}
	baselineChars := decision.CharsAfter + comparison.RemovedChars
	if tx.session.Group != GroupObserved && !isSentAsDecided || decision.Revision == 0 {
		comparison.RemovedChars, comparison.MinRetainedTokens, comparison.ClearedToolUseCount, comparison.SuffixChars = tx.TokenEstimator.RemovedSize.Chars, 0, 0, 0
		if outcome.Branch != nil && outcome.Branch.ViewVersion == 0 {
			comparison.RemovedChars = 0
		}
	}
	comparison.extendsHistory = comparison.previousEstimator.BaselineSize.Tokens > 0 && decision.Revision > comparison.previousEstimator.Revision && baselineChars >= comparison.previousEstimator.BaselineSize.Chars
	comparison.isCacheKnown = comparison.extendsHistory && slices.ContainsFunc(tx.Decisions, func(earlierDecision *requestDecision) bool {
		return earlierDecision.Revision == comparison.previousEstimator.Revision && earlierDecision.Reason != wire.ReasonBackfill
	})
	removedTokens := comparison.previousEstimator.estimateRemovedTokens(comparison.RemovedChars)
	if tx.session.Group == GroupObserved {
		comparison.baselineUsage, comparison.prunedUsage = outcome.Usage, comparison.predictPrunedUsage(outcome.Usage, removedTokens)
	} else {
		removedTokens = comparison.measureRemovedTokens(outcome, baselineChars, removedTokens)
		comparison.prunedUsage, comparison.baselineUsage = outcome.Usage, comparison.estimateBaselineUsage(outcome.Usage, removedTokens)
	}
	if decision.Revision > comparison.previousEstimator.Revision {
		comparison.updateEstimator(textSize{Chars: baselineChars, Tokens: comparison.baselineUsage.PromptTokens}, textSize{Chars: comparison.RemovedChars, Tokens: removedTokens}, tx.session.Group == GroupObserved)
		comparison.nextEstimator.Revision = decision.Revision
	}
	return comparison
}

func (c *usageComparison) hasViewChanged() bool {
	return c.RemovedChars != c.previousEstimator.RemovedSize.Chars
}

// measureRemovedTokens derives the tokens that a round removed from the decrease in the provider's count, independent
// of the tokenizer.
func (c *usageComparison) measureRemovedTokens(outcome *wire.Outcome, baselineChars, estimatedTokens int64) int64 {
	if c.ClearedToolUseCount > 0 && outcome.Branch != nil && outcome.Branch.IsComplete {
		if outcome.ServerCleared == nil {
			return 0
		} else if c.RemovedChars == c.serverClearedChars {
			return outcome.ServerCleared.InputTokens
		}
	}
	if !c.extendsHistory || c.RemovedChars <= c.previousEstimator.RemovedSize.Chars {
		return estimatedTokens
	}
	baselineTokens := c.previousEstimator.BaselineSize.Tokens + c.previousEstimator.estimateTokens(baselineChars-c.previousEstimator.BaselineSize.Chars)
	return min(max(0, baselineTokens-outcome.Usage.PromptTokens), int64(maxTokensPerChar*float64(c.RemovedChars)))
}

// estimateBaselineUsage returns the usage that the caller's unmodified request would have had.
func (c *usageComparison) estimateBaselineUsage(actualUsage *wire.Usage, removedTokens int64) *wire.Usage {
	if c.RemovedChars == 0 && !c.hasViewChanged() && (c.BreakpointPlan|c.PreviousPlan) == 0 {
		return actualUsage
	}
	promptTokens, readTokens := actualUsage.PromptTokens+removedTokens, actualUsage.CacheReadTokens
	isBaselineWarm, isExpired := 0 <= c.IdleMs && c.IdleMs < c.RequestedTTLMs, c.IdleMs >= c.EntryTTLMs && c.EntryTTLMs > 0
	mayHaveCausedMiss := c.hasViewChanged() || c.previousEstimator.IsAfterRound || isExpired || c.ClearedToolUseCount > 0
	reliesOnLongTTLPrefix := isExpired && c.PreviousPlan.hasAny(longTTLPrefix) && !c.IsLongTTLRequested
	switch {
	case actualUsage.CacheReadTokens+actualUsage.CacheWriteTokens == 0 && !c.hasViewChanged(): // the request was not cached
	case isBaselineWarm && c.extendsHistory && mayHaveCausedMiss:
		readTokens = max(readTokens, c.previousEstimator.BaselineSize.Tokens) // Secateur caused the cache miss
	case !isBaselineWarm && reliesOnLongTTLPrefix:
		readTokens = 0 // only longTTLPrefix kept the prefix cached
	case readTokens > c.previousEstimator.MinPromptSize.Tokens:
		readTokens += removedTokens
	}
	return resizeUsage(actualUsage, promptTokens, readTokens, func(writeTokens int64) int64 { return writeTokens * int64(selectFlag(c.IsLongTTLRequested, 1)) })
}

// predictPrunedUsage returns the usage that the view and its cache breakpoints would have had.
func (c *usageComparison) predictPrunedUsage(baselineUsage *wire.Usage, removedTokens int64) *wire.Usage {
	promptTokens, readTokens := max(baselineUsage.PromptTokens-removedTokens, min(baselineUsage.PromptTokens, c.previousEstimator.MinPromptSize.Tokens), 1), baselineUsage.CacheReadTokens
	isExpired := c.IdleMs >= c.EntryTTLMs && c.EntryTTLMs > 0
	switch {
	case isExpired && c.PreviousPlan.hasAny(longTTLPrefix):
		readTokens = c.RetainedTokens
	case c.hasViewChanged():
		readTokens = min(readTokens, c.RetainedTokens)
	case readTokens > c.previousEstimator.MinPromptSize.Tokens:
		readTokens = max(readTokens-removedTokens, c.previousEstimator.MinPromptSize.Tokens)
	}
	return resizeUsage(baselineUsage, promptTokens, readTokens, func(writeTokens int64) int64 {
		switch {
		case c.IsLongTTLRequested && !c.BreakpointPlan.hasAny(shortTTLSuffix):
			return writeTokens
		case c.BreakpointPlan.hasAny(longTTLPrefix) && c.SuffixChars > 0:
			return max(0, writeTokens-c.previousEstimator.estimateTokens(c.SuffixChars))
		}
		return 0
	})
}

// resizeUsage returns a usage of promptTokens with the same number of uncached tokens as referenceUsage.
func resizeUsage(referenceUsage *wire.Usage, promptTokens, readTokens int64, countLongWrites func(writeTokens int64) int64) *wire.Usage {
	usage := &wire.Usage{PromptTokens: promptTokens, CacheReadTokens: min(readTokens, promptTokens), OutputTokens: referenceUsage.OutputTokens}
	if referenceUsage.CacheWriteTokens > 0 || referenceUsage.CacheReadTokens == referenceUsage.PromptTokens { // else the provider does not report writes
		uncachedTokens := max(0, referenceUsage.PromptTokens-referenceUsage.CacheReadTokens-referenceUsage.CacheWriteTokens)
		usage.CacheWriteTokens = max(0, promptTokens-usage.CacheReadTokens-uncachedTokens)
	}
	usage.LongWriteTokens = new(countLongWrites(usage.CacheWriteTokens))
	return usage
}

func (c *usageComparison) updateEstimator(baselineSize, removedSize textSize, isBaselineMeasured bool) {
	estimator := &c.nextEstimator
	if addedChars := float32(baselineSize.Chars - estimator.BaselineSize.Chars); c.extendsHistory && (isBaselineMeasured || !c.hasViewChanged()) {
		estimator.SumOfProducts, estimator.SumOfSquares = estimator.SumOfProducts+addedChars*float32(baselineSize.Tokens-estimator.BaselineSize.Tokens), estimator.SumOfSquares+addedChars*addedChars
	}
	estimator.BaselineSize, estimator.RemovedSize = baselineSize, removedSize
	sentSize := textSize{Chars: baselineSize.Chars - removedSize.Chars, Tokens: c.prunedUsage.PromptTokens}
	if estimator.MinPromptSize.Tokens == 0 || sentSize.Tokens < estimator.MinPromptSize.Tokens {
		estimator.MinPromptSize = sentSize
	}
	if cachedTokens := c.prunedUsage.CacheReadTokens + c.prunedUsage.CacheWriteTokens; cachedTokens > 0 {
		estimator.MinCachedTokens = min(cachedTokens, estimator.resolveMinCachedTokens())
	}
	if estimator.IsAfterRound = c.hasViewChanged(); !estimator.IsAfterRound {
		return
	}
	readTokens, wasBoundaryCached := c.prunedUsage.CacheReadTokens, !c.isCacheKnown
	if c.SuffixChars > 0 {
		estimator.BoundarySize = textSize{Chars: sentSize.Chars - c.SuffixChars, Tokens: max(0, sentSize.Tokens-estimator.estimateTokens(c.SuffixChars))}
		wasBoundaryCached = wasBoundaryCached || estimator.BoundarySize.Tokens-readTokens < readTokens-cmp.Or(c.RetainedTokens, estimator.MinPromptSize.Tokens)
	}
	// If another branch had already cached the new prune boundary, the next round may correctly read the same number of
	// tokens.
	if estimator.RoundReadTokens = readTokens; wasBoundaryCached {
		estimator.RoundReadTokens = 0
	}
}

// addCosts returns totals plus this request's costs, or nil if no cost limit applies. trackedRequest may be nil.
func (c *usageComparison) addCosts(totals costTotals, trackedRequest *modelRequest, requestPricing *pricing) *costTotals {
	if !c.HasCostLimit {
		return nil
	}
	if trackedRequest != nil {
		requestPricing = trackedRequest.Pricing
	}
	requestPricing = cmp.Or(requestPricing, &defaultPricing)
	totals.ActualCost += requestPricing.computeCost(c.prunedUsage, c.IsLongTTLRequested && !c.BreakpointPlan.hasAny(shortTTLSuffix))
	if trackedRequest == nil || trackedRequest.Flags&flagRecallOnly == 0 {
		totals.BaselineCost += requestPricing.computeCost(c.baselineUsage, c.IsLongTTLRequested)
	}
	return &totals
}
