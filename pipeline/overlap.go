package pipeline

import (
	"sort"

	"github.com/secateur/secateur/internal/descriptor"
	"github.com/secateur/secateur/internal/wire"
)

// breakpointTailLength is the number of trailing messages in which clients place moving cache breakpoints.
const breakpointTailLength = 3

// A request does not continue a branch if it omits more than 1/slidingWindowDivisor of the branch and more than
// slidingWindowMessages messages.
const (
	slidingWindowDivisor  = 4
	slidingWindowMessages = 4
)

// requestHistory is a request's complete history: a prefix of a stored branch, followed by the new messages.
type requestHistory struct {
	format                    wire.Format
	keptMessages, newMessages []message
	// lastReplyIndex and previousReplyIndex are the start indexes of the last two replies, or -1.
	lastReplyIndex, previousReplyIndex int
	// indexByDigestPair locates two adjacent messages before the last reply, and digestSet holds every message's digest
	// and key. Both are built lazily.
	indexByDigestPair map[[2]wire.Digest]int
	digestSet         map[wire.Digest]bool
}

func newRequestHistory(source *branch, request *Request) *requestHistory {
	history := &requestHistory{format: request.Wire.Format, keptMessages: source.Messages[:request.KeepCount], newMessages: make([]message, len(request.NewMessages)), lastReplyIndex: -1, previousReplyIndex: -1}
	for i := range request.NewMessages {
		messageDescriptor := &request.NewMessages[i]
		history.newMessages[i] = message{Digest: messageDescriptor.Digest, Key: messageDescriptor.Key, Role: resolveRole(history.lookupRole(request.KeepCount+i-1), messageDescriptor.Role)}
	}
	for i := history.len() - 1; i >= 0 && history.previousReplyIndex < 0; i-- {
		switch {
		case history.getMessage(i).Role != descriptor.RoleAssistant:
		case history.lastReplyIndex < 0:
			history.lastReplyIndex = i
		default:
			history.previousReplyIndex = i
		}
	}
	return history
}

func (h *requestHistory) len() int { return len(h.keptMessages) + len(h.newMessages) }

func (h *requestHistory) getMessage(i int) *message {
	if i < len(h.keptMessages) {
		return &h.keptMessages[i]
	}
	return &h.newMessages[i-len(h.keptMessages)]
}

func (h *requestHistory) lookupRole(i int) descriptor.Role {
	if i < 0 || i >= h.len() {
		return descriptor.RoleOther
	}
	return h.getMessage(i).Role
}

// branchOverlap describes the messages that a request and a branch have in common.
type branchOverlap struct {
	*branch
	// identicalCount is the number of leading messages with identical bytes.
	identicalCount int
	// The last common message is at index branchEnd-1 in the branch and requestEnd-1 in the request.
	branchEnd, requestEnd int
	// hasGap is true if the histories differ before the last common message.
	hasGap bool
	// missingMessageCount counts the branch's messages before branchEnd that the request omits, and
	// missingReplacementCount counts their replacements.
	missingMessageCount, missingReplacementCount int
}

// containsBranchEnd reports whether the request contains the last messages of the branch.
func (o branchOverlap) containsBranchEnd() bool {
	return o.branchEnd > 0 && o.branchEnd >= o.findHistoryEnd()
}

// countSharedMessages estimates how many of the request's messages the branch contains.
func (o branchOverlap) countSharedMessages() int {
	return min(o.requestEnd, o.branchEnd-o.missingMessageCount)
}

// isWithinSlidingLimit distinguishes a sliding window from a compaction, and from an unrelated conversation that ends
// with the same messages.
func (o branchOverlap) isWithinSlidingLimit() bool {
	omitsFewMessages := o.missingMessageCount <= max(slidingWindowMessages, o.branchEnd/slidingWindowDivisor)
	omitsFewReplacements := o.missingReplacementCount <= max(slidingWindowMessages/2, o.replacementCount/slidingWindowDivisor)
	omitsAllReplacements := o.replacementCount != 0 && o.missingReplacementCount >= o.replacementCount
	return omitsFewMessages && omitsFewReplacements && !omitsAllReplacements
}

func (o branchOverlap) countUnsharedMessages() int { return o.findHistoryEnd() - o.branchEnd }

