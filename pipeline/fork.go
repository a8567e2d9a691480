package pipeline

import (
	"cmp"
	"fmt"
	"slices"
)

// branchCreation creates a branch: a copy of its parent, or an empty branch.
type branchCreation struct {
	ParentID  *uint64 `json:"parent,omitempty"`
	IsStaging bool    `json:"staging,omitempty"`
	// IsBackupCopy is true for a copy that no request was routed to. The copy inherits its parent's last use time.
	IsBackupCopy bool `json:"aside,omitempty"`
}

// historyPlacement describes the position of a new history relative to the previous history.
type historyPlacement struct {
	// IndexShift is the offset by which the shared messages moved.
	IndexShift      int    `json:"shift,omitempty"`
	PreviousEnd     int    `json:"previousEnd,omitempty"`
	CacheKey        uint64 `json:"cache,omitempty"`
	IsSlidingWindow bool   `json:"slides,omitempty"`
	// CacheState is set on a branch's first request.
	CacheState *cacheState `json:"warmth,omitempty"`
}

func (s *session) applyBranchCreation(branchID uint64, creation *branchCreation) error {
	if branchID <= s.LastBranchID {
		return fmt.Errorf("create branch: got ID %d, expected an ID above %d", branchID, s.LastBranchID)
	}
	s.acquireOwnership()
	newBranch := new(branch)
	if creation.ParentID != nil {
		parent := s.findBranch(*creation.ParentID)
		if parent == nil {
			return fmt.Errorf("create branch %d: parent branch %d not found", branchID, *creation.ParentID)
		}
		if parent.ownerToken == s.ownerToken {
			parent.ownsHistory, parent.ownsSlots = false, false
		}
		// The parent may still append to the shared arrays, so the copy's capacity is clipped.
		newBranch.branchState, newBranch.historyIndex = parent.branchState, parent.historyIndex
		newBranch.Messages, newBranch.Slots, newBranch.Calls = slices.Clip(newBranch.Messages), slices.Clip(newBranch.Slots), slices.Clip(newBranch.Calls)
		newBranch.replyStarts, newBranch.turnStarts, newBranch.mediaSlots = slices.Clip(newBranch.replyStarts), slices.Clip(newBranch.turnStarts), slices.Clip(newBranch.mediaSlots)
		newBranch.Decisions, newBranch.CountedRequestHashes, newBranch.IsSlidingWindow = nil, nil, false
		if creation.IsBackupCopy {
			lastDecision, cache := parent.lastDecision(), parent.estimateCacheState()
			newBranch.Decisions = []*requestDecision{{TimestampMs: lastDecision.TimestampMs, Reason: lastDecision.Reason, CharsBefore: lastDecision.CharsBefore, CharsAfter: lastDecision.CharsAfter}}
			newBranch.LastCacheAccessMs, newBranch.CacheTTLMs = cache.LastCacheAccessMs, cache.TTLMs
		}
	}
	newBranch.ID, newBranch.ParentID, newBranch.IsStaging, newBranch.ownerToken, newBranch.revision = branchID, creation.ParentID, creation.IsStaging, s.ownerToken, s.Revision
	newBranch.invalidateEdits()
	s.LastBranchID, s.branches = branchID, append(s.branches, newBranch)
	return nil
}

func (b *branch) applyPlacement(placement *historyPlacement) {
	if placement.IndexShift != 0 || placement.CacheState != nil {
		b.InitialEnd, b.Checkpoints = b.InitialEnd+placement.IndexShift, slices.Clone(b.Checkpoints)
		for i := range b.Checkpoints {
			b.Checkpoints[i].HistoryEnd = min(b.Checkpoints[i].HistoryEnd+placement.IndexShift, b.findHistoryEnd())
		}
	}
	b.IsSlidingWindow = b.IsSlidingWindow || placement.IsSlidingWindow
	if b.PreviousEnd = placement.PreviousEnd; placement.CacheKey != 0 {
		b.CacheKey = placement.CacheKey
	}
	if placement.CacheState != nil {
		b.InitialEnd, b.LastCacheAccessMs, b.CacheTTLMs = b.findHistoryEnd(), placement.CacheState.LastCacheAccessMs, placement.CacheState.TTLMs
	}
}

func (tx *transaction) createBranch(parent *branch, isStaging bool) {
	creation := &branchCreation{IsStaging: isStaging}
	if parent != nil {
		creation.ParentID = new(parent.ID)
	}
	tx.selectBranch(tx.session.LastBranchID+1, creation)
}

// appendHistory sets the branch's history to the request's history. The branch already has the first identicalCount
// messages.
func (tx *transaction) appendHistory(request *Request, identicalCount int) {
	switch {
	case identicalCount < request.KeepCount || len(request.NewMessages) >= minPatchMessages && tx.session.countMessages() > request.KeepCount:
		tx.currentMutation.Patch = tx.session.buildPatch(request, identicalCount)
	case request.KeepCount < len(tx.Messages) || len(request.NewMessages) > 0:
		tx.currentMutation.History = &historyChange{Format: request.Wire.Format, KeepCount: uint32(request.KeepCount), Messages: request.NewMessages}
	}
	tx.applyMutation(mutation{Patch: tx.currentMutation.Patch, History: tx.currentMutation.History})
	if tx.PendingRewrite != nil && !request.Wire.HasMore {
		tx.currentMutation.Alignment, tx.currentMutation.InheritanceRuns = tx.computeAlignment()
		tx.applyMutation(mutation{Alignment: tx.currentMutation.Alignment, InheritanceRuns: tx.currentMutation.InheritanceRuns})
	}
}

