package fakeprovider

import (
	"hash/maphash"
	"strings"
	"sync/atomic"

	"github.com/tidwall/gjson"
)

// A blockSummary holds the properties that depend only on a block's role and raw JSON.
type blockSummary struct {
	inputHashes        [2]uint64 // two independent hashes of the role and the raw JSON
	kind, digest       string
	tokens             int
	mayHaveBreakpoints bool
}

// summaryCache is a direct-mapped cache of recent summaries, indexed by the first input hash. It avoids repeated
// parsing, because each request contains nearly all blocks of the previous request.
var (
	summaryCache     [1 << 14]atomic.Pointer[blockSummary]
	summaryHashSeeds = [2]maphash.Seed{maphash.MakeSeed(), maphash.MakeSeed()}
)

func summarizeBlock(role string, value gjson.Result) *blockSummary {
	var inputHashes [2]uint64
	for i, seed := range summaryHashSeeds {
		inputHashes[i] = maphash.Comparable(seed, [2]string{role, value.Raw})
	}
	cacheSlot := &summaryCache[inputHashes[0]%uint64(len(summaryCache))]
	if cachedSummary := cacheSlot.Load(); cachedSummary != nil && cachedSummary.inputHashes == inputHashes {
		return cachedSummary
	}
	canonicalJSON := canonicalizeJSON(value, true)
	summary := &blockSummary{inputHashes: inputHashes, kind: strings.Clone(value.Get("type").Str), digest: computeDigest(role, canonicalJSON)}
	// Both breakpoint keys contain "cache_", unless they use Unicode escapes.
	summary.mayHaveBreakpoints = strings.Contains(value.Raw, "cache_") || strings.Contains(value.Raw, `\u`)
	if role == "tools" {
		summary.tokens = CountTextTokens(canonicalJSON)
	} else {
		charCount, imageCount := measureContent(value)
		summary.tokens = convertCharsToTokens(charCount) + imageCount*ImageTokens
	}
	cacheSlot.Store(summary)
	return summary
}
