package pipeline

import (
	"slices"

	"github.com/secateur/secateur/internal/descriptor"
	"github.com/secateur/secateur/internal/wire"
)

// Location describes the prefix of a request's history that the session stores byte for byte. The history is the first
// KeepCount messages of branch BranchID, followed by the request's messages without the first KnownCount, which are
// part of that prefix.
type Location struct {
	BranchID              uint64
	KeepCount, KnownCount int
}

func (s *session) locateHistory(request *wire.Request, digests []wire.Digest) (Location, error) {
	if request.Branch == nil {
		return s.locateOnTrunk(request, digests)
	}
	if request.Branch.IsBackfill && request.Outcome != nil && s.isStaleOutcome(request.Outcome) {
		return Location{}, wire.Errorf(wire.CodeBadRequest, "backfill request (branch.past) belongs to a conversation that was reset or forgotten")
	}
	bestLocation, found := Location{}, request.Base == nil || request.Base.Count == 0
	for _, candidate := range s.branches {
		location, hasBase := candidate.locateHistory(request, digests)
		isLongerMatch := location.KeepCount > bestLocation.KeepCount
		isTiedStagingBranch := location.KeepCount == bestLocation.KeepCount && candidate.IsStaging && location.KeepCount > 0
		if hasBase && (isLongerMatch || isTiedStagingBranch) {
			bestLocation, found = location, true
		}
	}
	switch {
	case !found:
		return Location{}, s.newMismatchError(request, s.branches, "base is not a prefix of any stored history")
	case s.isFromPreviousEpoch(request):
		return Location{}, s.newMismatchError(request, s.branches, "session was reset after the request's revision")
	}
	return bestLocation, nil
}

func (s *session) locateOnTrunk(request *wire.Request, digests []wire.Digest) (Location, error) {
	trunkBranch := s.findBranch(trunkID)
	location, hasBase := trunkBranch.locateHistory(request, digests)
	if !hasBase {
		return Location{}, s.newMismatchError(request, []*branch{trunkBranch}, "base is not a prefix of the stored history")
	}
	if request.HasMore && location.KnownCount == len(digests) && request.Format == trunkBranch.Format {
		location.KeepCount = len(trunkBranch.Messages) // the next page may still match the remaining messages
	}
	truncatesHistory := !request.IsPeek && location.KeepCount < len(trunkBranch.Messages)
	predatesHistory := request.Revision != nil && *request.Revision < trunkBranch.HistoryRevision
	// A stale request that a paused worker receives late must not roll back the session or undo a reset. The caller of
	// a stale request does not resend it, whereas a live caller resends immediately.
	if s.isFromPreviousEpoch(request) || truncatesHistory && predatesHistory {
		return Location{}, s.newMismatchError(request, []*branch{trunkBranch}, "history changed after the request's revision")
	}
	return location, nil
}

// isFromPreviousEpoch reports whether request would write to a conversation that was reset or forgotten.
func (s *session) isFromPreviousEpoch(request *wire.Request) bool {
	return !request.IsPeek && request.Revision != nil && request.Epoch != 0 && request.Epoch != s.Epoch
}

// isStaleRequest reports whether a request that allows branches may be a copy that a paused worker received late: the
// session has already decided it, or has advanced far beyond it. Serving the copy could commit a round that no caller
// receives.
func (s *session) isStaleRequest(request *wire.Request) bool {
	canCommitBranchRound := request.Branch != nil && !request.Branch.IsBackfill && !request.IsPeek && !request.HasMore
	canBeOrdered := request.Revision != nil && request.TimestampMs != 0
	if !canCommitBranchRound || !canBeOrdered {
		return false
	}
	isSuperseding := func(decision *requestDecision) bool {
		if decision.TimestampMs == request.TimestampMs && decision.ID == request.ID && request.ID != "" {
			return decision.Revision > *request.Revision
		}
		// The margin of maxDecisions revisions admits a live caller's retry despite concurrent writes from other
		// gateways.
		return !decision.HasWorkerTimestamp && decision.TimestampMs > request.TimestampMs && decision.Revision >= *request.Revision+maxDecisions
	}
	return s.Revision > *request.Revision && slices.ContainsFunc(s.branches, func(candidate *branch) bool { return slices.ContainsFunc(candidate.Decisions, isSuperseding) })
}

func (b *branch) locateHistory(request *wire.Request, digests []wire.Digest) (location Location, hasBase bool) {
	messages := b.selectMessages(request.Format)
	if base := request.Base; base != nil && base.Count > 0 {
		if base.Count > len(messages) || messages[base.Count-1].PrefixDigest.String() != base.Digest {
			return Location{}, false
		}
		location.KeepCount = base.Count
	}
	for location.KnownCount < len(digests) && location.KeepCount < len(messages) && messages[location.KeepCount].Digest == digests[location.KnownCount] {
		location.KeepCount, location.KnownCount = location.KeepCount+1, location.KnownCount+1
	}
	location.BranchID = b.ID
	return location, true
}

func (b *branch) selectMessages(format wire.Format) []message {
	if format != b.Format {
		return nil
	}
	return b.Messages
}

func (s *session) newMismatchError(request *wire.Request, branches []*branch, cause string) error {
	knownBases := &wire.StoredHistory{Epoch: s.Epoch, Revision: s.Revision, Bases: []wire.Base{}}
	for _, candidate := range branches {
		messages := candidate.selectMessages(request.Format)
		for distance := 0; distance < len(messages); distance = max(1, 2*distance) {
			count := len(messages) - distance
			knownBases.Bases = append(knownBases.Bases, wire.Base{Count: count, Digest: messages[count-1].PrefixDigest.String()})
		}
	}
	slices.SortStableFunc(knownBases.Bases, func(a, b wire.Base) int { return b.Count - a.Count })
	err := wire.Errorf(wire.CodeBaseMismatch, "%s; resend the request from the longest matching base in known.bases, or with the full history", cause)
	err.Known = knownBases
	return err
}

func (s *session) listTrimSizes(currentSizes descriptor.TrimSizes) []descriptor.TrimSizes {
	allSizes := []descriptor.TrimSizes{currentSizes}
	addSizes := func(sizes descriptor.TrimSizes) {
		if !slices.Contains(allSizes, sizes) {
			allSizes = append(allSizes, sizes)
		}
	}
	for _, branch := range s.branches {
		for _, sizes := range branch.trimSizes {
			addSizes(sizes)
		}
		if branch.PendingRewrite == nil {
			continue
		}
		for _, item := range branch.PendingRewrite.DisplacedItems {
			for replacement := item.Replacement; replacement != nil; replacement = replacement.PreviousReplacement {
				if replacement.Action == actionTrim {
					addSizes(replacement.TrimSizes)
				}
			}
		}
	}
	return allSizes
}
