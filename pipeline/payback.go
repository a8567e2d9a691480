package pipeline

import (
	"cmp"
	"fmt"
	"iter"

	"github.com/secateur/secateur/internal/descriptor"
	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/wire"
)

const (
	// charsPerToken is the ratio measured for tool output in recorded sessions.
	charsPerToken = 2.9
	// coldMarginMs allows for clock differences, and for a cache entry that slightly exceeds its TTL.
	coldMarginMs = settings.MinuteMs
	// maxStaticPrefixTokens caps the prefix assumed to stay cached after an edit: the tools and the system prompt.
	maxStaticPrefixTokens = 20_000
	// fullWindowRatio is the approximate fraction of the context window at which agents start to compact.
	fullWindowRatio = 0.8

	// A round removes context from the model, so it must free a minimum fraction of the window and of the prompt, and
	// it skips a small prompt. The window is capped at standardWindowTokens, because a larger window does not lower the
	// price per token.
	minPromptSavingRatio = 0.05
	smallPromptRatio     = 0.15
	standardWindowTokens = 200_000

	// stubTemplateChars is the length of a stub without its tool and target.
	stubTemplateChars = 50
	// errorTailPrefix separates a stub from an error's last lines.
	errorTailPrefix = " It ended:\n"
)

// usageTotals holds a branch's prompt size and reread cost, derived from outcomes.
type usageTotals struct {
	_msgpack struct{} `msgpack:",as_array"` //nolint:unused // read by msgpack
	// PromptTokens is the provider's count for the last view, whose estimated size was PromptChars.
	PromptTokens, PromptChars int64
	// StaticPrefixTokens is the part of the prompt that precedes the history.
	StaticPrefixTokens int64
	// RereadCost is the cost of rereading removable results since the last round, in uncached tokens.
	RereadCost float64
	// RemovableTokens is the size of those results in the last counted request.
	RemovableTokens int64
	// LastRevision is the revision of the last counted request.
	LastRevision uint64
}

// paybackMetrics stores wire.Payback as an array, because the field names take 100 bytes per turn in format version 1.
type paybackMetrics struct {
	_msgpack struct{} `msgpack:",as_array"` //nolint:unused // read by msgpack
	wire.Payback
}

func (p *paybackMetrics) toWire() *wire.Payback {
	if p == nil {
		return nil
	}
	return &p.Payback
}

// addRequest returns the totals after a successful request, counted at most once. The usage may arrive in a second
// report.
func (u usageTotals) addRequest(decision *requestDecision, usage *wire.Usage) usageTotals {
	if decision.Revision == 0 || decision.Revision < u.LastRevision {
		return u
	}
	isFirstReport := decision.Revision > u.LastRevision
	u.LastRevision = decision.Revision
	if metrics := decision.Payback; isFirstReport && metrics != nil && decision.Reason != wire.ReasonPruned {
		u.RereadCost, u.RemovableTokens = u.computeRereadCost(metrics.RemovableTokens, metrics.ReadPrice), metrics.RemovableTokens
	}
	if usage != nil && usage.PromptTokens > 0 {
		if u.PromptTokens == 0 {
			// The first request observed may not be the session's first request.
			u.StaticPrefixTokens = min(max(0, usage.PromptTokens-charsToTokens(decision.CharsAfter)), maxStaticPrefixTokens)
		}
		u.PromptTokens, u.PromptChars = usage.PromptTokens, decision.CharsAfter
	}
	return u
}

// computeRereadCost returns the reread cost after one more read of removableTokens. If a compaction removed some
// results, their share of the cost is discarded, because it does not justify removing the remaining results.
func (u usageTotals) computeRereadCost(removableTokens int64, readPrice float64) float64 {
	if removableTokens < u.RemovableTokens {
		u.RereadCost *= float64(removableTokens) / float64(u.RemovableTokens)
	}
	return u.RereadCost + float64(removableTokens)*readPrice
}

