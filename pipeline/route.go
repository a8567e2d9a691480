package pipeline

import (
	"cmp"
	"slices"

	"github.com/zeebo/xxh3"

	"github.com/secateur/secateur/internal/descriptor"
	"github.com/secateur/secateur/internal/wire"
)

// branchRoute selects the branch for a request that allows branches.
type branchRoute struct {
	// branchOverlap is the overlap with the branch that the request continues or forks. Its branch is nil if there is
	// no such branch.
	branchOverlap
	isContinuation bool
	// isResumption is true if the request may be the next request of a conversation that paused at the fork point while
	// another conversation, such as its sub-agent, extended the branch.
	isResumption bool
	// isRetry is true if the request may repeat an earlier request of the branch.
	isRetry  bool
	cacheKey uint64
	// cacheState is the estimated prompt cache state of the prefix that the request shares with existing branches.
	cacheState cacheState
}

func (s *session) routeRequest(request *Request) branchRoute {
	history, cacheKey := newRequestHistory(s.findBranch(request.SourceBranchID), request), xxh3.HashString(request.Wire.Branch.CacheKey)|1
	overlaps := make([]branchOverlap, 0, len(s.branches))
	for _, candidate := range s.branches {
		if !candidate.IsStaging {
			overlaps = append(overlaps, history.matchFromStart(candidate))
		}
	}
	if !request.Wire.Branch.IsBackfill || s.Group == GroupObserved {
		return history.chooseRoute(overlaps, cacheKey)
	}
	// The provider has already received a backfill request's view, so the request is routed to a branch that had that
	// view.
	sentView := request.Wire.Outcome.Branch
	route := history.chooseRoute(slices.Clone(overlaps), cacheKey)
	if route.branch == nil || !route.canProduceView(sentView) {
		for i, overlap := range overlaps {
			overlaps[i] = history.matchFromEnd(overlap)
		}
		if sourceRoute := history.chooseRoute(slices.DeleteFunc(overlaps, func(overlap branchOverlap) bool { return !overlap.canProduceView(sentView) }), cacheKey); sourceRoute.branch != nil {
			route = sourceRoute
		}
	}
	// Another conversation on that branch may have seen its later edits and must keep them.
	if route.isContinuation {
		hasOtherUnsentRounds := slices.ContainsFunc(route.UnsentRounds, func(round unsentRound) bool {
			return round.Version > sentView.ViewVersion && round.RequestID != request.Wire.ID
		})
		route.isContinuation = !hasOtherUnsentRounds && route.findAcceptedView() <= sentView.ViewVersion && !route.hasEditsFrom(sentView.EditsEnd+route.branchEnd-route.requestEnd, sentView)
	}
	route.isResumption = false
	return route
}

// canProduceView reports whether sentView can have come from this branch.
func (o branchOverlap) canProduceView(sentView *wire.BranchOutcome) bool {
	return o.hasViewVersion(sentView.ViewVersion) && (sentView.EditsEnd == 0 || o.hasEditsFrom(sentView.EditsEnd-1+o.branchEnd-o.requestEnd, sentView))
}

// hasEditsFrom reports whether the branch, at the version of sentView, edits the message at messageIndex or a later
// message.
func (b *branch) hasEditsFrom(messageIndex int, sentView *wire.BranchOutcome) bool {
	return sentView.EditsEnd > 0 && slices.ContainsFunc(b.Slots[b.findFirstSlot(messageIndex):], func(storedSlot slot) bool { return storedSlot.Replacement.findAtVersion(sentView.ViewVersion).isEdit() })
}

