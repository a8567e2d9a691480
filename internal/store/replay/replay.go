// Package replay rebuilds the snapshot bucket from the log streams, and detects data loss. Run takes Options and
// returns a Report.
package replay

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/secateur/secateur/internal/natsutil"
	"github.com/secateur/secateur/internal/store"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/subjects"
)

const (
	// maxConcurrentSessions is high enough to hide round-trip latency, and bounds the session states in memory.
	maxConcurrentSessions = 16
	// maxProblems bounds Report.Problems and Report.Losses. The counts are not bounded.
	maxProblems = 1000
)

// Options configures Run.
type Options struct {
	// Session is the token of the only session to replay, or empty for all sessions.
	Session subjects.Token
	// ReadOnly compares snapshots with the log without writing.
	ReadOnly bool
	// ShouldAcknowledge acknowledges the reported losses, which removes their loss records.
	ShouldAcknowledge bool
	// OnLoss is called for each loss, never concurrently. It may be nil.
	OnLoss func(store.Loss)
	// OnProgress is called after each session, never concurrently. It may be nil.
	OnProgress func(*Report)
}

// Report counts sessions by store.SnapshotStatus, and lists problems and losses.
type Report struct {
	SessionCount int `json:"sessions"`
	RecordCount  int `json:"records"`
	CurrentCount int `json:"current"`
	BehindCount  int `json:"behind"`
	MissingCount int `json:"missing"`
	WrongCount   int `json:"wrong"`
	// DamagedCount is the number of sessions whose log cannot be replayed.
	DamagedCount int `json:"damaged"`
	// WrittenCount is the number of snapshots written.
	WrittenCount int       `json:"written"`
	Problems     []Problem `json:"problems"`
	// LossCount is the number of losses that the run detected or found a loss record for.
	LossCount int    `json:"lost"`
	Losses    []Loss `json:"losses"`
}

// Loss is a store.Loss with the decoded session ID.
type Loss struct {
	Session    string `json:"session,omitempty"`
	store.Loss `json:",embed"`
}

// Problem is a session that is damaged or had a wrong snapshot.
type Problem struct {
	Session string `json:"session"`
	// Kind is "damaged" or "wrong".
	Kind    string `json:"kind"`
	Message string `json:"message"`
}

type replayer struct {
	Options
	store      *store.Store
	mu         sync.Mutex
	report     Report
	lossesByID map[string]store.Loss
	// lossRecordErr is the first error from storing a loss record. Once it is set, no invalid snapshot may be
	// overwritten, because the snapshot may be the only indication of the loss.
	lossRecordErr error
}

// Run replays each session from its log and saves its snapshot. It may run concurrently with live workers, because a
// snapshot never replaces a later one. A damaged session is reported and skipped; a NATS error ends the run.
func Run(ctx context.Context, sessionStore *store.Store, options Options) (Report, error) {
	runner := &replayer{Options: options, store: sessionStore, report: Report{Problems: []Problem{}, Losses: []Loss{}}, lossesByID: map[string]store.Loss{}}
	err := runner.run(ctx)
	return runner.report, err
}

func (r *replayer) run(ctx context.Context) error {
	r.store.WatchLosses(store.LossWatcher{ReadOnly: r.ReadOnly, Report: r.addLoss})
	if err := r.store.ScanLosses(ctx, cmp.Or(r.Session, subjects.AnySession), func(loss store.Loss) { r.addLoss(loss, nil) }); err != nil {
		return err
	}
	if r.Session == "" {
		if err := r.store.InspectBucket(ctx); err != nil {
			return err
		}
	}
	if !r.ReadOnly {
		if err := r.store.EnsureBucket(ctx); err != nil {
			return err
		}
	}
	replaySessions := r.replayAllSessions
	if r.Session != "" {
		replaySessions = r.replaySingleSession
	}
	if err := replaySessions(ctx); err != nil {
		return err
	}
	for _, loss := range r.lossesByID {
		// A run that is not ReadOnly has rebuilt the bucket, which resolves a LostBucket loss.
		if r.ShouldAcknowledge || !r.ReadOnly && loss.Kind == store.LostBucket {
			if err := r.store.AcknowledgeLoss(ctx, loss); err != nil {
				return err
			}
		}
	}
	return nil
}

