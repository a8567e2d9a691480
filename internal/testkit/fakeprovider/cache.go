package fakeprovider

import (
	"regexp"
	"slices"
	"sync"
	"time"

	"github.com/tidwall/gjson"
)

// Prices, as multiples of the price of an uncached input token. They are the same for every model.
const (
	cacheReadPrice  = 0.1
	shortWritePrice = 1.25
	write1hPrice    = 2
	write12hPrice   = 2.5
)

const (
	maxLookbackPositions  = 20
	openAIMinCacheTokens  = 1024
	openAICacheStepTokens = 128
)

var (
	min512ModelPattern  = regexp.MustCompile(`claude-((opus|fable|mythos)-5|(sonnet|haiku)-5-[1-5])\b`)
	min2048ModelPattern = regexp.MustCompile(`claude-opus-4-7\b`)
	min4096ModelPattern = regexp.MustCompile(`claude-(opus-4-[56]|haiku-4-5)\b`)

	// paidWriteModelPattern matches GPT-5.6 and later, which bill cache writes.
	paidWriteModelPattern = regexp.MustCompile(`^gpt-(5\.([6-9]|\d\d)|[6-9])`)
)

// lookupMinCacheTokens returns the size of the shortest prefix that an Anthropic model caches.
func lookupMinCacheTokens(model string) int {
	switch {
	case min512ModelPattern.MatchString(model):
		return 512
	case min2048ModelPattern.MatchString(model):
		return 2048
	case min4096ModelPattern.MatchString(model):
		return 4096
	}
	return 1024
}

// A promptCache maps the chained digest of a prompt prefix to its TTL and last use. A request accesses it in two
// phases: computeCharge prices the request without modifying the cache, and store writes or renews the entries when a
// successful response begins. A failed request therefore leaves the cache unchanged.
type promptCache struct {
	mu           sync.Mutex
	entriesByKey map[string]cacheEntry
}

type cacheEntry struct {
	key        string
	ttl        time.Duration
	lastUsedAt time.Time
}

func (e cacheEntry) isLive(now time.Time) bool { return now.Before(e.lastUsedAt.Add(e.ttl)) }

// An inputCharge is the usage and cost of a request's input, and the cache entries to write or renew if the request
// succeeds.
type inputCharge struct {
	usage   Usage
	cost    float64
	entries []cacheEntry
}

// A promptPrefix identifies the prompt up to and including one block.
type promptPrefix struct {
	key    string
	tokens int
}

func (p *prompt) computePrefixes() []promptPrefix {
	prefixes := make([]promptPrefix, len(p.blocks))
	currentPrefix := promptPrefix{key: computeDigest(string(p.api), p.model())}
	settings := p.formatCacheSettings()
	for i, block := range p.blocks {
		fields := []string{currentPrefix.key, block.digest}
		if block.role == "user" || block.role == "assistant" {
			fields = append(fields, settings)
		}
		if block.kind == "tool_use" {
			// The key order of a tool input affects the cache key, although it does not affect a thinking signature.
			fields = append(fields, block.value.Get("input|@ugly").Raw)
		}
		currentPrefix = promptPrefix{computeDigest(fields...), currentPrefix.tokens + block.tokens}
		prefixes[i] = currentPrefix
	}
	return prefixes
}

// formatCacheSettings returns the request parameters whose change invalidates Anthropic's cache of the messages, but
// not of the tools and the system prompt. Images are not included: an image changes the prefix only from its own block
// onward.
func (p *prompt) formatCacheSettings() string {
	if p.api != Messages {
		return ""
	}
	return canonicalizeJSON(p.body.Get("[tool_choice,thinking.type,thinking.budget_tokens,output_config.effort]"), false)
}

func (c *promptCache) computeCharge(parsedPrompt *prompt, now time.Time) inputCharge {
	prefixes := parsedPrompt.computePrefixes()
	c.mu.Lock()
	defer c.mu.Unlock()
	isCached := func(i int) bool { return c.entriesByKey[prefixes[i].key].isLive(now) }
	computeVendorCharge := computeOpenAICharge
	if parsedPrompt.api == Messages {
		computeVendorCharge = computeAnthropicCharge
	}
	charge := computeVendorCharge(parsedPrompt, prefixes, isCached)
	charge.entries = parsedPrompt.listEntriesToStore(charge, prefixes, isCached)
	return charge
}

// store creates or renews entries as of requestTime. A live entry keeps the TTL that it was written with.
func (c *promptCache) store(entries []cacheEntry, requestTime time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.entriesByKey == nil {
		c.entriesByKey = map[string]cacheEntry{}
	}
	for _, entry := range entries {
		if existingEntry := c.entriesByKey[entry.key]; existingEntry.isLive(requestTime) {
			entry = existingEntry
		}
		if requestTime.After(entry.lastUsedAt) {
			entry.lastUsedAt = requestTime
		}
		c.entriesByKey[entry.key] = entry
	}
}

