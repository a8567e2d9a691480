package pipeline

import (
	"cmp"
	"fmt"
	"slices"
	"unsafe"

	"github.com/secateur/secateur/internal/wire"
)

// trunkID identifies the branch that serves requests that allow no branches.
const trunkID = 0

// session is the internal representation of a State.
type session struct {
	sessionState
	// branches is sorted by ID. The trunk is first, unless the session is new and has no branches.
	branches []*branch
	// ownerToken identifies the branches that this copy of the session may modify in place. Other branches are copied
	// on write.
	ownerToken *byte
}

// sessionState is the stored state that all branches share.
type sessionState struct {
	Epoch    int64        `json:"epoch"`
	Revision uint64       `json:"revision"`
	Settings *wire.Config `json:"config,omitempty"`
	// LastBranchID and LastRoundNumber are the highest values assigned so far.
	LastBranchID    uint64 `json:"lastBranch,omitempty"`
	LastRoundNumber uint64 `json:"lastRound,omitempty"`
	// ModelConstraints holds the constraints observed for models, oldest first.
	ModelConstraints []modelConstraint `json:"lessons,omitempty"`
	// IsRestored is true if an operator restored the session, which disables pruning.
	IsRestored bool `json:"restored,omitempty"`
	// StartedWithBranches is false if the session's first request allowed no branches.
	StartedWithBranches bool `json:"beganBranched,omitempty"`
	groupAssignment
	modelRequests
	CostTotals    costTotals     `json:"bills,omitempty"`
	BreakerStates []breakerState `json:"standings,omitempty"`
}

func (s *session) fork() *session {
	return &session{sessionState: s.sessionState, branches: s.branches}
}

// findBranch returns a branch for reading, or nil.
func (s *session) findBranch(branchID uint64) *branch {
	for _, candidate := range s.branches {
		if candidate.ID == branchID {
			return candidate
		}
	}
	if branchID == trunkID {
		return new(branch)
	}
	return nil
}

// acquireOwnership gives the session an owner token and a private copy of the branch list.
func (s *session) acquireOwnership() {
	if s.ownerToken != nil {
		return
	}
	if s.ownerToken, s.branches = new(byte), slices.Clone(s.branches); len(s.branches) == 0 {
		s.branches = []*branch{{ownerToken: s.ownerToken}}
	}
}

// getMutableBranch returns a branch that the current revision may modify, copying the branch if it is shared.
func (s *session) getMutableBranch(branchID uint64) (*branch, error) {
	s.acquireOwnership()
	i := slices.IndexFunc(s.branches, func(candidate *branch) bool { return candidate.ID == branchID })
	if i < 0 {
		return nil, fmt.Errorf("modify branch %d: branch not found", branchID)
	}
	if sharedBranch := s.branches[i]; sharedBranch.ownerToken != s.ownerToken {
		s.branches[i] = &branch{branchState: sharedBranch.branchState, historyIndex: sharedBranch.historyIndex, ownerToken: s.ownerToken}
	}
	s.branches[i].revision = s.Revision
	return s.branches[i], nil
}

// findCurrentBranch returns the branch that represents the session: the most recently used branch. A branch with a
// single request, such as title generation, ranks below any branch with several requests.
func (s *session) findCurrentBranch() *branch {
	if len(s.branches) < 2 {
		return s.findBranch(trunkID)
	}
	return slices.MaxFunc(s.branches, func(a, b *branch) int {
		return cmp.Or(cmp.Compare(min(len(a.Decisions), 2), min(len(b.Decisions), 2)), compareLastUse(a, b))
	})
}

// compareLastUse orders branches from least to most recently used.
func compareLastUse(a, b *branch) int {
	decisionA, decisionB := a.lastDecision(), b.lastDecision()
	return cmp.Or(cmp.Compare(decisionA.TimestampMs, decisionB.TimestampMs), cmp.Compare(decisionA.Revision, decisionB.Revision), cmp.Compare(a.ID, b.ID))
}

func (s *session) countMessages() (count int) {
	for _, branch := range s.branches {
		count += len(branch.Messages)
	}
	return count
}

func (s *session) estimateMemoryBytes() int {
	totalBytes := int(unsafe.Sizeof(*s)) + len(s.ModelConstraints)*wire.MaxNameBytes + len(s.Requests)*int(unsafe.Sizeof(modelRequest{}))
	for _, branch := range s.branches {
		totalBytes += branch.estimateMemoryBytes()
	}
	if s.Settings != nil {
		totalBytes += 2 * int(unsafe.Sizeof(*s.Settings))
		if tools := s.Settings.Tools; tools != nil {
			totalBytes += (len(tools.Allow) + len(tools.Deny)) * wire.MaxNameBytes
		}
	}
	return totalBytes
}