func (h *requestHistory) chooseRoute(overlaps []branchOverlap, cacheKey uint64) branchRoute {
	// A conversation's next request contains its entire previous request and at most one more reply.
	var continuation branchOverlap
	// A backup copy serves a conversation that paused there, not the conversation that extended the original branch.
	isSupersededCopy := func(backupOverlap branchOverlap) bool {
		return backupOverlap.isUnusedCopy() && slices.ContainsFunc(overlaps, func(overlap branchOverlap) bool {
			return overlap.matchesCacheKey(cacheKey) && overlap.requestEnd > max(backupOverlap.requestEnd, h.lastReplyIndex+1)
		})
	}
	for _, overlap := range overlaps {
		extendsBranch := overlap.containsBranchEnd() && !overlap.hasGap && overlap.matchesCacheKey(cacheKey)
		addsAtMostOneReply := h.previousReplyIndex < overlap.requestEnd
		isNextRequest := extendsBranch && addsAtMostOneReply && !isSupersededCopy(overlap)
		if isNextRequest && (continuation.branch == nil || cmp.Or(overlap.requestEnd-continuation.requestEnd, compareLastUse(overlap.branch, continuation.branch)) > 0) {
			continuation = overlap
		}
	}
	if continuation.branch != nil {
		return branchRoute{branchOverlap: continuation, isContinuation: true, cacheKey: cacheKey, cacheState: continuation.estimateCacheState()}
	}
	for i, overlap := range overlaps {
		if !overlap.containsBranchEnd() && !overlap.hasGap {
			overlaps[i] = h.matchFromEnd(overlap)
		}
	}
	if overlaps = slices.DeleteFunc(overlaps, func(overlap branchOverlap) bool { return overlap.requestEnd == 0 }); len(overlaps) == 0 {
		return branchRoute{cacheKey: cacheKey}
	}
	reachesLastReply := func(overlap branchOverlap) bool {
		return !overlap.hasGap && overlap.requestEnd >= h.lastReplyIndex && h.lastReplyIndex > 0
	}
	// Two conversations can make the same call, so a last reply that is shared without its result does not count.
	scoreOverlap := func(overlap branchOverlap) int {
		endsAtLastReply := reachesLastReply(overlap) && overlap.requestEnd == h.lastReplyIndex+1
		divergesAtResult := endsAtLastReply && overlap.requestEnd < h.len() && !overlap.containsBranchEnd()
		return overlap.countSharedMessages() - int(selectFlag(divergesAtResult, 1))
	}
	bestOverlap := slices.MaxFunc(overlaps, func(a, b branchOverlap) int {
		return cmp.Or(compareBools(reachesLastReply(a), reachesLastReply(b)), scoreOverlap(a)-scoreOverlap(b), compareBools(a.containsBranchEnd(), b.containsBranchEnd()), compareBools(a.matchesCacheKey(cacheKey), b.matchesCacheKey(cacheKey)),
			h.findResumeStart(a)-h.findResumeStart(b), b.countUnsharedMessages()-a.countUnsharedMessages(), compareLastUse(a.branch, b.branch))
	})
	route := branchRoute{branchOverlap: bestOverlap, cacheKey: cacheKey, cacheState: bestOverlap.estimateCacheState()}
	containsEnd, hasSameCacheKey := bestOverlap.containsBranchEnd(), bestOverlap.matchesCacheKey(cacheKey)
	isGapWithoutNewReply := bestOverlap.hasGap && h.lastReplyIndex < bestOverlap.requestEnd
	isProperPrefix := !containsEnd && !bestOverlap.hasGap && bestOverlap.requestEnd == h.len()
	route.isContinuation = containsEnd && hasSameCacheKey && bestOverlap.isWithinSlidingLimit() && !isGapWithoutNewReply
	route.isResumption = !containsEnd && h.canResume(bestOverlap)
	route.isRetry = isProperPrefix && hasSameCacheKey && bestOverlap.mayEndAtEarlierRequest()
	for _, overlap := range overlaps {
		if overlap.matchesCacheKey(cacheKey) && !hasSameCacheKey {
			route.cacheState = route.cacheState.mergeAccess(overlap.estimateCacheState())
		}
	}
	return route
}

// mayEndAtEarlierRequest reports whether an earlier request can have ended where the overlap ends: at or after the
// branch's InitialEnd, or directly before a reply.
func (o branchOverlap) mayEndAtEarlierRequest() bool {
	return o.branchEnd >= o.InitialEnd || isReply(o.lookupRole(o.branchEnd))
}

func compareBools(a, b bool) int { return int(selectFlag(a, 1)) - int(selectFlag(b, 1)) }

// isUnusedCopy reports whether b is a backup copy that has received no request.
func (b *branch) isUnusedCopy() bool {
	return b.ParentID != nil && len(b.Decisions) == 1 && b.Decisions[0].Revision == 0
}

func (b *branch) matchesCacheKey(cacheKey uint64) bool {
	return b.CacheKey == cacheKey || b.CacheKey == 0
}

// findResumeStart returns the branch's InitialEnd if the request's predecessor can have been a request of that branch,
// or -1.
func (h *requestHistory) findResumeStart(overlap branchOverlap) int {
	predecessorEnd := h.lastReplyIndex + overlap.branchEnd - overlap.requestEnd
	if h.lastReplyIndex < 0 || predecessorEnd > overlap.branchEnd || predecessorEnd < overlap.InitialEnd {
		return -1
	}
	return overlap.InitialEnd
}

// canResume distinguishes a resumed conversation from a retry and from a new fork. A resumed conversation continues
// without user input: the side on which a user message interrupts is the new fork.
func (h *requestHistory) canResume(overlap branchOverlap) bool {
	isUserInterruption := func(previousRole, role descriptor.Role) bool {
		return role == descriptor.RoleUser && !isReply(previousRole)
	}
	switch {
	case h.findResumeStart(overlap) < 0:
		return false
	case isUserInterruption(overlap.lookupRole(overlap.branchEnd-1), overlap.lookupRole(overlap.branchEnd)):
		return true
	}
	return overlap.requestEnd < h.len() && !isUserInterruption(h.lookupRole(overlap.requestEnd-1), h.lookupRole(overlap.requestEnd))
}

// hasEditedContinuation reports whether a request to addressedSession continues a branch of s and would lose that
// branch's edits.
func (s *session) hasEditedContinuation(addressedSession *session, request *Request) bool {
	history := newRequestHistory(addressedSession.findBranch(request.SourceBranchID), request)
	return slices.ContainsFunc(s.branches, func(candidate *branch) bool {
		overlap := history.matchFromStart(candidate)
		if !overlap.containsBranchEnd() {
			overlap = history.matchFromEnd(overlap)
		}
		return candidate.replacementCount > 0 && overlap.containsBranchEnd() && overlap.isWithinSlidingLimit()
	})
}