func (r *replayer) replaySingleSession(ctx context.Context) error {
	err := r.replaySession(ctx, store.SessionListing{Token: r.Session, RecordCount: math.MaxUint64})
	if err == nil && r.report.SessionCount == 0 && r.report.LossCount == 0 {
		err = fmt.Errorf("there is no session %q; `secateur sessions` lists them", decodeSessionID(r.Session))
	}
	return err
}

func (r *replayer) replayAllSessions(ctx context.Context) error {
	snapshotOnlyTokens, err := r.store.ListSnapshotTokens(ctx)
	if err != nil {
		return err
	}
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(maxConcurrentSessions)
	for listing, err := range r.store.ListSessions(ctx) {
		if err = cmp.Or(ctx.Err(), err); err != nil {
			return cmp.Or(group.Wait(), err)
		}
		delete(snapshotOnlyTokens, listing.Token)
		group.Go(func() error { return r.replaySession(ctx, listing) })
	}
	// A session that has lost all its records may still have a snapshot.
	for token := range snapshotOnlyTokens {
		group.Go(func() error { return r.replaySession(ctx, store.SessionListing{Token: token}) })
	}
	return group.Wait()
}

func (r *replayer) addLoss(loss store.Loss, lossRecordErr error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.lossRecordErr = cmp.Or(r.lossRecordErr, lossRecordErr)
	_, isDuplicate := r.lossesByID[loss.ID]
	r.lossesByID[loss.ID] = loss // a loss detected in this run supersedes its stored record
	if isDuplicate {
		return
	}
	if r.report.LossCount++; len(r.report.Losses) < maxProblems {
		r.report.Losses = append(r.report.Losses, Loss{decodeSessionID(loss.Session), loss})
	}
	if r.OnLoss != nil {
		r.OnLoss(loss)
	}
}

// rebuildAndCheck rebuilds a session, and checks for the losses that a replay does not detect: an unreadable last
// record and missing bodies.
func (r *replayer) rebuildAndCheck(ctx context.Context, listing store.SessionListing) (*store.Session, store.SnapshotStatus, error) {
	session, status, err := r.store.Rebuild(ctx, listing.Token)
	if err == nil && listing.RecordCount > session.Number {
		err = r.store.CheckReadable(ctx, session)
	}
	if err == nil && session.HasBodyBlobs() {
		err = r.store.CheckBodies(ctx, session)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if err == nil && status == store.SnapshotWrong && r.lossRecordErr != nil {
		err = fmt.Errorf("store loss record: %w", r.lossRecordErr)
	}
	return session, status, err
}

func (r *replayer) replaySession(ctx context.Context, listing store.SessionListing) error {
	token := listing.Token
	session, status, err := r.rebuildAndCheck(ctx, listing)
	if wireErr, ok := errors.AsType[*wire.Error](err); ok && wireErr.Code == wire.CodeDamaged {
		r.recordSession(func(report *Report) {
			report.DamagedCount++
			report.addProblem(Problem{decodeSessionID(token), "damaged", wireErr.Message})
		})
		return nil
	}
	if err != nil {
		return err
	}
	shouldWrite := !r.ReadOnly && status != store.SnapshotCurrent
	if shouldWrite {
		if err := r.store.SaveSnapshot(ctx, session.TakeSnapshot()); errors.Is(err, natsutil.ErrUnreadable) {
			shouldWrite = false // an unreadable snapshot must not abort the replay of the other sessions
		} else if err != nil {
			return err
		}
	}
	if session.Number == 0 { // the session was lost, or forgotten after it was listed
		return nil
	}
	r.recordSession(func(report *Report) {
		report.RecordCount += session.ReplayedCount
		if shouldWrite {
			report.WrittenCount++
		}
		switch status {
		case store.SnapshotCurrent:
			report.CurrentCount++
		case store.SnapshotBehind:
			report.BehindCount++
		case store.SnapshotMissing:
			report.MissingCount++
		case store.SnapshotWrong:
			report.WrongCount++
			report.addProblem(Problem{decodeSessionID(token), "wrong", "the snapshot did not match the session's log"})
		}
	})
	return nil
}

func (r *replayer) recordSession(update func(*Report)) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.report.SessionCount++
	update(&r.report)
	if r.OnProgress != nil {
		r.OnProgress(&r.report)
	}
}

func (r *Report) addProblem(problem Problem) {
	if len(r.Problems) < maxProblems {
		r.Problems = append(r.Problems, problem)
	}
}

func decodeSessionID(token subjects.Token) string {
	if id, err := token.Decode(); err == nil {
		return id
	}
	return string(token)
}
