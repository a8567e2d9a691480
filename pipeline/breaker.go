package pipeline

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/secateur/secateur/internal/wire"
)

// Each capability has a circuit breaker score. A capability that has never worked is disabled at its first failure. A
// capability that has worked is disabled by its third consecutive failure at the latest, because caches also miss at
// random.
const (
	successReward, failurePenalty, maxBreakerScore = 1, 2, 4
	cacheMissRatio                                 = 0.85
)

// defaultMinCachedTokens is the largest minimum cacheable prefix of any model.
const defaultMinCachedTokens = 4096

// resolveMinCachedTokens returns a prefix size that the model is known to cache, or defaultMinCachedTokens until such a
// size is observed.
func (e *tokenEstimator) resolveMinCachedTokens() int64 {
	return cmp.Or(e.MinCachedTokens, defaultMinCachedTokens)
}

// isCacheable reports whether the model is known to cache a prefix of prefixTokens.
func (e *tokenEstimator) isCacheable(prefixTokens int64) bool {
	return prefixTokens >= e.resolveMinCachedTokens()
}

// breakerState is a capability's circuit breaker state, scored against the provider's usage reports.
type breakerState struct {
	Capability wire.Capability `json:"lever"`
	Score      int             `json:"trust,omitempty"`
	// DisabledReason is set when the capability is disabled.
	DisabledReason string `json:"why,omitempty"`
	// NeedsImmediateRollback is true if active server-side clearing must be rolled back regardless of the cost limit.
	NeedsImmediateRollback bool `json:"harms,omitempty"`
}

func (s *session) findBreakerState(capability wire.Capability) breakerState {
	if i := slices.IndexFunc(s.BreakerStates, func(breaker breakerState) bool { return breaker.Capability == capability }); i >= 0 {
		return s.BreakerStates[i]
	}
	return breakerState{Capability: capability}
}

func (s *session) applyBreakerStates(changedStates []breakerState) {
	for _, nextState := range changedStates {
		s.BreakerStates = append(slices.DeleteFunc(slices.Clone(s.BreakerStates), func(previousState breakerState) bool { return previousState.Capability == nextState.Capability }), nextState)
	}
}

func (s *session) listDisabledCapabilities() (capabilities []wire.DisabledCapability) {
	for _, breaker := range s.BreakerStates {
		if breaker.DisabledReason != "" {
			capabilities = append(capabilities, wire.DisabledCapability{Capability: breaker.Capability, Reason: breaker.DisabledReason})
		}
	}
	return capabilities
}

// capabilityCheck is the result of checking one capability against one response. failureReason is empty if the
// capability worked.
type capabilityCheck struct {
	capability             wire.Capability
	failureReason          string
	needsImmediateRollback bool
}

// scoreCapabilities returns the breaker states that checks change.
func (s *session) scoreCapabilities(checks []capabilityCheck) (changedStates []breakerState) {
	for _, check := range checks {
		previousState := s.findBreakerState(check.capability)
		nextState := previousState
		switch {
		case previousState.DisabledReason != "":
		case check.failureReason == "":
			nextState.Score = min(previousState.Score+successReward, maxBreakerScore)
		case previousState.Score >= failurePenalty:
			nextState.Score -= failurePenalty
		default:
			nextState.DisabledReason = fmt.Sprintf("capability %q is disabled for this session: %s", check.capability, check.failureReason)
		}
		if nextState.NeedsImmediateRollback = nextState.DisabledReason != "" && (previousState.NeedsImmediateRollback || check.needsImmediateRollback); nextState != previousState {
			changedStates = append(changedStates, nextState)
		}
	}
	return changedStates
}

