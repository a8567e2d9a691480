package settings

import "github.com/secateur/secateur/internal/wire"

// A PriceTier multiplies all input prices of a prompt that has more than Above tokens. The factor applies to every
// token of that prompt.
type PriceTier = wire.PriceTier

// ComputeInputPrice returns the price, in US dollars per million uncached tokens, for a prompt of promptTokens tokens.
func (m Model) ComputeInputPrice(promptTokens int64) float64 {
	highestTier := PriceTier{Factor: 1}
	for _, tier := range m.PriceTiers {
		if promptTokens > tier.Above && tier.Above >= highestTier.Above {
			highestTier = tier
		}
	}
	return m.InputPrice * highestTier.Factor
}

// freeRetentionMs is OpenAI's prompt_cache_retention, which gateways send as the cache TTL. It is an upper bound on the
// age of an entry and has no surcharge. No provider charges for a TTL of this length.
const freeRetentionMs = 24 * HourMs

// SelectWritePrice returns the price of a cache write with a TTL of ttlMs, as a multiple of the input price.
func (m Model) SelectWritePrice(ttlMs int64) float64 {
	if m.ParseLongCacheTTL() <= ttlMs && ttlMs < freeRetentionMs {
		return m.LongWritePrice
	}
	return m.WritePrice
}

// ParseCacheTTL returns CacheTTL, the TTL of a cache entry that specifies none, in milliseconds.
func (m Model) ParseCacheTTL() int64 {
	ttlMs, _ := ParseDuration(m.CacheTTL)
	return ttlMs
}

// ParseLongCacheTTL returns LongCacheTTL, the TTL that is billed at LongWritePrice, in milliseconds.
func (m Model) ParseLongCacheTTL() int64 {
	ttlMs, _ := ParseDuration(m.LongCacheTTL)
	return ttlMs
}