// computeAnthropicCharge prices the longest cache hit of any breakpoint as a read, the tokens from that hit to the last
// breakpoint as writes, and the remainder as uncached input. It ignores breakpoints below the model's minimum size.
func computeAnthropicCharge(parsedPrompt *prompt, prefixes []promptPrefix, isCached func(int) bool) inputCharge {
	var charge inputCharge
	var longPrefixTokens, cachedPrefixTokens int
	for i, block := range parsedPrompt.blocks {
		if len(block.breakpoints) == 0 || prefixes[i].tokens < lookupMinCacheTokens(parsedPrompt.model()) {
			continue
		}
		if hitIndex := parsedPrompt.findCachedBlock(i, isCached); hitIndex >= 0 {
			charge.usage.CacheReadTokens = max(charge.usage.CacheReadTokens, prefixes[hitIndex].tokens)
			charge.entries = append(charge.entries, cacheEntry{key: prefixes[hitIndex].key})
		}
		ttl := 5 * time.Minute
		cachedPrefixTokens = prefixes[i].tokens
		if slices.ContainsFunc(block.breakpoints, func(breakpoint gjson.Result) bool { return breakpoint.Get("ttl").Str == "1h" }) {
			ttl, longPrefixTokens = time.Hour, cachedPrefixTokens
		}
		charge.entries = append(charge.entries, cacheEntry{key: prefixes[i].key, ttl: ttl})
	}
	charge.usage.LongWriteTokens = max(0, longPrefixTokens-charge.usage.CacheReadTokens)
	charge.usage.ShortWriteTokens = cachedPrefixTokens - charge.usage.CacheReadTokens - charge.usage.LongWriteTokens
	charge.usage.UncachedTokens = parsedPrompt.countTokens() - cachedPrefixTokens
	charge.cost = charge.usage.computeCost(write1hPrice)
	return charge
}

// findCachedBlock returns the index of the last cached block within maxLookbackPositions of breakpointIndex, or -1.
// Consecutive tool_use blocks, or consecutive tool_result blocks, count as one position.
func (p *prompt) findCachedBlock(breakpointIndex int, isCached func(int) bool) int {
	for i, positionCount := breakpointIndex, 0; i >= 0 && positionCount < maxLookbackPositions; i-- {
		if isCached(i) {
			return i
		}
		blockType := p.blocks[i].kind
		continuesRun := i > 0 && p.blocks[i-1].kind == blockType && (blockType == "tool_use" || blockType == "tool_result")
		if !continuesRun {
			positionCount++
		}
	}
	return -1
}

// computeOpenAICharge applies OpenAI's caching rules. Models before GPT-5.6 cache every prefix that ends at a message
// boundary, free of charge. GPT-5.6 and later cache the whole prompt and the prefix at each breakpoint, and bill the
// write.
func computeOpenAICharge(parsedPrompt *prompt, prefixes []promptPrefix, isCached func(int) bool) inputCharge {
	// 30 minutes is the shortest TTL that the documentation leads a caller to expect.
	ttl := 30 * time.Minute
	hasPaidWrites := paidWriteModelPattern.MatchString(parsedPrompt.model())
	switch {
	case hasPaidWrites && parsedPrompt.body.Get("prompt_cache_options.ttl").Str == "12h":
		ttl = 12 * time.Hour
	case !hasPaidWrites && parsedPrompt.body.Get("prompt_cache_retention").Str == "in_memory":
		ttl = 5 * time.Minute
	}
	var charge inputCharge
	for i, prefix := range prefixes {
		if prefix.tokens < openAIMinCacheTokens {
			continue
		}
		if isCached(i) {
			charge.usage.CacheReadTokens = prefix.tokens
		}
		isWritePoint := i == len(prefixes)-1 || len(parsedPrompt.blocks[i].breakpoints) > 0
		if isCached(i) || !hasPaidWrites || isWritePoint {
			charge.entries = append(charge.entries, cacheEntry{key: prefix.key, ttl: ttl})
		}
	}
	switch {
	case !hasPaidWrites || len(charge.entries) == 0:
		charge.usage.CacheReadTokens -= charge.usage.CacheReadTokens % openAICacheStepTokens
		charge.usage.UncachedTokens = parsedPrompt.countTokens() - charge.usage.CacheReadTokens
	case ttl == 12*time.Hour:
		charge.usage.LongWriteTokens = parsedPrompt.countTokens() - charge.usage.CacheReadTokens
	default:
		charge.usage.ShortWriteTokens = parsedPrompt.countTokens() - charge.usage.CacheReadTokens
	}
	charge.cost = charge.usage.computeCost(write12hPrice)
	return charge
}

func (u Usage) computeCost(longWritePrice float64) float64 {
	return float64(u.UncachedTokens) + cacheReadPrice*float64(u.CacheReadTokens) +
		shortWritePrice*float64(u.ShortWriteTokens) + longWritePrice*float64(u.LongWriteTokens)
}
