package simulate

import (
	"cmp"

	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/wire"
)

// maxLookbackPositions is the number of positions that a cache lookup searches backwards from a breakpoint.
const maxLookbackPositions = 20

// promptCache simulates Anthropic's prompt cache for one agent. Entries are written only at cache breakpoints. The
// agent is assumed to set breakpoints on its static prefix and its last message, and a view can add more.
type promptCache map[cacheKey]cacheEntry

// cacheKey identifies a prompt prefix. The key of the static prefix has only model set.
type cacheKey struct {
	model                     string
	historyDigest, viewDigest wire.Digest
}

type cacheEntry struct{ tokens, ttlMs, lastUsedMs int64 }

// cacheUsage holds the billed token counts of one prompt.
type cacheUsage struct {
	readTokens, writeTokens, longWriteTokens int64
	// tokenUnits is the cost in uncached input tokens.
	tokenUnits float64
}

func (c promptCache) findLiveEntry(key cacheKey, nowMs int64) (cacheEntry, bool) {
	entry, found := c[key]
	return entry, found && nowMs <= entry.lastUsedMs+entry.ttlMs
}

func buildCacheKey(requestPrompt *prompt, prefix *history) cacheKey {
	if prefix == nil {
		return cacheKey{model: requestPrompt.Model}
	}
	return cacheKey{requestPrompt.Model, prefix.value.prefixDigest, requestPrompt.view.computePrefixEffect(prefix.length).digest}
}

// cacheBreakpoint is a breakpoint at the end of prefix, or at the end of the static prefix if prefix is nil.
type cacheBreakpoint struct {
	prefix        *history
	tokens, ttlMs int64
}

func listBreakpoints(requestPrompt *prompt) []cacheBreakpoint {
	prefixTTLMs, _ := settings.ParseDuration(cmp.Or(requestPrompt.view.breakpointPlan.Settled, requestPrompt.cacheTTL))
	tailTTLMs, _ := settings.ParseDuration(cmp.Or(requestPrompt.view.breakpointPlan.Rest, requestPrompt.cacheTTL))
	promptTokens := requestPrompt.countTokens()
	breakpoints := []cacheBreakpoint{{nil, min(requestPrompt.staticPrefixTokens, promptTokens), prefixTTLMs}}
	for _, index := range requestPrompt.view.breakpointPlan.At {
		prefix := requestPrompt.history.takePrefix(index + 1)
		breakpoints = append(breakpoints, cacheBreakpoint{prefix, min(requestPrompt.countPrefixTokens(prefix), promptTokens), prefixTTLMs})
	}
	return append(breakpoints, cacheBreakpoint{requestPrompt.history, promptTokens, tailTTLMs})
}

// billPrompt reads the longest cached prefix that any breakpoint finds, and writes the remainder. Each written range is
// priced by the TTL of the breakpoint that ends the range.
func (c promptCache) billPrompt(requestPrompt *prompt) (usage cacheUsage) {
	breakpoints := listBreakpoints(requestPrompt)
	for _, breakpoint := range breakpoints {
		usage.readTokens = max(usage.readTokens, c.readNearestEntry(requestPrompt, breakpoint))
	}
	usage.tokenUnits = float64(usage.readTokens) * requestPrompt.properties.ReadPrice
	for _, breakpoint := range breakpoints {
		writeTokens := max(breakpoint.tokens-usage.readTokens-usage.writeTokens, 0)
		usage.writeTokens += writeTokens
		usage.tokenUnits += float64(writeTokens) * requestPrompt.properties.SelectWritePrice(breakpoint.ttlMs)
		if breakpoint.ttlMs >= requestPrompt.longTTLMs {
			usage.longWriteTokens += writeTokens
		}
		key, ttlMs := buildCacheKey(requestPrompt, breakpoint.prefix), breakpoint.ttlMs
		if existingEntry, isLive := c.findLiveEntry(key, requestPrompt.StartedAtMs); isLive {
			ttlMs = existingEntry.ttlMs
		}
		c[key] = cacheEntry{breakpoint.tokens, ttlMs, requestPrompt.StartedAtMs}
	}
	return usage
}

// readNearestEntry refreshes the nearest live entry within maxLookbackPositions of breakpoint and returns its token
// count, or 0 if there is no such entry.
func (c promptCache) readNearestEntry(requestPrompt *prompt, breakpoint cacheBreakpoint) int64 {
	for prefix := breakpoint.prefix; breakpoint.prefix.lastValue().cachePosition-prefix.lastValue().cachePosition < maxLookbackPositions; prefix = prefix.previous {
		key := buildCacheKey(requestPrompt, prefix)
		if entry, isLive := c.findLiveEntry(key, requestPrompt.StartedAtMs); isLive {
			entry.lastUsedMs = requestPrompt.StartedAtMs
			if c[key] = entry; prefix == nil || prefix == breakpoint.prefix {
				return min(entry.tokens, requestPrompt.countTokens())
			}
			return min(requestPrompt.countPrefixTokens(prefix), breakpoint.tokens)
		}
		if prefix == nil {
			break
		}
	}
	return 0
}