// appendTrunkHistory is appendHistory for a request that allows no branches.
func (tx *transaction) appendTrunkHistory(request *Request) {
	if request.Wire.HasMore && len(tx.Messages)-request.KeepCount >= minPatchMessages {
		// Later pages mostly repeat the messages that this page truncates, so a staging copy keeps them as a patch
		// source.
		tx.createBranch(tx.branch, true)
		tx.applyEviction(nil)
		tx.selectBranch(trunkID, nil)
	}
	tx.appendHistory(request, request.KeepCount)
}

// bufferPage stores a page in a staging branch, because only the complete history identifies the branch that it
// continues.
func (tx *transaction) bufferPage(request *Request) {
	if source := tx.session.findBranch(request.SourceBranchID); source.IsStaging && request.KeepCount == len(source.Messages) {
		tx.selectBranch(source.ID, nil)
		tx.appendHistory(request, request.KeepCount)
		return
	}
	tx.createBranch(nil, true)
	tx.appendHistory(request, 0)
}

// copyBranch copies the first messageCount messages of source, with their replacements, for a conversation that may
// resume from there.
func (tx *transaction) copyBranch(source *branch, messageCount int) {
	tx.selectBranch(tx.session.LastBranchID+1, &branchCreation{ParentID: new(source.ID), IsBackupCopy: true})
	if messageCount < len(source.Messages) {
		tx.currentMutation.History, tx.currentMutation.Alignment = &historyChange{Format: source.Format, KeepCount: uint32(messageCount)}, new(alignment)
		tx.applyMutation(mutation{History: tx.currentMutation.History, Alignment: tx.currentMutation.Alignment})
	}
	tx.applyEviction(nil)
}

// deferredChanges holds the replacements of rounds that a forked conversation has not inherited yet.
type deferredChanges struct {
	changes []replacementChange
	// isCached is true if the provider has already cached all but the end of the request with these changes applied.
	isCached bool
}

// applyRoute stores the request's history on the branch that route selects. If the request resumes a conversation that
// has not seen the branch's latest rounds, the fork inherits none of their replacements, and applyRoute returns them.
func (tx *transaction) applyRoute(request *Request, route branchRoute) (deferredReplacements deferredChanges) {
	isSlidingWindow := route.isContinuation && route.missingReplacementCount > 0
	if isSlidingWindow && !route.IsSlidingWindow {
		tx.copyBranch(route.branch, len(route.Messages)) // the sliding window may belong to a sub-agent rather than its parent
	}
	switch {
	case route.isContinuation:
		tx.selectBranch(route.ID, nil)
	case route.branch == nil && len(tx.session.findBranch(trunkID).Messages) == 0:
		tx.selectBranch(trunkID, nil)
	default:
		tx.createBranch(route.branch, false)
	}
	placement := &historyPlacement{IndexShift: route.requestEnd - route.branchEnd, PreviousEnd: tx.PreviousEnd, IsSlidingWindow: isSlidingWindow}
	unseenRoundIndex := slices.IndexFunc(tx.Checkpoints, func(checkpoint roundCheckpoint) bool { return checkpoint.HistoryEnd > route.branchEnd })
	tx.appendHistory(request, route.identicalCount)
	if route.requestEnd < tx.findHistoryEnd() {
		placement.PreviousEnd = route.requestEnd
	}
	if route.cacheKey != tx.CacheKey {
		placement.CacheKey = route.cacheKey
	}
	if !route.isContinuation {
		placement.PreviousEnd, placement.CacheState = 0, new(route.cacheState)
		if tx.replacementCount == 0 && len(tx.Checkpoints)+len(tx.UnsentRounds) > 0 {
			tx.currentMutation.Rollback = &rollback{DropBlock: tx.DropBlock}
		} else if request.isBackfill() {
			if editsEnd := request.Wire.Outcome.Branch.EditsEnd; editsEnd > 0 {
				tx.currentMutation.Rollback = &rollback{StartIndex: editsEnd, DropBlock: tx.DropBlock}
			}
		} else if unseenRoundIndex >= 0 {
			deferredReplacements = tx.deferReplacements(tx.Checkpoints[unseenRoundIndex], request, route, placement)
		}
	}
	tx.currentMutation.Placement = placement
	tx.applyMutation(mutation{Placement: placement, Rollback: tx.currentMutation.Rollback})
	return deferredReplacements
}

// deferReplacements selects the replacements that a fork does not inherit from firstUnseenRound and later rounds, which
// ran after the fork point.
func (tx *transaction) deferReplacements(firstUnseenRound roundCheckpoint, request *Request, route branchRoute, placement *historyPlacement) (deferredReplacements deferredChanges) {
	forkRollback := tx.buildRollback(firstUnseenRound.Version - 1)
	laterChanges := tx.listChangesAfter(forkRollback.TargetVersion)
	protectedStart := tx.findProtectedStart(request.Settings.KeepLastAssistants)
	switch {
	case route.isResumption && !request.Wire.IsPeek:
		placement.CacheState, deferredReplacements = &firstUnseenRound.CacheState, deferredChanges{laterChanges, tx.Checkpoints[len(tx.Checkpoints)-1].HistoryEnd <= route.branchEnd+1}
	case route.isRetry && !request.Wire.IsPeek && !firstUnseenRound.CacheState.isExpired(request.Settings, cmp.Or(request.Wire.TimestampMs, request.NowMs)):
		placement.CacheState = &firstUnseenRound.CacheState // the provider still caches the view from before firstUnseenRound
	case len(laterChanges) > 0 && int(tx.Slots[laterChanges[0].SlotIndex].MessageIndex) < protectedStart:
		// The fork shares the parent's view, but its newest results must stay unedited.
		forkRollback = &rollback{TargetVersion: forkRollback.TargetVersion, StartIndex: protectedStart, DropBlock: tx.DropBlock}
	}
	tx.currentMutation.Rollback = forkRollback
	return deferredReplacements
}
