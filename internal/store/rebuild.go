package store

import (
	"bytes"
	"context"
	"errors"

	"github.com/secateur/secateur/internal/natsutil"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/kv"
	"github.com/secateur/secateur/subjects"
)

// SnapshotStatus is the result of comparing a session's stored snapshot with its log.
type SnapshotStatus string

// The snapshot statuses.
const (
	// SnapshotCurrent means that the snapshot equals the state at the end of the log.
	SnapshotCurrent SnapshotStatus = "current"
	// SnapshotBehind means that the snapshot equals the state at an earlier record, which is normal.
	SnapshotBehind SnapshotStatus = "behind"
	// SnapshotMissing means that no snapshot exists, which is normal for a short session without a round.
	SnapshotMissing SnapshotStatus = "missing"
	// SnapshotWrong means that the snapshot cannot be decoded or differs from the replayed state.
	SnapshotWrong SnapshotStatus = "wrong"
)

// Rebuild replays a session from its log alone, and compares the stored snapshot with the replayed state. Saving a
// snapshot of the returned session replaces a SnapshotWrong one.
func (s *Store) Rebuild(ctx context.Context, token subjects.Token) (*Session, SnapshotStatus, error) {
	for attempt := 1; ; attempt++ {
		snapshot, err := s.snapshots.Get(ctx, token)
		if err != nil {
			return nil, "", err
		}
		session, status, err := s.replayAndCompare(ctx, token, snapshot)
		if err != nil || status != SnapshotWrong {
			return session, status, err
		}
		// A live worker may have replaced or deleted the snapshot during the replay.
		latestSnapshot, err := s.snapshots.Get(ctx, token)
		if err != nil {
			return nil, "", err
		}
		if latestSnapshot.Revision == snapshot.Revision || attempt == maxLagAttempts {
			session.invalidSnapshotRevision = snapshot.Revision
			return session, status, nil
		}
	}
}

func (s *Store) replayAndCompare(ctx context.Context, token subjects.Token, snapshot kv.Snapshot) (*Session, SnapshotStatus, error) {
	session, snapshotSession, status := NewSession(token), NewSession(token), SnapshotMissing
	if snapshot.Revision != 0 {
		status = SnapshotWrong
	}
	if err := s.decodeSnapshot(ctx, snapshotSession, snapshot); err == nil {
		if err := s.replayToPosition(ctx, session, snapshotSession.Position); err != nil && !HasCode(err, wire.CodeDamaged) {
			return nil, "", err
		}
		snapshotSession.bodyLocations.fillSequences(session.bodyLocations)
		expectedEncoding, expectedErr := session.encode()
		actualEncoding, actualErr := snapshotSession.encode()
		if expectedErr == nil && actualErr == nil && session.Position == snapshotSession.Position && bytes.Equal(expectedEncoding, actualEncoding) {
			status = SnapshotBehind
		}
	} else if !errors.Is(err, errBadSnapshot) {
		return nil, "", err
	}
	if err := s.replayAll(ctx, session); err != nil {
		return nil, "", err
	}
	if status == SnapshotWrong {
		return session, status, s.detectLoss(ctx, session, snapshotSession.newObservation("snapshot"))
	}
	if status == SnapshotBehind && session.Position == snapshotSession.Position {
		status = SnapshotCurrent
	}
	return session, status, nil
}

// replayToPosition replays the log up to position. It retries while the leader has that record and the replica does
// not.
func (s *Store) replayToPosition(ctx context.Context, session *Session, position Position) error {
	for attempt := 1; ; attempt++ {
		if err := s.replayLog(ctx, session, fromNextRecord, position.Sequence); err != nil || session.Sequence == position.Sequence {
			return err
		}
		if hasRecord, err := s.containsRecord(ctx, session.Token, position); !hasRecord {
			return err
		}
		if natsutil.SleepWithBackoff(ctx, attempt) != nil || attempt == maxReplayAttempts {
			return wire.Errorf(wire.CodeUnavailable, "replay log to sequence %d: a replica still lags behind its leader after %d attempts", position.Sequence, attempt)
		}
	}
}

// maxReplayAttempts bounds how often replayToPosition reads from a lagging replica before it fails.
const maxReplayAttempts = 4 * maxLagAttempts
