package pipeline

import (
	"cmp"
	"math"

	"github.com/zeebo/xxh3"

	"github.com/secateur/secateur/internal/ledger"
	"github.com/secateur/secateur/internal/wire"
)

// Group is a session's experiment group. The first request sets it permanently.
type Group string

// The experiment groups. A session that started with neither `observe` nor `holdout` has no group.
const (
	// GroupObserved only simulates its rounds: every answer leaves the request unchanged.
	GroupObserved Group = ledger.GroupObserved
	// GroupControl is never pruned. It is compared with GroupTreated, which started under the same holdout.
	GroupControl Group = ledger.GroupControl
	GroupTreated Group = ledger.GroupTreated
)

// groupAssignment is the experiment assignment made on a session's first request.
type groupAssignment struct {
	Group Group `json:"group,omitempty"`
	// RootSessionID identifies the session of which this session is a direct or indirect sub-agent, or is "".
	RootSessionID string `json:"family,omitempty"`
	// HoldoutFraction is the `holdout` setting under which the session was assigned to GroupControl or GroupTreated.
	HoldoutFraction float64 `json:"holdout,omitempty"`
}

// Group returns the session's group.
func (s *State) Group() Group { return s.session.Group }

// RootSessionID returns the ID of the root session if this session is a sub-agent, or "".
func (s *State) RootSessionID() string { return s.session.RootSessionID }

// assignGroup assigns a new session to its parent's group, or else to the group determined by the settings and the
// session ID.
func (tx *transaction) assignGroup(request *Request) {
	var assignment groupAssignment
	if request.Wire.Branch != nil {
		assignment.RootSessionID = request.Wire.Branch.ParentSession
	}
	switch config := request.Settings; {
	case request.ParentState != nil && request.ParentState.Epoch() != 0:
		assignment = groupAssignment{request.ParentState.Group(), cmp.Or(request.ParentState.RootSessionID(), assignment.RootSessionID), request.ParentState.session.HoldoutFraction}
	case config.IsObserveOnly:
		assignment.Group = GroupObserved
	case config.HoldoutFraction == 0:
	case float64(xxh3.HashString(cmp.Or(assignment.RootSessionID, request.SessionID))) <= config.HoldoutFraction*math.MaxUint64:
		assignment.Group, assignment.HoldoutFraction = GroupControl, config.HoldoutFraction
	default:
		assignment.Group, assignment.HoldoutFraction = GroupTreated, config.HoldoutFraction
	}
	if assignment != (groupAssignment{}) {
		tx.currentMutation.GroupAssignment, tx.session.groupAssignment = &assignment, assignment
	}
}

// buildObservedAnswer converts the answer of an observed session into an answer that requires no change from the
// gateway.
func buildObservedAnswer(decisionAnswer wire.Answer) wire.Answer {
	answer := wire.Answer{
		ID: decisionAnswer.ID, Reason: wire.ReasonObserved, Edits: []wire.Edit{}, Warnings: decisionAnswer.Warnings,
		Epoch: decisionAnswer.Epoch, Revision: decisionAnswer.Revision, Version: decisionAnswer.Version, Digest: decisionAnswer.Digest,
		CharsBefore: decisionAnswer.CharsBefore, CharsAfter: decisionAnswer.CharsBefore, Heartbeat: decisionAnswer.Heartbeat,
	}
	if decisionAnswer.Branch != nil {
		answer.Branch = &wire.BranchAnswer{ID: decisionAnswer.Branch.ID}
	}
	return answer
}
