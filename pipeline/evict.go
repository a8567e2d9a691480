package pipeline

import "slices"

const (
	maxBranches = 64
	// maxUniqueEditBranches leaves capacity for new conversations, which would otherwise evict each other.
	maxUniqueEditBranches = 24
	maxStagingBranches    = 4
	// minUneditedBranches prevents copies of edited branches from evicting every conversation that has no edit yet.
	minUneditedBranches = 19
	// Branches without unique edits may hold extraMessageBudget messages in total, or extraHistoryBudget times the
	// current history if that is more.
	extraMessageBudget = 16_384
	extraHistoryBudget = 4
)

// evictBranches keeps the session within its limits. A conversation may be idle only because its sub-agents are busy,
// so branches whose eviction loses no edit are evicted first, and idle time is secondary.
func (tx *transaction) evictBranches(request *Request) {
	session := tx.session
	if len(session.branches) == 1 {
		return
	}
	var evictedIDs []uint64
	if source := session.findBranch(request.SourceBranchID); source.IsStaging && !request.Wire.HasMore && request.KeepCount == len(source.Messages) {
		evictedIDs = append(evictedIDs, source.ID)
	}
	for _, candidate := range session.branches {
		if request.Wire.Branch == nil && !request.Wire.HasMore && candidate.IsStaging && candidate.ParentID != nil {
			evictedIDs = append(evictedIDs, candidate.ID)
		}
	}
	tx.applyEviction(evictedIDs)
}

// applyEviction evicts evictedIDs and, if the current mutation created a branch, the branches that exceed the limits.
func (tx *transaction) applyEviction(evictedIDs []uint64) {
	if tx.currentMutation.BranchCreation != nil {
		evictedIDs = append(evictedIDs, tx.selectExcessBranches(evictedIDs)...)
	}
	if len(evictedIDs) > 0 {
		tx.currentMutation.EvictedBranchIDs = evictedIDs
		tx.applyMutation(mutation{EvictedBranchIDs: evictedIDs})
	}
}

func (tx *transaction) selectExcessBranches(excludedIDs []uint64) (evictedIDs []uint64) {
	branchesByLastUse := slices.SortedFunc(slices.Values(tx.session.branches), compareLastUse)
	var stagingBranches, uneditedBranches, redundantBranches, uniqueEditBranches []*branch
	messageCount := 0
	for i, candidate := range branchesByLastUse {
		isParent := tx.ParentID != nil && candidate.ID == *tx.ParentID
		isProtected := candidate.ID == trunkID || candidate == tx.branch || isParent
		switch {
		case isProtected || slices.Contains(excludedIDs, candidate.ID):
		case candidate.IsStaging:
			stagingBranches = append(stagingBranches, candidate)
		case candidate.replacementCount == 0:
			uneditedBranches, messageCount = append(uneditedBranches, candidate), messageCount+len(candidate.Messages)
		case slices.ContainsFunc(branchesByLastUse[i+1:], candidate.isCoveredBy):
			redundantBranches, messageCount = append(redundantBranches, candidate), messageCount+len(candidate.Messages)
		default:
			uniqueEditBranches = append(uniqueEditBranches, candidate)
		}
	}
	evictOldest := func(queue *[]*branch) (evictedMessageCount int) {
		oldestBranch := (*queue)[0]
		evictedIDs, *queue = append(evictedIDs, oldestBranch.ID), (*queue)[1:]
		return len(oldestBranch.Messages)
	}
	for len(stagingBranches) > maxStagingBranches {
		evictOldest(&stagingBranches)
	}
	for len(uniqueEditBranches) > maxUniqueEditBranches {
		evictOldest(&uniqueEditBranches)
	}
	const protectedBranchCount = 3 // the trunk, the new branch and its parent
	for len(uneditedBranches)+len(redundantBranches)+len(uniqueEditBranches)+protectedBranchCount > maxBranches || messageCount > max(extraMessageBudget, extraHistoryBudget*len(tx.Messages)) {
		if len(uneditedBranches) > minUneditedBranches || len(redundantBranches) == 0 {
			messageCount -= evictOldest(&uneditedBranches)
		} else {
			messageCount -= evictOldest(&redundantBranches)
		}
	}
	return evictedIDs
}

// isCoveredBy reports whether a fork of otherBranch would inherit all edits of b.
func (b *branch) isCoveredBy(otherBranch *branch) bool {
	// No conversation returns to a single-request branch whose fork has run further rounds.
	isSuperseded := len(b.Decisions) == 1 && b.Decisions[0].Revision != 0 && otherBranch.hasViewVersion(b.findCurrentView())
	canSupplyEdits := !otherBranch.IsStaging && otherBranch.replacementCount >= b.replacementCount
	if !canSupplyEdits || otherBranch.findCurrentView() != b.findCurrentView() && !isSuperseded {
		return false
	}
	lastSlotIndex := len(b.Slots) - 1
	for b.Slots[lastSlotIndex].Replacement == nil {
		lastSlotIndex--
	}
	messageIndex := int(b.Slots[lastSlotIndex].MessageIndex)
	return messageIndex < len(otherBranch.Messages) && otherBranch.Messages[messageIndex].PrefixDigest == b.Messages[messageIndex].PrefixDigest
}