// checkCapabilities compares the provider's counts with the forecast for the request's capabilities.
func (c *usageComparison) checkCapabilities(outcome *wire.Outcome) (checks []capabilityCheck) {
	usage := outcome.Usage
	isWarm, isAfterPause := 0 <= c.IdleMs && c.IdleMs < c.EntryTTLMs, c.IdleMs >= c.EntryTTLMs+coldMarginMs
	expectsRetainedPrefix := c.MinRetainedTokens > 0 && c.isCacheKnown && (isWarm || isAfterPause)
	// A cache read of 0 is inconclusive if the prefix may be too small to cache.
	if expectsRetainedPrefix && (usage.CacheReadTokens > 0 || c.previousEstimator.isCacheable(c.RetainedTokens)) {
		check := capabilityCheck{capability: wire.CapabilityBreakpoints}
		if isAfterPause {
			check.capability = wire.CapabilityTTLs
		}
		// Sizes are estimates, but a working boundary breakpoint increases the cache read with each round, and a
		// failing breakpoint leaves it constant.
		readTokens := usage.CacheReadTokens
		hasReadStalled := readTokens == c.previousEstimator.RoundReadTokens && readTokens < c.RetainedTokens && !isAfterPause
		switch {
		case hasReadStalled, isCacheMiss(readTokens, min(c.MinRetainedTokens, c.RetainedTokens, c.nextEstimator.BoundarySize.Tokens)):
			check.failureReason = fmt.Sprintf("the provider read %d tokens from its cache, expected about %d up to the breakpoint at the prune boundary", readTokens, max(c.MinRetainedTokens, c.RetainedTokens))
			checks = append(checks, check)
		case readTokens >= c.MinRetainedTokens:
			checks = append(checks, check)
		}
	}
	isTTLChecked := len(checks) > 0 && checks[0].capability == wire.CapabilityTTLs
	if failureReason := c.findTTLFailure(usage, isWarm); failureReason != "" && !isTTLChecked {
		checks = append(checks, capabilityCheck{capability: wire.CapabilityTTLs, failureReason: failureReason})
	}
	if c.ClearedToolUseCount > 0 && outcome.Branch != nil && outcome.Branch.IsComplete {
		checks = append(checks, c.checkServerClearing(outcome, isWarm))
	}
	return checks
}

// isCacheMiss reports whether readTokens is less than cacheMissRatio of expectedTokens.
func isCacheMiss(readTokens, expectedTokens int64) bool {
	return float64(readTokens) < cacheMissRatio*float64(expectedTokens)
}

func (c *usageComparison) findTTLFailure(usage *wire.Usage, isWarm bool) string {
	switch {
	case usage.LongWriteTokens == nil || usage.CacheWriteTokens == 0:
	case c.BreakpointPlan.hasAny(longTTLPrefix) && *usage.LongWriteTokens == 0 && c.needsBoundaryWrite(usage):
		return "the provider wrote 0 tokens with the long TTL that the breakpoint at the prune boundary requested"
	case c.BreakpointPlan.hasAny(shortTTLSuffix) && c.needsOnlySuffixWrite(isWarm) && *usage.LongWriteTokens >= usage.CacheWriteTokens:
		return "the provider used the long TTL for cache writes whose breakpoint requested the short TTL"
	}
	return ""
}

// needsBoundaryWrite reports whether the provider had to write the prefix up to the prune boundary to its cache: a
// round changed that prefix, the prefix is cacheable, and the cache read ended before the boundary.
func (c *usageComparison) needsBoundaryWrite(usage *wire.Usage) bool {
	hasNewRound := c.RemovedChars > c.previousEstimator.RemovedSize.Chars
	boundarySize := c.nextEstimator.BoundarySize
	if !hasNewRound || !c.isCacheKnown || !c.previousEstimator.isCacheable(boundarySize.Tokens) {
		return false
	}
	minBoundaryTokens := min(c.nextEstimator.estimateMinTokens(boundarySize.Chars), boundarySize.Tokens)
	return usage.CacheReadTokens < minBoundaryTokens
}

// needsOnlySuffixWrite reports whether the previous prompt is unchanged and its cache entry has not expired.
func (c *usageComparison) needsOnlySuffixWrite(isWarm bool) bool {
	return isWarm && !c.hasViewChanged()
}

func (c *usageComparison) checkServerClearing(outcome *wire.Outcome, isWarm bool) capabilityCheck {
	check, clearedCount := capabilityCheck{capability: wire.CapabilityServerClearing}, int64(0)
	if outcome.ServerCleared != nil {
		clearedCount = outcome.ServerCleared.ToolUses
	}
	// A constant error in the cleared count keeps the cache valid, so it needs no immediate rollback.
	previousPromptTokens := c.previousEstimator.BaselineSize.Tokens - c.previousEstimator.RemovedSize.Tokens
	expectsCacheHit := c.needsOnlySuffixWrite(isWarm) && c.isCacheKnown && c.previousEstimator.isCacheable(previousPromptTokens)
	if expectsCacheHit && isCacheMiss(outcome.Usage.CacheReadTokens, previousPromptTokens) {
		check.failureReason, check.needsImmediateRollback = fmt.Sprintf("the provider read only %d of %d tokens from its cache, although no round had run", outcome.Usage.CacheReadTokens, previousPromptTokens), true
	}
	if clearedCount != c.ClearedToolUseCount {
		check.failureReason = fmt.Sprintf("the provider cleared %d results, expected %d from server-side clearing", clearedCount, c.ClearedToolUseCount)
		isPartialClearing := clearedCount != 0 && clearedCount <= c.ClearedToolUseCount
		// Immediately after the first round, the cache entry of the unmodified request is still available.
		isFirstRound := c.previousEstimator.RemovedSize.Chars == 0
		check.needsImmediateRollback = check.needsImmediateRollback || !isPartialClearing || isFirstRound
	}
	return check
}
