package pipeline

import (
	"cmp"
	"slices"

	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/wire"
)

// breakpointPlan is a set of flags that determines a request's cache breakpoints.
type breakpointPlan uint8

const (
	// breakpointAtBoundary keeps a breakpoint on the prune boundary, so that the next round leaves the prefix cached.
	breakpointAtBoundary breakpointPlan = 1 << iota
	// longTTLPrefix gives that breakpoint the long TTL, because the prefix no longer changes.
	longTTLPrefix
	// shortTTLSuffix gives the messages after the boundary the short TTL although the caller requested the long TTL,
	// because a round will rewrite them.
	shortTTLSuffix
)

func (p breakpointPlan) hasAny(flags breakpointPlan) bool { return p&flags != 0 }

// cacheEstimate is the predicted state of the provider's cache when a request arrives, with the capabilities that the
// request may use.
type cacheEstimate struct {
	cacheState
	// entryTTLMs is the TTL of the latest cache entry, or 0 if the entry never counts as expired.
	entryTTLMs int64
	// idleMs is the time since the last cache access, or -1.
	idleMs int64
	isCold bool
	// pruneBoundary is the index of the last message that stays cached after a round, or -1.
	pruneBoundary int
	// retainedTokens is the size of the prefix that stays cached after a round.
	retainedTokens int64

	breakpointPlan     breakpointPlan
	usesServerClearing bool
	costTotals         costTotals
}

func (s *session) canUseCapability(capability wire.Capability, request *Request) bool {
	// Providers do not publish how cache TTLs count against a subscription's quota.
	isPriceUnknown := capability == wire.CapabilityTTLs && request.Wire.Route != nil && request.Wire.Route.Auth == settings.AuthOAuth
	return request.supportsCapability(capability) && !isPriceUnknown && s.findBreakerState(capability).DisabledReason == ""
}

func (r *Request) supportsCapability(capability wire.Capability) bool {
	return r.Wire.Branch != nil && slices.Contains(r.Wire.Branch.Capabilities, capability)
}

func (tx *transaction) estimateCache(request *Request, timestampMs int64) *cacheEstimate {
	config, session := request.Settings, tx.session
	estimate := &cacheEstimate{cacheState: tx.estimateCacheState(), idleMs: -1, pruneBoundary: -1, retainedTokens: tx.UsageTotals.StaticPrefixTokens, costTotals: session.CostTotals}
	if estimate.entryTTLMs = estimate.resolveTTL(config); tx.BreakpointPlan.hasAny(shortTTLSuffix) {
		estimate.entryTTLMs = min(estimate.entryTTLMs, cmp.Or(estimate.TTLMs, config.Model.ParseCacheTTL()))
	}
	if estimate.LastCacheAccessMs != 0 {
		estimate.idleMs = max(0, timestampMs-estimate.LastCacheAccessMs)
		estimate.isCold = estimate.entryTTLMs != 0 && estimate.idleMs >= estimate.entryTTLMs+coldMarginMs
	}
	estimate.usesServerClearing, estimate.breakpointPlan = config.NeedsServerClearing() && session.canUseCapability(wire.CapabilityServerClearing, request), tx.chooseBreakpointPlan(request)

	isFullyExpired := estimate.isCold && (!tx.BreakpointPlan.hasAny(longTTLPrefix) || estimate.idleMs >= config.Model.ParseLongCacheTTL()+coldMarginMs)
	if isFullyExpired {
		estimate.retainedTokens = 0
	} else if tx.BreakpointPlan.hasAny(breakpointAtBoundary) && estimate.breakpointPlan.hasAny(breakpointAtBoundary) {
		// Server-side clearing starts at the first message, so it also clears results that another model's rounds
		// edited or protected.
		if pruneBoundary := tx.findPruneBoundary(tx.findAcceptedView()); pruneBoundary >= 0 && (!estimate.usesServerClearing || !tx.hasClientRoundEdit(pruneBoundary)) {
			estimate.pruneBoundary, estimate.retainedTokens = pruneBoundary, tx.estimatePrefixTokens(pruneBoundary)
		}
	}
	return estimate
}

// chooseBreakpointPlan selects the plan before the round. extendPrefixTTL may add longTTLPrefix afterward, because that
// depends on the round.
func (tx *transaction) chooseBreakpointPlan(request *Request) breakpointPlan {
	config, session := request.Settings, tx.session
	if skipReason := session.findPassthroughReason(request); skipReason != "" && skipReason != wire.ReasonObserved || !session.canUseCapability(wire.CapabilityBreakpoints, request) {
		return 0
	}
	canChooseTTL := session.canUseCapability(wire.CapabilityTTLs, request)
	allowedFlags := breakpointAtBoundary
	if canChooseTTL {
		allowedFlags |= longTTLPrefix | shortTTLSuffix
	}
	switch {
	case request.Wire.IsPeek, request.isBackfill():
		return tx.BreakpointPlan & allowedFlags
	case session.findRoundSkipReason(request) != "":
		return tx.BreakpointPlan & allowedFlags &^ shortTTLSuffix // no round will rewrite the suffix
	case !config.UsesBoundaryBreakpoint:
		return 0
	case !config.SelectsCacheTTLs || !canChooseTTL:
		return breakpointAtBoundary
	case config.CacheTTLMs < config.Model.ParseLongCacheTTL():
		return breakpointAtBoundary | tx.BreakpointPlan&longTTLPrefix
	case config.HasCostLimit && !session.CostTotals.isWithinCostLimit(0, 0), !tx.hasReply(): // before the first reply, the prune boundary is the end of the history
		return breakpointAtBoundary | longTTLPrefix
	}
	return allowedFlags
}

