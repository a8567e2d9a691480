package client

import (
	"slices"

	"github.com/zeebo/xxh3"

	"github.com/secateur/secateur/internal/wire"
)

// The client does not parse message formats, so its heuristics count messages.
const (
	// maxChangedTailMessages is the number of trailing messages that a conversation may change between two requests.
	maxChangedTailMessages = 3
	// maxStepMessages is the usual maximum that one reply and its tool results add. protectedTailMessages corresponds
	// to about three replies.
	maxStepMessages       = 8
	protectedTailMessages = 6
	// divergencePenalty is the number of common messages that one divergent message cancels in a state's rank.
	divergencePenalty = 2
)

// messageIdentity identifies one message of a history.
type messageIdentity struct {
	// hash covers only this message. It uses a fast, seeded function, because it never leaves the client.
	hash uint64
	// digest is the protocol's digest of the history up to and including this message.
	digest wire.Digest
}

// historyDiff is a call's messages compared with the history of a previous answer.
type historyDiff struct {
	messages      [][]byte
	previousState *branchState
	// commonCount is the length of the common prefix. addedIdentities covers the messages after it.
	commonCount     int
	addedIdentities []messageIdentity
}

func diffHistory(previousState *branchState, request *Request, seed uint64, isAppendOnly bool) *historyDiff {
	messages := request.Messages
	hashMessage := func(i int) uint64 {
		if len(request.Hashes) == len(messages) {
			return request.Hashes[i]
		}
		return xxh3.HashSeed(messages[i], seed)
	}
	diff := &historyDiff{messages: messages, previousState: previousState}
	maxCommonCount := min(len(previousState.identities), len(messages))
	isUnchanged := func(i int) bool { return hashMessage(i) == previousState.identities[i].hash }
	// A violation of isAppendOnly, such as a compaction, almost always changes the last cached message.
	if isAppendOnly && maxCommonCount > 0 && maxCommonCount == len(previousState.identities) && isUnchanged(maxCommonCount-1) {
		diff.commonCount = maxCommonCount
	}
	for diff.commonCount < maxCommonCount && isUnchanged(diff.commonCount) {
		diff.commonCount++
	}
	diff.addedIdentities = make([]messageIdentity, len(messages)-diff.commonCount)
	for i := range diff.addedIdentities {
		diff.addedIdentities[i].hash = hashMessage(diff.commonCount + i)
	}
	return diff
}

func (h *historyDiff) lookUpHash(i int) uint64 {
	if i < h.commonCount {
		return h.previousState.identities[i].hash
	}
	return h.addedIdentities[i-h.commonCount].hash
}

func (h *historyDiff) computeEnd() historyEnd {
	if len(h.messages) == 0 {
		return historyEnd{}
	}
	return historyEnd{len(h.messages), h.lookUpHash(len(h.messages) - 1)}
}

// rebaseOnClosestState returns the diff against the state that the history most likely continues. That choice affects
// only which messages are sent and which edits a degraded view uses; the pool selects the branch.
func (h *historyDiff) rebaseOnClosestState(otherStates []*branchState, cacheKey string) *historyDiff {
	includesSupersedingRequest := func(state *branchState) bool {
		end := state.supersededBy
		return end.messageCount > 0 && end.messageCount <= len(h.messages) && h.lookUpHash(end.messageCount-1) == end.lastHash
	}
	// A history that includes a request which changed the edits cannot continue any state from before that change.
	lastChangeLength := 0
	for _, otherState := range otherStates {
		if includesSupersedingRequest(otherState) {
			lastChangeLength = max(lastChangeLength, otherState.supersededBy.messageCount)
		}
	}
	computeRank := func(state *branchState, commonCount int) []int {
		intByBool := map[bool]int{true: 1}
		divergentCount, fitScore := len(state.identities)-commonCount, []int{0, commonCount}
		if divergentCount <= maxChangedTailMessages && len(h.messages)-commonCount <= maxStepMessages {
			fitScore = []int{1, commonCount - divergencePenalty*divergentCount}
		}
		// Compared in order: any common prefix, an equal cache key, a prefix that reaches the last change, and
		// fitScore. On a tie a superseded state wins, because a suspended conversation has the edits from before the
		// first change.
		return []int{min(commonCount, 1), intByBool[state.cacheKey == cacheKey], intByBool[commonCount >= lastChangeLength], fitScore[0], fitScore[1], intByBool[state.isSuperseded], -divergentCount * intByBool[state.isSuperseded]}
	}
	bestState, bestCommonCount := h.previousState, h.commonCount
	for _, otherState := range otherStates {
		commonCount := 0
		for commonCount < min(len(otherState.identities), len(h.messages)) && otherState.identities[commonCount].hash == h.lookUpHash(commonCount) {
			commonCount++
		}
		if !includesSupersedingRequest(otherState) && slices.Compare(computeRank(otherState, commonCount), computeRank(bestState, bestCommonCount)) > 0 {
			bestState, bestCommonCount = otherState, commonCount
		}
	}
	if bestState == h.previousState {
		return h
	}
	closestDiff := &historyDiff{messages: h.messages, previousState: bestState, commonCount: bestCommonCount, addedIdentities: make([]messageIdentity, len(h.messages)-bestCommonCount)}
	for i := range closestDiff.addedIdentities {
		closestDiff.addedIdentities[i].hash = h.lookUpHash(bestCommonCount + i)
	}
	return closestDiff
}

