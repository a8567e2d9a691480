package pipeline

import (
	"errors"
	"fmt"
	"slices"

	"github.com/secateur/secateur/internal/wire"
)

// Record holds all changes that one request, outcome, reset or restore made to a session.
type Record struct{ rootMutation mutation }

// mutation is one part of a Record, applied in field order. It holds the results of decisions rather than their inputs,
// so that a replay needs no settings and no policy.
type mutation struct {
	// NewEpoch, if not 0, clears the session and starts a conversation with this epoch.
	NewEpoch           int64            `json:"begin,omitempty"`
	StartsWithBranches bool             `json:"branched,omitempty"`
	Settings           *wire.Config     `json:"config,omitempty"`
	ModelConstraint    *modelConstraint `json:"lesson,omitempty"`
	IsRestore          bool             `json:"restore,omitempty"`
	GroupAssignment    *groupAssignment `json:"joins,omitempty"`
	CostTotals         *costTotals      `json:"bills,omitempty"`
	BreakerStates      []breakerState   `json:"standings,omitempty"`
	RequestChange      *requestChange   `json:"posting,omitempty"`

	// BranchID identifies the branch that the following fields change. BranchCreation creates that branch first.
	BranchID       uint64          `json:"branch,omitempty"`
	BranchCreation *branchCreation `json:"sprout,omitempty"`
	// SentVersion is a version of the edits that has reached a model.
	SentVersion    uint64          `json:"sent,omitempty"`
	Outcome        *outcomeChange  `json:"outcome,omitempty"`
	TokenEstimator *tokenEstimator `json:"books,omitempty"`
	// AcknowledgedRevision identifies a decision whose outcome arrived. CountedRequestHash identifies a request whose
	// usage was counted.
	AcknowledgedRevision uint64              `json:"heard,omitempty"`
	CountedRequestHash   uint64              `json:"counted,omitempty"`
	Patch                *historyPatch       `json:"patch,omitempty"`
	History              *historyChange      `json:"history,omitempty"`
	Alignment            *alignment          `json:"alignment,omitempty"`
	InheritanceRuns      []inheritanceRun    `json:"carried,omitempty"`
	Placement            *historyPlacement   `json:"placement,omitempty"`
	Rollback             *rollback           `json:"rewind,omitempty"`
	ClockSkew            *clockSkew          `json:"skew,omitempty"`
	AgingChanges         []replacementChange `json:"ageing,omitempty"`
	// Checkpoint accompanies Round, except in format version 1.
	Checkpoint *roundCheckpoint `json:"note,omitempty"`
	Round      *pruneRound      `json:"round,omitempty"`
	// BreaksThinking is true if an edit precedes a thinking block that is bound to the history.
	BreaksThinking bool             `json:"breaksThinking,omitempty"`
	Decision       *requestDecision `json:"decision,omitempty"`

	EvictedBranchIDs []uint64 `json:"evict,omitempty"`
	// NextMutations are applied after this mutation, for example to another branch.
	NextMutations []*mutation `json:"then,omitempty"`
}

func (s *session) applyRecord(record *Record) error {
	s.Revision++
	for _, change := range append([]*mutation{&record.rootMutation}, record.rootMutation.NextMutations...) {
		if _, err := s.applyMutation(change); err != nil {
			return fmt.Errorf("apply record %d: %w", s.Revision, err)
		}
	}
	return nil
}

