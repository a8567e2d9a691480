package pipeline

import (
	"cmp"

	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/wire"
)

// costLimitMargin is the fraction by which optional optimizations may raise a session's actual cost above its baseline
// cost.
const costLimitMargin = 0.02

// costTotals holds the actual and baseline input cost of a session's requests that are subject to the cost limit, in US
// dollars.
type costTotals struct {
	_msgpack                 struct{} `msgpack:",as_array"` //nolint:unused // read by msgpack
	ActualCost, BaselineCost float64
}

// IsZero lets msgpack omit empty totals from a snapshot.
func (c costTotals) IsZero() bool { return c == costTotals{} }

func (c costTotals) isWithinCostLimit(actualCost, baselineCost float64) bool {
	return c.ActualCost+actualCost <= (c.BaselineCost+baselineCost)*(1+costLimitMargin)
}

// isWithinCostLimit reports whether the cost limit allows a request that costs costTokens uncached tokens. promptTokens
// is the prompt size without the optimization in question.
func (b *branch) isWithinCostLimit(costTokens float64, config *settings.Settings, estimate *cacheEstimate, promptTokens int64) bool {
	ttlMs := cmp.Or(config.CacheTTLMs, config.TTLMs)
	baselineTokens, readTokens := promptTokens+b.TokenEstimator.estimateRemovedTokens(b.removedChars), int64(0)
	if 0 <= estimate.idleMs && estimate.idleMs < ttlMs+coldMarginMs {
		readTokens = min(baselineTokens, b.TokenEstimator.BaselineSize.Tokens)
	}
	baselineCostTokens := float64(readTokens)*config.Model.ReadPrice + float64(baselineTokens-readTokens)*config.Model.SelectWritePrice(ttlMs)
	return !config.HasCostLimit || estimate.costTotals.isWithinCostLimit(costTokens*config.Model.ComputeInputPrice(promptTokens)/tokensPerPriceUnit, baselineCostTokens*config.Model.ComputeInputPrice(baselineTokens)/tokensPerPriceUnit)
}

// textSize is the size of one text in the pipeline's weighted characters and in the provider's tokens.
type textSize struct {
	_msgpack      struct{} `msgpack:",as_array"` //nolint:unused // read by msgpack
	Chars, Tokens int64
}

// tokenEstimator calibrates a branch's characters against the tokens in reported usage, to estimate the token count of
// a prompt that was never sent.
type tokenEstimator struct {
	_msgpack struct{} `msgpack:",as_array"` //nolint:unused // read by msgpack
	// Revision identifies the latest counted request. BaselineSize is the size of its prompt without any edits, and
	// RemovedSize is the size that edits removed.
	Revision                  uint64
	BaselineSize, RemovedSize textSize
	// MinPromptSize is the size of the smallest prompt sent. BoundarySize is the size of the prompt up to the prune
	// boundary.
	MinPromptSize, BoundarySize textSize
	// RoundReadTokens is the number of tokens that the latest round's request read from the cache.
	RoundReadTokens int64
	// IsAfterRound is true if the latest request ran a round.
	IsAfterRound bool
	// MinCachedTokens is the size of the shortest prefix that the provider is known to cache, or 0.
	MinCachedTokens int64
	// SumOfProducts (chars × tokens) and SumOfSquares (chars²) fit tokens to added characters by least squares, so
	// that large results have the most weight.
	SumOfProducts, SumOfSquares float32
}

// IsZero lets msgpack omit an empty estimator from a snapshot.
func (e tokenEstimator) IsZero() bool { return e == tokenEstimator{} }

// The fitted rate is clamped to these bounds. The default rate has the weight of one result of priorChars characters.
const (
	minTokensPerChar, maxTokensPerChar = 0.05, 1.5
	priorChars                         = 1000
)

func (e *tokenEstimator) estimateTokens(chars int64) int64 {
	const priorWeight = priorChars * priorChars
	tokensPerChar := float64(e.SumOfProducts+priorWeight/charsPerToken) / float64(e.SumOfSquares+priorWeight)
	return int64(float64(chars) * min(max(tokensPerChar, minTokensPerChar), maxTokensPerChar))
}

