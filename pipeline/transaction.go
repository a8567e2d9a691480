package pipeline

import (
	"fmt"

	"github.com/secateur/secateur/internal/ledger"
	"github.com/secateur/secateur/internal/wire"
)

// transaction builds a record incrementally. Each mutation is applied by the same code that replays it, so each later
// decision sees the resulting state.
type transaction struct {
	// branch is the branch that currentMutation changes.
	*branch
	session    *session
	fullRecord Record
	// currentMutation is the last part of fullRecord. Its changes must be applied in the order of its fields.
	currentMutation *mutation

	ledgerEntries                        []ledger.Entry
	events                               []wire.Event
	handles                              []Handle
	usage, baselineUsage, predictedUsage *wire.Usage
}

func (s *session) beginTransaction(nowMs int64, allowsBranches bool) *transaction {
	tx := &transaction{session: s.fork()}
	tx.session.Revision++
	tx.currentMutation = &tx.fullRecord.rootMutation
	if s.Epoch == 0 {
		tx.currentMutation.NewEpoch, tx.currentMutation.StartsWithBranches = max(nowMs, 1), allowsBranches
		tx.applyMutation(mutation{NewEpoch: tx.currentMutation.NewEpoch, StartsWithBranches: allowsBranches})
	}
	return tx
}

// selectBranch starts a new mutation on branchID, which may be the current branch. A non-nil creation creates the
// branch first.
func (tx *transaction) selectBranch(branchID uint64, creation *branchCreation) {
	if tx.branch != nil {
		tx.currentMutation = new(mutation)
		tx.fullRecord.rootMutation.NextMutations = append(tx.fullRecord.rootMutation.NextMutations, tx.currentMutation)
	}
	tx.currentMutation.BranchID, tx.currentMutation.BranchCreation = branchID, creation
	tx.applyMutation(mutation{BranchCreation: creation})
}

func (tx *transaction) applyMutation(change mutation) {
	change.BranchID = tx.currentMutation.BranchID
	changedBranch, err := tx.session.applyMutation(&change)
	if err != nil {
		panic(fmt.Sprintf("pipeline: apply mutation of revision %d to its own source state: %v", tx.session.Revision, err))
	}
	if change.NewEpoch == 0 {
		tx.branch = changedBranch
	}
}

func (tx *transaction) addAuditEvent(event wire.Event) {
	if tx.session.Group == GroupObserved && event.ServerCleared == nil {
		return // nothing was removed
	}
	event.Epoch, event.Branch = tx.session.Epoch, tx.ID
	tx.events = append(tx.events, event)
}

func (tx *transaction) buildStep() Step {
	return Step{NextState: &State{*tx.session}, Record: &Record{tx.fullRecord.rootMutation}, Events: tx.events, Entries: tx.ledgerEntries, Handles: tx.handles, Usage: tx.usage, BaselineUsage: tx.baselineUsage, PredictedUsage: tx.predictedUsage}
}

func (s *session) reset(nowMs int64) Step {
	tx := s.beginTransaction(nowMs, false)
	tx.currentMutation.NewEpoch = tx.session.Epoch + 1
	tx.applyMutation(mutation{NewEpoch: tx.currentMutation.NewEpoch})
	return tx.buildStep()
}
