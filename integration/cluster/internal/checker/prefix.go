package checker

import (
	"slices"
	"time"

	"github.com/secateur/secateur/internal/wire"
)

// conversationState tracks the latest call of a conversation, and the last call that the provider accepted.
type conversationState struct {
	latestCall, acceptedCall *Call
	// hasRound and hasDegradedCall describe the calls from acceptedCall onwards.
	hasRound, hasDegradedCall bool
}

// checkCalls verifies that no call failed and that prefixes are stable. Like the provider's cache, it keeps the last
// accepted request of each conversation, and compares the next request with it.
func (rc *runChecker) checkCalls() {
	stateByConversation := map[int]conversationState{}
	for callIndex, call := range rc.Calls {
		if call.Failure != "" {
			rc.reportViolation(RuleNoFailures, "call %d failed%s", callIndex, rc.formatRecentCalls(callIndex))
		}
		// A conversation whose latest call has an identical history is indistinguishable from this one, so both share
		// one state.
		previousState, equivalentIDs := stateByConversation[call.ConversationID], []int{call.ConversationID}
		for conversationID, candidateState := range stateByConversation {
			if slices.Equal(candidateState.latestCall.History, call.History) {
				previousState, equivalentIDs = candidateState, append(equivalentIDs, conversationID)
			}
		}
		if previousState.acceptedCall != nil {
			rc.checkPrefix(callIndex, previousState)
		}
		nextState := conversationState{call, previousState.acceptedCall, previousState.hasRound || rc.hasOpenedRound(call) || call.AttemptCount > 1, previousState.hasDegradedCall || call.IsDegraded()}
		if call.IsAccepted {
			nextState = conversationState{call, call, false, call.IsDegraded()}
		}
		for _, conversationID := range equivalentIDs {
			stateByConversation[conversationID] = nextState
		}
	}
}

// hasOpenedRound reports whether call committed a round. For a rejected call it also checks the log, because the reason
// for a prompt that was too long only says why no further round was possible.
func (rc *runChecker) hasOpenedRound(call *Call) bool {
	if call.Reason == wire.ReasonPruned || call.IsAccepted || call.IsDegraded() || rc.lacksLog {
		return call.Reason == wire.ReasonPruned
	}
	commits := rc.findCommits(call) // checkCommits reports missing commits.
	return len(commits) == 0 || slices.ContainsFunc(commits, func(commit Commit) bool { return commit.Reason == wire.ReasonPruned })
}

// checkPrefix compares the edits of a call with those of the conversation's last accepted call. A round may change them
// in mode auto or on a cold cache. A change that an outage, a reported loss or an old retry explains is counted. Any
// other change is a violation.
func (rc *runChecker) checkPrefix(callIndex int, previousState conversationState) {
	call, acceptedCall := rc.Calls[callIndex], previousState.acceptedCall
	prefixEdits := slices.DeleteFunc(slices.Clone(call.Edits), func(edit Edit) bool { return edit.Index >= len(acceptedCall.History) })
	if !call.IsAccepted || call.AttemptCount > 1 || previousState.hasRound || slices.Equal(prefixEdits, acceptedCall.Edits) {
		return
	}
	isRound := call.Reason == wire.ReasonPruned
	switch {
	case isRound && (rc.IsAuto || call.EndTime.Sub(acceptedCall.StartTime) >= rc.CacheTTL):
	case call.IsDegraded() && (call.ProxyPID != acceptedCall.ProxyPID || previousState.hasDegradedCall):
		rc.Counts["prefix changed: degraded, at a proxy without the latest edits"]++
	case call.IsDegraded():
		rc.reportViolation(RuleStablePrefix, "degraded call %d changed the edits, although its proxy had the latest ones%s", callIndex, rc.formatRecentCalls(callIndex))
	case previousState.hasDegradedCall:
		rc.Counts["prefix changed: after a degraded request of its own"]++
	case rc.hasBackfillBetween(acceptedCall, call):
		rc.Counts["prefix changed: a degraded request was backfilled"]++
	case acceptedCall.AttemptCount > 1 && call.ProxyPID != acceptedCall.ProxyPID && rc.wasDisconnected(acceptedCall.ProxyPID, acceptedCall.StartTime, call.StartTime):
		rc.Counts["prefix changed: a disconnected proxy could not report a rejection"]++
	case rc.hasReportedLossBetween(acceptedCall.StartTime, call.EndTime):
		rc.Counts["prefix changed: after a reported loss"]++
	case !isRound && rc.inheritsLaterRound(acceptedCall, call):
		rc.Counts["prefix changed: an old retry shares a later round of its history"]++
	case isRound:
		rc.reportViolation(RuleWarmCache, "call %d opened a round %s after an accepted request, within the cache TTL%s", callIndex, call.EndTime.Sub(acceptedCall.StartTime), rc.formatRecentCalls(callIndex))
	default:
		rc.reportViolation(RuleStablePrefix, "call %d changed the edits of the accepted prefix%s", callIndex, rc.formatRecentCalls(callIndex))
	}
}

// inheritsLaterRound reports whether retryCall repeats originalCall at a time when a round is allowed, keeps every
// message edited that originalCall edited, and has only edits that the provider has accepted since then for the same
// history prefix.
func (rc *runChecker) inheritsLaterRound(originalCall, retryCall *Call) bool {
	if !slices.Equal(originalCall.History, retryCall.History) || !rc.IsAuto && retryCall.EndTime.Sub(originalCall.StartTime) < rc.CacheTTL {
		return false
	}
	isDropped := func(edit Edit) bool { return !slices.Contains(retryCall.Edits.listIndexes(), edit.Index) }
	isNeverAccepted := func(edit Edit) bool {
		return !slices.ContainsFunc(rc.Calls, func(call *Call) bool {
			return call.IsAccepted && !call.StartTime.Before(originalCall.StartTime) && call.StartTime.Before(retryCall.StartTime) && slices.Contains(call.Edits, edit) &&
				edit.Index < min(len(call.History), len(retryCall.History)) && slices.Equal(call.History[:edit.Index+1], retryCall.History[:edit.Index+1])
		})
	}
	return !slices.ContainsFunc(originalCall.Edits, isDropped) && !slices.ContainsFunc(retryCall.Edits, isNeverAccepted)
}

// wasDisconnected reports whether the proxy served a degraded call of any session between startTime and endTime.
func (rc *runChecker) wasDisconnected(proxyPID int, startTime, endTime time.Time) bool {
	return slices.ContainsFunc(rc.Sessions, func(session *Session) bool {
		return slices.ContainsFunc(session.Calls, func(call *Call) bool {
			return call.ProxyPID == proxyPID && call.IsDegraded() && call.EndTime.After(startTime) && call.StartTime.Before(endTime)
		})
	})
}

// hasBackfillBetween reports whether a degraded call, whose history is a prefix of laterCall's, was stored in the log
// between earlierCall and laterCall.
func (rc *runChecker) hasBackfillBetween(earlierCall, laterCall *Call) bool {
	return slices.ContainsFunc(rc.Calls, func(call *Call) bool {
		isHistoryPrefix := len(call.History) <= len(laterCall.History) && slices.Equal(call.History, laterCall.History[:len(call.History)])
		if !call.IsDegraded() || !isHistoryPrefix || call.StartTime.After(laterCall.StartTime) {
			return false
		}
		return rc.lacksLog || slices.ContainsFunc(rc.findCommits(call), func(commit Commit) bool {
			return commit.StoredAt.After(earlierCall.StartTime) && commit.StoredAt.Before(laterCall.EndTime)
		})
	})
}