func (e *tokenEstimator) estimateRemovedTokens(chars int64) int64 {
	if chars >= e.RemovedSize.Chars {
		return e.RemovedSize.Tokens + e.estimateTokens(chars-e.RemovedSize.Chars)
	}
	return int64(float64(e.RemovedSize.Tokens) * float64(max(0, chars)) / float64(max(1, e.RemovedSize.Chars)))
}

// cacheForecast is the expected state of the provider's cache for one request. A request that Secateur did not affect
// has no forecast.
type cacheForecast struct {
	_msgpack struct{} `msgpack:",as_array"` //nolint:unused // read by msgpack
	// RemovedChars is the size removed from the view. SuffixChars is the size of the view after the prune boundary.
	RemovedChars, SuffixChars int64
	// IdleMs is the time since the last cache access, or -1. EntryTTLMs is the TTL of the latest cache entry, and
	// RequestedTTLMs is the caller's TTL.
	IdleMs, EntryTTLMs, RequestedTTLMs int64
	// BreakpointPlan is the plan of this request, and PreviousPlan is the plan of the previous request.
	BreakpointPlan, PreviousPlan breakpointPlan
	// RetainedTokens is the prefix size expected to stay cached after an edit or a pause. MinRetainedTokens is its
	// lower bound, or 0 if no capability guarantees a prefix.
	RetainedTokens, MinRetainedTokens int64
	// ClearedToolUseCount is the number of tool uses that server-side clearing is expected to clear.
	ClearedToolUseCount int64
	// IsLongTTLRequested is true if the caller's TTL has the higher write price.
	IsLongTTLRequested bool
	// HasCostLimit is true if the request counts toward the session's costTotals.
	HasCostLimit bool
}

func (tx *transaction) buildForecast(request *Request, estimate *cacheEstimate, decision *requestDecision) *cacheForecast {
	config := request.Settings
	if tx.removedChars == 0 && tx.TokenEstimator.RemovedSize.Chars == 0 && estimate.breakpointPlan|tx.BreakpointPlan == 0 && !config.HasCostLimit {
		return nil
	}
	requestedTTLMs := cmp.Or(config.CacheTTLMs, config.TTLMs)
	forecast := &cacheForecast{
		RemovedChars: tx.removedChars, IdleMs: estimate.idleMs, EntryTTLMs: estimate.entryTTLMs, RequestedTTLMs: requestedTTLMs, BreakpointPlan: estimate.breakpointPlan, PreviousPlan: tx.BreakpointPlan, RetainedTokens: estimate.retainedTokens,
		IsLongTTLRequested: config.Model.SelectWritePrice(requestedTTLMs) > config.Model.WritePrice, HasCostLimit: config.HasCostLimit,
	}
	if estimate.breakpointPlan.hasAny(breakpointAtBoundary) && (decision.Reason == wire.ReasonPruned || estimate.idleMs >= estimate.entryTTLMs) {
		forecast.SuffixChars = tx.countViewChars(false) - tx.countPrefixChars(tx.findPruneBoundary(latestVersion))
		if estimate.pruneBoundary >= 0 && tx.findAcceptedView() != 0 { // the static prefix may predate its breakpoint
			forecast.MinRetainedTokens = tx.TokenEstimator.estimateMinTokens(tx.countPrefixChars(estimate.pruneBoundary))
		}
	}
	if lastForecast := tx.lastDecision().Forecast; lastForecast != nil && lastForecast.ClearedToolUseCount > 0 && lastForecast.RemovedChars == tx.removedChars && tx.currentMutation.Alignment == nil {
		forecast.ClearedToolUseCount = lastForecast.ClearedToolUseCount
	} else {
		forecast.ClearedToolUseCount = tx.countClearedToolUses()
	}
	if !request.supportsCapability(wire.CapabilityServerClearing) || request.isBackfill() {
		forecast.ClearedToolUseCount = 0
	}
	return forecast
}

// estimateMinTokens returns a lower bound on the token count of a view prefix of the given size.
func (e *tokenEstimator) estimateMinTokens(chars int64) int64 {
	// Text such as a signature can have far fewer tokens than its weight suggests, but text never has many more.
	const minScale, maxScale, roundingMarginTokens = 0.33, 1.5, 256
	additionalTokens := float64(e.estimateTokens(chars - e.MinPromptSize.Chars))
	return max(0, e.MinPromptSize.Tokens+int64(min(additionalTokens*minScale, additionalTokens*maxScale))-roundingMarginTokens)
}