// planPaybackRound implements the price-aware policy as a ski-rental problem. Keeping old results has a recurring
// reread cost, and a round has a one-time rewrite cost. The session's length is unknown, so a round runs when the
// accumulated reread cost reaches the rewrite cost times the break-even factor. It returns the round's replacement
// changes, or sets decision.Reason if there is no round.
func (b *branch) planPaybackRound(request *Request, estimate *cacheEstimate, decision *requestDecision) []replacementChange {
	config := request.Settings
	scope, skipReason := b.findPruneRange(config)
	if skipReason != "" {
		decision.Payback, decision.Reason = b.computePaybackMetrics(0, config, estimate, decision), skipReason
		return nil
	}
	editableScope := estimate.selectEditableRange(scope)
	editableScope.startIndex = max(editableScope.startIndex, estimate.pruneBoundary)
	metrics := b.computePaybackMetrics(estimate.countRemovableTokens(editableScope), config, estimate, decision)
	decision.Payback = metrics

	isWindowFull := float64(metrics.PromptTokens) >= fullWindowRatio*float64(config.WindowTokens)
	isPromptSmall := float64(metrics.PromptTokens) < smallPromptRatio*float64(min(config.WindowTokens, standardWindowTokens))
	meetsMinimum := !isPromptSmall && metrics.RemovableTokens >= metrics.MinimumTokens
	hasReachedBreakEven := estimate.LastCacheAccessMs != 0 && float64(metrics.RereadCost) >= config.BreakEvenFactor*float64(metrics.RewriteCost)
	switch {
	case meetsMinimum && estimate.isCold:
		metrics.Trigger = "cold"
	case meetsMinimum && (isWindowFull || hasReachedBreakEven) && !b.isRoundWithinCostLimit(metrics, config, estimate):
		decision.Reason = wire.ReasonCostLimit
	case meetsMinimum && isWindowFull:
		metrics.Trigger = "full-window"
	case meetsMinimum && hasReachedBreakEven:
		metrics.Trigger = "paid-back"
	case !isPromptSmall && !meetsMinimum && estimate.isBlockedByThinking(scope, config, metrics.MinimumTokens):
		decision.Reason = wire.ReasonBoundThinking
	case !isWindowFull && estimate.LastCacheAccessMs == 0:
		decision.Reason = wire.ReasonNoClock
	case !isWindowFull && !estimate.isCold:
		if decision.Reason = wire.ReasonWarm; estimate.entryTTLMs != 0 {
			decision.ColdAtMs = estimate.LastCacheAccessMs + estimate.entryTTLMs + coldMarginMs
		}
	case metrics.RemovableTokens == 0:
		decision.Reason = wire.ReasonNothingToPrune
	default:
		decision.Reason = wire.ReasonBelowMinimum
	}
	switch {
	case metrics.Trigger == "":
		return nil
	case estimate.usesServerClearing:
		return planServerClearing(editableScope, request.Wire.Tools)
	}
	return planStubs(editableScope)
}

// isBlockedByThinking reports whether bound thinking restricts the editable range, although stubs in the whole scope
// would save minTokens.
func (e *cacheEstimate) isBlockedByThinking(scope pruneRange, config *settings.Settings, minTokens int64) bool {
	isRangeRestricted := config.IsThinkingProtected() && !e.usesServerClearing
	return isRangeRestricted && countStubSavingTokens(scope) >= minTokens
}

// selectEditableRange returns the whole scope under server-side clearing, which does not invalidate thinking blocks.
func (e *cacheEstimate) selectEditableRange(scope pruneRange) pruneRange {
	if e.usesServerClearing {
		return scope
	}
	return scope.excludeBoundThinking()
}

func (e *cacheEstimate) countRemovableTokens(scope pruneRange) int64 {
	if e.usesServerClearing {
		_, freedChars := findClearableSlots(scope)
		return charsToTokens(freedChars)
	}
	return countStubSavingTokens(scope)
}

// isRoundWithinCostLimit checks the cost limit, unless the round breaks even on this request.
func (b *branch) isRoundWithinCostLimit(metrics *paybackMetrics, config *settings.Settings, estimate *cacheEstimate) bool {
	freedTokens := b.TokenEstimator.estimateTokens(int64(float64(metrics.RemovableTokens) * charsPerToken)) // in the provider's tokens, like costTotals
	promptTokens := max(0, metrics.PromptTokens-freedTokens)
	retainedTokens := min(estimate.retainedTokens, promptTokens)
	costTokens := float64(retainedTokens)*metrics.ReadPrice + float64(promptTokens-retainedTokens)*metrics.WritePrice
	if estimate.breakpointPlan.hasAny(longTTLPrefix|shortTTLSuffix) && metrics.WritePrice < config.Model.LongWritePrice {
		prefixTokens := b.estimatePrefixTokens(b.findProtectedStart(config.KeepLastAssistants)-1) - freedTokens
		costTokens += float64(max(0, min(prefixTokens, promptTokens)-retainedTokens)) * (config.Model.LongWritePrice - metrics.WritePrice)
	}
	return metrics.RewriteCost == 0 || b.isWithinCostLimit(costTokens, config, estimate, metrics.PromptTokens)
}

