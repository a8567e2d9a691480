package worker

import (
	"context"
	"errors"

	"github.com/secateur/secateur/internal/engine"
	"github.com/secateur/secateur/internal/natsutil"
	"github.com/secateur/secateur/internal/store"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/pipeline"
	"github.com/secateur/secateur/subjects"
)

// maxLagReads bounds the reads that wait for a replica to reach the client's revision. That revision may never appear,
// because the session may have been deleted.
const maxLagReads = 5

// sessionProgress is the latest epoch and revision of a session that a client has observed.
type sessionProgress struct {
	epoch    int64
	revision uint64
}

func (p sessionProgress) isAheadOf(state *pipeline.State) bool {
	return p.epoch > state.Epoch() || p.revision > state.Revision() && (p.epoch == 0 || p.epoch == state.Epoch())
}

// runTransaction calls decideStep on the session's latest state and commits the resulting step, with optimistic
// concurrency control. It decides on the cached state first. A successful compare-and-set append proves that this state
// was current; if the step has no record, a read verifies the state instead. After a conflict or a stale read, the
// session catches up with the log and decideStep runs again, until ctx is done.
func (w *Worker) runTransaction(ctx context.Context, call *sessionCall, clientProgress sessionProgress, decideStep func(*pipeline.State) (engine.Step, error)) (engine.Step, error) {
	isCurrent, err := w.openSession(ctx, call, clientProgress)
	if err != nil {
		return engine.Step{}, err
	}
	for conflictCount := 0; ; {
		step, err := decideStep(call.session.State)
		if store.HasCode(err, wire.CodeBadRequest) && (isCurrent || clientProgress == sessionProgress{}) {
			return step, err
		}
		if err != nil || step.Record == nil {
			previousPosition := call.session.Position
			if !isCurrent {
				if err := w.runStoreRead(ctx, call, w.store.Verify); err != nil {
					return engine.Step{}, err
				}
			}
			if isCurrent = true; call.session.Position != previousPosition {
				continue
			}
			call.needsSnapshot = call.session.NeedsSnapshot()
			return step, err
		}
		if err := w.commitStep(ctx, call, &step); !errors.Is(err, store.ErrConflict) {
			return step, err
		}
		w.metrics.conflicts.Inc()
		if natsutil.SleepWithBackoff(ctx, conflictCount) != nil {
			return engine.Step{}, wire.Errorf(wire.CodeUnavailable, "commit failed: concurrent writes to this session caused conflicts for %s", requestTimeout)
		}
		previousPosition := call.session.Position
		err = w.runStoreRead(ctx, call, w.store.CatchUp)
		if err == nil && call.session.Position == previousPosition && conflictCount == leaderReadThreshold {
			err = w.runStoreRead(ctx, call, w.diagnoseConflict)
		}
		if err != nil {
			return engine.Step{}, err
		}
		isCurrent, conflictCount = true, conflictCount+1
	}
}

// leaderReadThreshold is the conflict count at which the worker reads from the stream leader, if the replica still
// shows no conflicting record.
const leaderReadThreshold = 6

// diagnoseConflict catches up with the stream leader. If that finds no new record, it checks whether the session's log
// is readable.
func (w *Worker) diagnoseConflict(ctx context.Context, session *store.Session) error {
	previousPosition := session.Position
	if err := w.store.CatchUpWithLeader(ctx, session); err != nil || session.Position != previousPosition {
		return err
	}
	return w.store.CheckReadable(ctx, session)
}

// openSession sets call.session, and reports whether the session was just read from the store.
func (w *Worker) openSession(ctx context.Context, call *sessionCall, clientProgress sessionProgress) (isCurrent bool, err error) {
	if isCurrent, err = w.catchUpSession(ctx, call, clientProgress); err == nil && call.session.IsMissingRevision(clientProgress.epoch, clientProgress.revision) {
		// The answer overwrites the gateway's epoch and revision, so they must be checked for data loss first.
		err = w.runStoreRead(ctx, call, func(ctx context.Context, session *store.Session) error {
			return w.store.VerifyGatewayRevision(ctx, session, clientProgress.epoch, clientProgress.revision)
		})
	}
	return isCurrent, err
}

// catchUpSession sets call.session from the cache or the store, and reads up to clientProgress if the replicas have
// those records. isCurrent is true if the store was read.
func (w *Worker) catchUpSession(ctx context.Context, call *sessionCall, clientProgress sessionProgress) (isCurrent bool, err error) {
	if call.session == nil {
		call.session, _ = w.cache.Get(call.token)
	}
	switch {
	case call.session == nil:
		w.metrics.loads.Inc()
		call.session = store.NewSession(call.token)
		err = w.runStoreRead(ctx, call, w.store.Reload)
	case !clientProgress.isAheadOf(call.session.State):
		return false, nil
	case clientProgress.revision > call.session.State.Revision()+maxCatchUpRecords:
		err = w.runStoreRead(ctx, call, w.store.Reload)
	default:
		err = w.runStoreRead(ctx, call, w.store.CatchUp)
	}
	isReplicaLagging := func() bool { return w.store.IsReplicated() && clientProgress.isAheadOf(call.session.State) }
	for attempt := 1; err == nil && attempt < maxLagReads && isReplicaLagging(); attempt++ {
		if natsutil.SleepWithBackoff(ctx, attempt) == nil {
			err = w.runStoreRead(ctx, call, w.store.CatchUp)
		}
	}
	return true, err
}

// maxCatchUpRecords is the record count above which loading a snapshot is cheaper than replaying the log.
const maxCatchUpRecords = 1024

func (w *Worker) runStoreRead(ctx context.Context, call *sessionCall, readSession func(context.Context, *store.Session) error) error {
	previousReplayCount := call.session.ReplayedCount
	err := readSession(ctx, call.session)
	w.metrics.recordsRead.Add(float64(call.session.ReplayedCount - previousReplayCount))
	return err
}

// loadSessionState reads the state of a session other than the call's, bypassing the cache.
func (w *Worker) loadSessionState(ctx context.Context, sessionID string) (*pipeline.State, error) {
	token, err := subjects.Encode(sessionID)
	if err != nil {
		return nil, wire.Errorf(wire.CodeBadRequest, "branch.formerly: %v", err)
	}
	session, err := w.store.Load(ctx, token)
	if err != nil {
		return nil, err
	}
	return session.State, nil
}

func (w *Worker) commitStep(ctx context.Context, call *sessionCall, step *engine.Step) error {
	if w.discardBodies {
		step.Bodies = nil
	}
	for i := range step.Events {
		step.Events[i].Session = call.sessionID
	}
	if err := w.store.Append(ctx, call.session, step); err != nil {
		return err
	}
	w.metrics.countUsage(step.Usage)
	w.metrics.ledger.AddEntries(step.Entries)
	w.hasUnaggregatedRecords.Store(true)
	call.needsSnapshot = len(step.Events) > 0 || call.session.NeedsSnapshot()
	for i := range step.Events {
		event := &step.Events[i]
		w.metrics.countEvent(event)
		if event.ServerCleared != nil {
			w.log.Info().Str("session", call.formatSessionID()).Msg(event.ServerCleared.String())
		}
	}
	return nil
}