// applyMutation applies change and returns the branch that it modified.
func (s *session) applyMutation(change *mutation) (*branch, error) {
	if change == nil {
		return nil, errors.New("mutation is nil")
	}
	if change.NewEpoch != 0 {
		*s = session{Epoch: change.NewEpoch, Revision: s.Revision, StartedWithBranches: change.StartsWithBranches}
		s.acquireOwnership()
		trunkBranch := s.branches[0]
		trunkBranch.HistoryRevision, trunkBranch.EditsVersion, trunkBranch.EditsResetRevision = s.Revision, s.Revision, s.Revision
	}
	if change.Settings != nil {
		s.Settings = change.Settings
	}
	if change.ModelConstraint != nil {
		s.setModelConstraint(*change.ModelConstraint)
	}
	s.IsRestored = s.IsRestored || change.IsRestore
	if change.GroupAssignment != nil {
		s.groupAssignment = *change.GroupAssignment
	}
	if change.CostTotals != nil {
		s.CostTotals = *change.CostTotals
	}
	s.applyBreakerStates(change.BreakerStates)
	if change.RequestChange != nil {
		s.applyRequestChange(change.RequestChange)
	}
	if change.BranchCreation != nil {
		if err := s.applyBranchCreation(change.BranchID, change.BranchCreation); err != nil {
			return nil, err
		}
	}
	if change.Checkpoint != nil {
		s.LastRoundNumber = max(s.LastRoundNumber, change.Checkpoint.Number)
	}
	targetBranch, err := s.getMutableBranch(change.BranchID)
	if err != nil {
		return nil, err
	}
	if err := targetBranch.applyBranchMutation(change, s); err != nil {
		return nil, err
	}
	if len(change.EvictedBranchIDs) > 0 {
		s.branches = slices.DeleteFunc(s.branches, func(candidate *branch) bool {
			return candidate.ID != trunkID && slices.Contains(change.EvictedBranchIDs, candidate.ID)
		})
	}
	return targetBranch, nil
}

func (b *branch) applyBranchMutation(change *mutation, session *session) (err error) {
	b.applySentVersion(change.SentVersion)
	if change.Outcome != nil {
		err = b.applyOutcome(change.Outcome)
	}
	if change.TokenEstimator != nil {
		b.TokenEstimator = *change.TokenEstimator
	}
	if change.AcknowledgedRevision != 0 || change.CountedRequestHash != 0 {
		b.applyAcknowledgement(change.AcknowledgedRevision, change.CountedRequestHash)
	}
	if err == nil && change.Patch != nil {
		err = b.applyPatch(change.Patch, session)
	}
	if err == nil && change.History != nil {
		err = b.applyHistory(change.History)
	}
	if err == nil && change.Alignment != nil {
		err = b.applyAlignment(change.Alignment, change.InheritanceRuns)
	}
	if change.Placement != nil {
		b.applyPlacement(change.Placement)
	}
	if err == nil && change.Rollback != nil {
		err = b.applyRollback(change.Rollback)
	}
	if change.ClockSkew != nil {
		b.applySkew(change.ClockSkew)
	}
	if err == nil {
		err = b.applyReplacementChanges(change.AgingChanges)
	}
	if change.Checkpoint != nil {
		b.Checkpoints = appendLatest(b.Checkpoints, *change.Checkpoint, maxCheckpoints)
	}
	if err == nil && change.Round != nil {
		err = b.applyRound(change.Round)
	}
	b.DropBlock = b.DropBlock || change.BreaksThinking
	if change.Decision != nil {
		b.applyDecision(change.Decision)
	}
	return err
}

// appendLatest returns a new slice of the last limit elements of list and element. It copies because earlier states
// share list.
func appendLatest[T any](list []T, element T, limit int) []T {
	recentElements := list[max(0, len(list)-limit+1):]
	return append(append(make([]T, 0, len(recentElements)+1), recentElements...), element)
}

// MarshalBinary encodes the record. The caller adds the format version.
func (r *Record) MarshalBinary() ([]byte, error) { return wire.Msgpack.Marshal(&r.rootMutation) }

// UnmarshalBinary replaces r with a stored record. It rejects a record with unknown fields or values.
func (r *Record) UnmarshalBinary(data []byte) error {
	*r = Record{}
	if err := wire.UnmarshalStored(data, &r.rootMutation); err != nil {
		return fmt.Errorf("decode record: %w", err)
	}
	return nil
}