func planStubs(scope pruneRange) []replacementChange {
	plan := scope.newRoundPlan()
	for i := range iterateStubCandidates(scope) {
		plan.setPlannedReplacement(i, scope.buildStub(&scope.Slots[i], buildRecallHint(scope.settings, i)))
	}
	return plan.listChanges()
}

func (b *branch) computePaybackMetrics(removableTokens int64, config *settings.Settings, estimate *cacheEstimate, decision *requestDecision) *paybackMetrics {
	promptTokens := max(removableTokens, b.estimatePromptTokens(decision.CharsBefore))
	cachedTokens := min(promptTokens, cmp.Or(b.UsageTotals.PromptTokens, promptTokens))
	readPrice, writePrice := config.Model.ReadPrice, estimate.resolveWritePrice(config)
	retainedTokens := b.UsageTotals.StaticPrefixTokens
	if estimate.pruneBoundary >= 0 {
		retainedTokens = estimate.retainedTokens
	}
	// An edit turns cache reads after the static prefix or the prune boundary into writes, and saves writing the
	// removed tokens.
	rewriteCost := float64(max(0, cachedTokens-retainedTokens))*(writePrice-readPrice) - float64(removableTokens)*writePrice
	return &paybackMetrics{
		PromptTokens: promptTokens, RemovableTokens: removableTokens, ContextWindow: config.WindowTokens,
		MinimumTokens: int64(max(1, config.MinSavingRatio*float64(min(config.WindowTokens, standardWindowTokens)), minPromptSavingRatio*float64(promptTokens))),
		RereadCost:    int64(b.UsageTotals.computeRereadCost(removableTokens, readPrice)), RewriteCost: int64(max(0, rewriteCost)),
		ReadPrice: readPrice, WritePrice: writePrice,
	}
}

// estimatePromptTokens estimates the prompt size of a view of chars characters.
func (b *branch) estimatePromptTokens(chars int64) int64 {
	return max(0, b.UsageTotals.PromptTokens+charsToTokens(chars-b.UsageTotals.PromptChars))
}

func charsToTokens(chars int64) int64 { return int64(float64(chars) / charsPerToken) }

// iterateStubCandidates yields the slot index and estimated stub weight of each result that a stub would at least
// halve.
func iterateStubCandidates(scope pruneRange) iter.Seq2[int, int64] {
	return func(yield func(int, int64) bool) {
		for i, slot := range scope.iterateCandidates() {
			tool, call := scope.resolveToolName(slot), scope.lookupCall(slot)
			stubWeight := int64(stubTemplateChars + len(tool) + len(call.Target) + computeRecallHintWeight(scope.settings))
			if errorTail := slot.FindForm(descriptor.FormErrorTail, descriptor.TrimSizes{}); errorTail != nil {
				stubWeight += int64(errorTail.Weight)
			}
			if slot.computeViewWeight() < 2*stubWeight || scope.settings.IsProtectedTool(tool) || scope.settings.IsProtectedCall(call) {
				continue
			}
			if !yield(i, stubWeight) {
				return
			}
		}
	}
}

func (b *branch) lookupCall(slot *slot) descriptor.Call {
	if slot.CallIndex < 0 {
		return descriptor.Call{}
	}
	return b.Calls[slot.CallIndex].Call
}

func (b *branch) buildStub(slot *slot, hint string) slotReplacement {
	source := cmp.Or(b.resolveToolName(slot), b.lookupCall(slot).Tool, "a tool")
	if target := b.lookupCall(slot).Target; target != "" {
		source += " (" + target + ")"
	}
	replacement := slotReplacement{Action: actionStub, HasErrorTail: slot.FindForm(descriptor.FormErrorTail, descriptor.TrimSizes{}) != nil}
	replacement.Text = fmt.Sprintf("[Removed %d chars of old output from %s%s]", slot.Weight, source, hint)
	if replacement.HasErrorTail {
		replacement.Text += errorTailPrefix
	}
	replacement.TextWeight = measureTextWeight(replacement.Text)
	return replacement
}
