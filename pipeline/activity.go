package pipeline

import (
	"slices"

	"github.com/secateur/secateur/internal/ledger"
	"github.com/secateur/secateur/internal/settings"
)

// maxRepeatDistance bounds the number of calls searched for an identical earlier call.
const maxRepeatDistance = 256

func (c *call) isRecall() bool { return settings.IsRecall(c.Tool, c.ExtraNames...) }

// isRecallOnlyReply reports whether the last reply contains only recall calls, in which case the request would not
// exist without Secateur.
func (b *branch) isRecallOnlyReply() bool {
	if len(b.replyStarts) == 0 {
		return false
	}
	replyCalls := b.Calls[b.findFirstCall(int(b.replyStarts[len(b.replyStarts)-1])):]
	return len(replyCalls) > 0 && !slices.ContainsFunc(replyCalls, func(toolCall call) bool { return !toolCall.isRecall() })
}

// countAgentActivity counts the recalls, repeated calls, compactions and turns since the previous request, from the
// last reply and the messages after it. A history that did not grow is a retry and counts nothing.
func (tx *transaction) countAgentActivity(previousSession *session, hasHistoryGrown bool) (counts ledger.Counts) {
	if !hasHistoryGrown {
		return counts
	}
	replyIndex := -1
	if len(tx.replyStarts) > 0 {
		replyIndex = int(tx.replyStarts[len(tx.replyStarts)-1])
	}
	firstCallIndex := tx.findFirstCall(max(0, replyIndex))
	earlierCalls, replyCalls := tx.Calls[max(0, firstCallIndex-maxRepeatDistance):firstCallIndex], tx.Calls[firstCallIndex:]
	for i := range replyCalls[:min(len(replyCalls), maxRepeatDistance)] {
		if toolCall := &replyCalls[i]; toolCall.isRecall() {
			counts.RecallCount++
		} else if toolCall.isRepeat(earlierCalls) {
			counts.RepeatedCallCount++
		}
	}
	counts.CompactionCount = boolToCount(tx.isCompaction(previousSession, replyIndex))
	// The first message of an additional conversation in the session is a sub-agent's task or a summary, not a user
	// turn.
	hasUserMessage := replyIndex >= 0 && len(replyCalls) == 0 && len(tx.turnStarts) > 0 && int(tx.turnStarts[len(tx.turnStarts)-1]) > replyIndex
	counts.TurnCount = boolToCount(tx.session.RootSessionID == "" && (hasUserMessage || previousSession.Pricing == nil))
	return counts
}

func (c *call) isRepeat(earlierCalls []call) bool {
	for i := len(earlierCalls) - 1; i >= 0 && c.ArgumentsHash != 0; i-- {
		if earlierCalls[i].ArgumentsHash == c.ArgumentsHash && earlierCalls[i].Tool == c.Tool && slices.Equal(earlierCalls[i].ExtraNames, c.ExtraNames) {
			return true
		}
	}
	return false
}

// isCompaction reports whether the provider compacted the history, or the agent replaced it with a history of less than
// half the size.
func (tx *transaction) isCompaction(previousSession *session, replyIndex int) bool {
	previousBranch := previousSession.findBranch(tx.ID)
	if previousBranch != nil && len(previousBranch.Messages) > 0 && tx.compactionIndex > previousBranch.compactionIndex {
		return true
	}
	if previousBranch == nil {
		previousBranch = previousSession.findCurrentBranch()
	}
	if tx.findHistoryEnd() == 0 {
		return false
	}
	isComparable := len(previousBranch.replyStarts) > 0 && previousBranch.matchesCacheKey(tx.CacheKey)
	isBelowHalfSize := 2*(tx.weight+tx.removedChars) < previousBranch.weight+previousBranch.removedChars
	if !isComparable || !isBelowHalfSize {
		return false
	}
	// A history that was only truncated, or that restarts the same task, has the same message at this index as
	// previousBranch.
	messageIndex := tx.findHistoryEnd() - 1
	if replyIndex >= 0 {
		messageIndex = replyIndex
	}
	return messageIndex >= len(previousBranch.Messages) || previousBranch.Messages[messageIndex].Key != tx.Messages[messageIndex].Key
}