// extendPrefixTTL gives the prefix up to the prune boundary the long TTL after a pause, when the prefix must be
// rewritten anyway.
func (tx *transaction) extendPrefixTTL(request *Request, estimate *cacheEstimate, decision *requestDecision) {
	config := request.Settings
	isExtensionDue := config.SelectsCacheTTLs && estimate.isCold && estimate.breakpointPlan == breakpointAtBoundary
	if !isExtensionDue || tx.session.findRoundSkipReason(request) != "" || !tx.session.canUseCapability(wire.CapabilityTTLs, request) {
		return
	}
	promptTokens := tx.estimatePromptTokens(decision.CharsAfter)
	prefixTokens := min(promptTokens, tx.estimatePrefixTokens(tx.findPruneBoundary(latestVersion)))
	costTokens := float64(promptTokens)*config.Model.WritePrice + float64(prefixTokens)*(config.Model.LongWritePrice-config.Model.WritePrice)
	if tx.isWithinCostLimit(costTokens, config, estimate, promptTokens) {
		estimate.breakpointPlan |= longTTLPrefix
	}
}

// resolveWritePrice returns the cache write price of the messages after the prune boundary.
func (e *cacheEstimate) resolveWritePrice(config *settings.Settings) float64 {
	if e.breakpointPlan.hasAny(shortTTLSuffix) {
		return config.Model.WritePrice
	}
	return config.Model.SelectWritePrice(cmp.Or(config.CacheTTLMs, config.TTLMs))
}

// latestVersion selects the current view in functions that take a version.
const latestVersion = ^uint64(0)

// findPruneBoundary returns the index of the last message changed by the rounds up to version. Before the first round,
// the boundary is the end of the static prefix, which no round edits.
func (b *branch) findPruneBoundary(version uint64) int {
	for i := len(b.Slots) - 1; b.replacementCount > 0 && i >= 0 && int(b.Slots[i].MessageIndex) >= b.compactionIndex; i-- {
		if replacement := b.Slots[i].Replacement.findAtVersion(version); replacement != nil && replacement.IsFromRound {
			return int(b.Slots[i].MessageIndex)
		}
	}
	if b.hasReply() {
		return int(b.replyStarts[countBelow(b.replyStarts, b.compactionIndex+1)]) - 1
	}
	return b.findHistoryEnd() - 1
}

func (b *branch) hasReply() bool {
	return countBelow(b.replyStarts, b.compactionIndex+1) < len(b.replyStarts)
}

// countPrefixChars returns the size of the view up to and including messageIndex.
func (b *branch) countPrefixChars(messageIndex int) int64 {
	chars := b.countViewChars(false)
	for i := messageIndex + 1; i < len(b.Messages); i++ {
		chars -= int64(b.Messages[i].Weight)
	}
	for i := b.findFirstSlot(messageIndex + 1); i < len(b.Slots); i++ {
		chars -= b.Slots[i].computeViewWeight()
	}
	return chars
}

// estimatePrefixTokens estimates the prompt up to and including messageIndex. For -1 it returns the tokens that precede
// the history.
func (b *branch) estimatePrefixTokens(messageIndex int) int64 {
	if messageIndex < 0 {
		return b.UsageTotals.StaticPrefixTokens
	}
	chars := b.countPrefixChars(messageIndex)
	referenceSize := b.TokenEstimator.BoundarySize
	if referenceSize.Tokens == 0 || referenceSize.Chars > chars {
		referenceSize = b.TokenEstimator.MinPromptSize
	}
	return max(0, referenceSize.Tokens+b.TokenEstimator.estimateTokens(chars-referenceSize.Chars))
}

func (b *branch) buildBreakpoints(plan breakpointPlan, config *settings.Settings) *wire.BreakpointPlan {
	if plan == 0 {
		return nil
	}
	breakpoints := new(wire.BreakpointPlan)
	for _, pruneBoundary := range [...]int{b.findPruneBoundary(b.findAcceptedView()), b.findPruneBoundary(latestVersion)} {
		if pruneBoundary >= 0 && !slices.Contains(breakpoints.At, pruneBoundary) {
			breakpoints.At = append(breakpoints.At, pruneBoundary)
		}
	}
	if plan.hasAny(longTTLPrefix) {
		breakpoints.Settled = config.Model.LongCacheTTL
	}
	if plan.hasAny(shortTTLSuffix) {
		breakpoints.Rest = config.Model.CacheTTL
	}
	if breakpoints.At == nil && plan == breakpointAtBoundary {
		return nil
	}
	return breakpoints
}
