package simulate

import (
	"github.com/secateur/secateur/internal/descriptor"
	"github.com/secateur/secateur/internal/wire"
)

// history is a transcript as one replay sends it, including the recall messages that the simulated agent inserted.
type history = chain[historyEntry]

// historyEntry is a message with cumulative totals of the history up to and including the message.
type historyEntry struct {
	*message
	prefixDigest                         wire.Digest
	cachePosition, cumulativeResultCount int
	// compactedCount is the number of leading messages that the model no longer reads after a provider-side compaction.
	compactedCount int
	// recalledWeight is the weight of the inserted recall messages, which are not in the log.
	recalledWeight int64
	// clearableWeight is the weight that clearing every tool result would remove.
	clearableWeight int64
	// view is the view of the latest request in which the message was new or was the last message.
	view *view
}

func appendHistory(prefix *history, newMessage *message) *history {
	entry := prefix.lastValue()
	if entry.message == nil || entry.role != descriptor.RoleResults || newMessage.role != descriptor.RoleResults {
		entry.cachePosition += newMessage.cachePositionCount
	}
	if newMessage.isRestart {
		entry.compactedCount, entry.recalledWeight = prefix.len(), 0
	}
	for _, result := range newMessage.results {
		entry.clearableWeight += result.computeClearableWeight()
	}
	entry.message, entry.prefixDigest, entry.cumulativeResultCount = newMessage, entry.prefixDigest.Extend(newMessage.digest), entry.cumulativeResultCount+len(newMessage.results)
	return prefix.appendValue(entry)
}

// prompt is one request in one replay.
type prompt struct {
	*call
	history *history
	// sharedPrefix is the prefix of history that an earlier request contained.
	sharedPrefix       *history
	view               *view
	staticPrefixTokens int64
}

// countPrefixTokens returns the token count of the pruned prompt up to the end of prefix.
func (p *prompt) countPrefixTokens(prefix *history) int64 {
	if prefix == nil {
		return p.promptTokens
	}
	entry := &prefix.value
	removedWeight := p.view.computePrefixEffect(prefix.length).removedWeight - p.view.computePrefixEffect(entry.compactedCount).removedWeight
	recordedTokens := p.promptTokens - (p.history.value.size.growthTokens - entry.size.growthTokens)
	return max(recordedTokens+p.convertToTokens(entry.recalledWeight-removedWeight), min(p.staticPrefixTokens, p.promptTokens))
}

func (p *prompt) countTokens() int64 { return p.countPrefixTokens(p.history) }