// isFork reports whether the history diverges from the previous one before its edits were made and well before its end,
// and adds too few messages to be a rewrite.
func (h *historyDiff) isFork() bool {
	return h.commonCount < h.previousState.editsSinceLength && len(h.previousState.identities)-h.commonCount > maxChangedTailMessages && len(h.messages)-h.commonCount <= maxStepMessages
}

// computeDigests sets the digests of addedIdentities. It returns CodeTooLarge if the history exceeds the pool's
// limits.
func (h *historyDiff) computeDigests() error {
	if len(h.messages) > wire.MaxHistoryMessages {
		return wire.Errorf(wire.CodeTooLarge, "the history has %d messages; the limit is %d", len(h.messages), wire.MaxHistoryMessages)
	}
	for i := h.commonCount; i < len(h.messages); i++ {
		if messageBytes := len(h.messages[i]); messageBytes > wire.MaxMessageBytes {
			return wire.Errorf(wire.CodeTooLarge, "message %d has %d bytes; the limit is %d", i, messageBytes, wire.MaxMessageBytes)
		}
	}
	digest := h.lookUpPrefixDigest(h.commonCount)
	for i, message := range h.messages[h.commonCount:] {
		digest = digest.Extend(wire.ComputeDigest(message))
		h.addedIdentities[i].digest = digest
	}
	return nil
}

// lookUpPrefixDigest returns the digest of the first messageCount messages.
func (h *historyDiff) lookUpPrefixDigest(messageCount int) wire.Digest {
	switch {
	case messageCount == 0:
		return 0
	case messageCount <= h.commonCount:
		return h.previousState.identities[messageCount-1].digest
	default:
		return h.addedIdentities[messageCount-h.commonCount-1].digest
	}
}

func (h *historyDiff) newBase(messageCount int) *wire.Base {
	return &wire.Base{Count: messageCount, Digest: h.lookUpPrefixDigest(messageCount).String()}
}

// findLongestCommonPrefix returns the length of the longest element of bases that is a prefix of this history.
func (h *historyDiff) findLongestCommonPrefix(bases []wire.Base) int {
	longestCount := 0
	for _, base := range bases {
		if base.Count > longestCount && base.Count <= len(h.messages) && base == *h.newBase(base.Count) {
			longestCount = base.Count
		}
	}
	return longestCount
}

// collectIdentities returns the identities of all messages. It appends in the spare capacity of the previous
// state's slice only if replacesPreviousState is true, so that two states never write to the same array elements.
func (h *historyDiff) collectIdentities(replacesPreviousState bool) []messageIdentity {
	prefix := h.previousState.identities[:h.commonCount]
	if h.commonCount < len(h.previousState.identities) || !replacesPreviousState {
		return slices.Concat(prefix, h.addedIdentities)
	}
	return append(prefix, h.addedIdentities...)
}
