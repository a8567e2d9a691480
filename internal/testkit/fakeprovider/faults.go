package fakeprovider

import (
	"math"
	"slices"
	"strconv"
	"strings"
)

// Faults are injected deviations from the behaviour that the providers' documentation states or implies.
type Faults struct {
	// IgnoresAddedBreakpoints honours cache breakpoints only where agents set them: before the history, and in its last
	// two messages.
	IgnoresAddedBreakpoints bool
	// ExpiresEarlyEntries renews only the longest cache entry that a request reads.
	ExpiresEarlyEntries bool
	// KeepSkipsExcluded does not count the uses of excluded tools towards the keep parameter of server-side clearing.
	KeepSkipsExcluded bool
	// KeepOffset is added to the keep parameter of server-side clearing.
	KeepOffset int
	// TokenMultiplier scales the token count of every prompt block. Zero means 1.
	TokenMultiplier float64
}

func (f Faults) scaleTokens(tokens int) int {
	if f.TokenMultiplier == 0 {
		return tokens
	}
	return int(math.Ceil(float64(tokens) * f.TokenMultiplier))
}

// removeAddedBreakpoints implements Faults.IgnoresAddedBreakpoints. It runs after validation, so that validation sees
// all breakpoints.
func (p *prompt) removeAddedBreakpoints() {
	if !p.faults.IgnoresAddedBreakpoints || len(p.blocks) == 0 {
		return
	}
	lastMessageIndex := p.blocks[len(p.blocks)-1].parseMessageIndex()
	for i, block := range p.blocks {
		isStaticPrefix := block.role == "system" || block.role == "developer" || block.role == "tools"
		if !isStaticPrefix && block.parseMessageIndex() < lastMessageIndex-1 {
			p.blocks[i].breakpoints = nil
		}
	}
}

// parseMessageIndex returns the index of the block's message, which is the first number in the block's path.
func (b promptBlock) parseMessageIndex() int {
	for segment := range strings.FieldsFuncSeq(b.path, func(char rune) bool { return strings.ContainsRune(".[]", char) }) {
		if index, err := strconv.Atoi(segment); err == nil {
			return index
		}
	}
	return 0
}

// listEntriesToStore returns the cache entries that a request renews or writes. A cache hit also renews every live
// entry for a shorter prefix. The documentation does not state this, but recorded sessions show it.
func (p *prompt) listEntriesToStore(charge inputCharge, prefixes []promptPrefix, isCached func(int) bool) []cacheEntry {
	for i, prefix := range prefixes {
		switch {
		case prefix.tokens >= charge.usage.CacheReadTokens:
		case p.faults.ExpiresEarlyEntries:
			charge.entries = slices.DeleteFunc(charge.entries, func(entry cacheEntry) bool { return entry.key == prefix.key })
		case isCached(i):
			charge.entries = append(charge.entries, cacheEntry{key: prefix.key})
		}
	}
	return charge.entries
}