// matchFromStart compares both histories from their first message. A binary search on prefix digests avoids scanning a
// long common prefix.
func (h *requestHistory) matchFromStart(candidate *branch) branchOverlap {
	overlap, branchMessages := branchOverlap{branch: candidate}, candidate.selectMessages(h.format)
	overlap.identicalCount = sort.Search(min(len(h.keptMessages), len(branchMessages)), func(i int) bool { return h.keptMessages[i].PrefixDigest != branchMessages[i].PrefixDigest })
	overlap.branchEnd, overlap.requestEnd = overlap.identicalCount, overlap.identicalCount
	h.extendOverlap(&overlap)
	return overlap
}

func (h *requestHistory) extendOverlap(overlap *branchOverlap) {
	branchMessages := overlap.selectMessages(h.format)
	for ; overlap.branchEnd < len(branchMessages) && overlap.requestEnd < h.len(); overlap.branchEnd, overlap.requestEnd = overlap.branchEnd+1, overlap.requestEnd+1 {
		branchMessage, requestMessage := &branchMessages[overlap.branchEnd], h.getMessage(overlap.requestEnd)
		isSameMessage := branchMessage.Digest == requestMessage.Digest || branchMessage.Key != 0 && branchMessage.Key == requestMessage.Key
		// Format version 1 stores no key, so a difference in the last messages is attributed to a moved cache
		// breakpoint.
		mayHaveMovedBreakpoint := branchMessage.Key == 0 && overlap.branchEnd >= len(branchMessages)-breakpointTailLength && branchMessage.Role == requestMessage.Role
		if !isSameMessage && !mayHaveMovedBreakpoint {
			return
		}
	}
}

// matchFromEnd finds the latest part of the branch that occurs later in the request, as after a rewritten first message
// or a compaction. A match requires two consecutive messages, because single messages recur. The last reply is normally
// new, so it can only extend a match.
func (h *requestHistory) matchFromEnd(overlap branchOverlap) branchOverlap {
	if h.indexByDigestPair == nil {
		h.indexByDigestPair = make(map[[2]wire.Digest]int, 2*max(0, h.lastReplyIndex))
		for i := 1; i < h.lastReplyIndex; i++ {
			firstMessage, secondMessage := h.getMessage(i-1), h.getMessage(i)
			h.indexByDigestPair[[2]wire.Digest{firstMessage.Key, secondMessage.Key}], h.indexByDigestPair[[2]wire.Digest{firstMessage.Digest, secondMessage.Digest}] = i, i
		}
	}
	branchMessages := overlap.selectMessages(h.format)
	for j := len(branchMessages) - 1; j > overlap.branchEnd; j-- {
		firstMessage, secondMessage := &branchMessages[j-1], &branchMessages[j]
		i, found := h.indexByDigestPair[[2]wire.Digest{firstMessage.Digest, secondMessage.Digest}]
		if !found && firstMessage.Key != 0 && secondMessage.Key != 0 {
			i, found = h.indexByDigestPair[[2]wire.Digest{firstMessage.Key, secondMessage.Key}]
		}
		if found && i >= overlap.requestEnd {
			h.countMissingMessages(&overlap, j)
			overlap.branchEnd, overlap.requestEnd, overlap.hasGap = j+1, i+1, true
			h.extendOverlap(&overlap)
			break
		}
	}
	return overlap
}

func (h *requestHistory) countMissingMessages(overlap *branchOverlap, endIndex int) {
	if h.digestSet == nil {
		h.digestSet = make(map[wire.Digest]bool, 2*h.len())
		for i := range h.len() {
			h.digestSet[h.getMessage(i).Key], h.digestSet[h.getMessage(i).Digest] = true, true
		}
	}
	for j := overlap.branchEnd; j < endIndex; j++ {
		if message := &overlap.Messages[j]; h.digestSet[message.Digest] || message.Key != 0 && h.digestSet[message.Key] {
			continue
		}
		overlap.missingMessageCount++
		for i := overlap.findFirstSlot(j); i < len(overlap.Slots) && int(overlap.Slots[i].MessageIndex) == j; i++ {
			if overlap.Slots[i].Replacement != nil {
				overlap.missingReplacementCount++
			}
		}
	}
}
