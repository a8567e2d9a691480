package pipeline

import (
	"github.com/secateur/secateur/internal/settings"
)

// cacheState holds the time of the last cache access and the TTL requested from that time. Either can be 0.
type cacheState struct {
	LastCacheAccessMs int64 `json:"clock"`
	TTLMs             int64 `json:"ttl,omitempty"`
}

// mergeAccess returns the state after another access. An access with a short TTL does not shorten an entry with a long
// TTL.
func (c cacheState) mergeAccess(access cacheState) cacheState {
	lastAccessMs := max(c.LastCacheAccessMs, access.LastCacheAccessMs)
	return cacheState{lastAccessMs, max(c.LastCacheAccessMs+c.TTLMs, access.LastCacheAccessMs+access.TTLMs) - lastAccessMs}
}

// estimateCacheState counts each request with a pending outcome as a cache access, because the outcome may be in
// transit or its gateway may have been killed.
func (b *branch) estimateCacheState() cacheState {
	cache := cacheState{b.LastCacheAccessMs, b.CacheTTLMs}
	for _, decision := range b.Decisions {
		if decision.IsOutcomePending {
			cache = cache.mergeAccess(cacheState{decision.TimestampMs, decision.CacheTTLMs})
		}
	}
	return cache
}

// resolveTTL returns how long the cache stays warm after LastCacheAccessMs, in milliseconds.
func (c cacheState) resolveTTL(config *settings.Settings) int64 {
	// An entry keeps the TTL of the request that wrote it, regardless of the current request's TTL.
	if config.UsesCacheTTL {
		return max(config.TTLMs, c.TTLMs)
	}
	return config.TTLMs
}

func (c cacheState) isExpired(config *settings.Settings, nowMs int64) bool {
	ttlMs := c.resolveTTL(config)
	return c.LastCacheAccessMs != 0 && ttlMs != 0 && nowMs-c.LastCacheAccessMs >= ttlMs
}

const (
	// maxSkewMs is how far the last cache access time may be ahead of a request's timestamp.
	maxSkewMs = settings.HourMs
	// maxStartDelayMs is the maximum time between an answer and the start of its model request, which may wait for an
	// approval or a rate limit.
	maxStartDelayMs = 24 * settings.HourMs
)

const skewWarning = "ignored a startedAt or at timestamp far ahead of the session's other timestamps; check the gateways' clocks"

// clockSkew records that a timestamp was ignored. A nonzero CorrectedAccessMs replaces the last cache access time.
type clockSkew struct {
	CorrectedAccessMs int64 `json:"clock,omitempty"`
}

func (b *branch) applySkew(skew *clockSkew) {
	if b.HasSkewWarning = true; skew.CorrectedAccessMs == 0 {
		return
	}
	b.LastCacheAccessMs = skew.CorrectedAccessMs
	for _, decision := range b.Decisions {
		if decision.IsOutcomePending && decision.TimestampMs > skew.CorrectedAccessMs {
			b.applyAcknowledgement(decision.Revision, 0)
		}
	}
}

// repairClockSkew resets a last cache access time that is more than maxSkewMs ahead of requestTimeMs, if the latest
// decisions are consistent with requestTimeMs.
func (tx *transaction) repairClockSkew(requestTimeMs int64) {
	lastAccessMs := tx.estimateCacheState().LastCacheAccessMs
	if lastAccessMs-requestTimeMs <= maxSkewMs {
		return
	}
	nearAccessCount, earlierRequestCount := 0, 0
	for _, decision := range tx.Decisions {
		if decision.TimestampMs <= requestTimeMs {
			earlierRequestCount++
		} else if lastAccessMs-decision.TimestampMs <= maxSkewMs {
			nearAccessCount++
		}
	}
	if nearAccessCount <= 1 && earlierRequestCount > 0 {
		tx.currentMutation.ClockSkew = &clockSkew{CorrectedAccessMs: requestTimeMs}
		tx.applyMutation(mutation{ClockSkew: tx.currentMutation.ClockSkew})
	}
}
