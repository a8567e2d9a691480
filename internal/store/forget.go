package store

import (
	"context"
	"errors"
	"math"

	"github.com/secateur/secateur/internal/natsutil"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/subjects"
)

// Forget removes a session's records, bodies and snapshot, and reports whether the session had records. Audit events
// remain until they expire.
func (s *Store) Forget(ctx context.Context, token subjects.Token) (hadRecords bool, err error) {
	shard := s.selectShard(token)
	for attempt := 0; ; attempt++ {
		if err := natsutil.SleepWithBackoff(ctx, attempt); err != nil {
			return false, classifyError("forget the session", err)
		}
		lastMessage, err := s.readFromLeader(ctx, shard.logStream, getRequest{LastBySubject: shard.formatLogSubject(token)})
		if err != nil {
			return false, err
		}
		if lastMessage.Sequence == 0 {
			if lastMessage.Sequence, err = s.findUnreadableLastSequence(ctx, token); err != nil {
				return false, err
			}
		}
		hadRecords = hadRecords || lastMessage.Sequence > 0
		epoch, err := s.computeMaxEpoch(ctx, token)
		if err == nil {
			err = s.runRecordedRemoval(ctx, shard, formatForgottenEpochKey(token), epoch, func() error { return s.removeSession(ctx, token, lastMessage.Sequence) })
		}
		if !errors.Is(err, ErrConflict) {
			return hadRecords, err
		}
	}
}

// computeMaxEpoch returns an upper bound on the session's epochs so far, whether the worker's or the server's clock is
// ahead.
func (s *Store) computeMaxEpoch(ctx context.Context, token subjects.Token) (int64, error) {
	logInfo, err := s.requireStreamInfo(ctx, s.selectShard(token).logStream)
	if err != nil {
		return 0, err
	}
	// Read errors are ignored, because a damaged session must still be removable.
	session := NewSession(token)
	if !s.restoreSnapshot(ctx, session) || s.replayFromLast(ctx, session) != nil {
		_ = s.replayLog(ctx, session, fromNextRecord, math.MaxUint64)
	}
	return max(logInfo.TimeStamp.UnixMilli(), session.State.Epoch()), nil
}

// removeSession deletes the session whose last message has lastSequence, or fails with ErrConflict. It writes a
// tombstone before it purges anything, so a concurrent writer either wins the compare-and-set and keeps the whole
// session, or starts a new session after the tombstone.
func (s *Store) removeSession(ctx context.Context, token subjects.Token, lastSequence uint64) error {
	shard := s.selectShard(token)
	// The purges are bounded by blobInfo's last sequence. Blobs are written before their record, so a new session's
	// blobs have later sequences.
	blobInfo, err := s.requireStreamInfo(ctx, shard.blobStream)
	if err != nil {
		return err
	}
	tombstone, err := s.commitEnvelope(ctx, token, &logEnvelope{PreviousSequence: lastSequence}, nil)
	isStreamFull := HasCode(err, wire.CodeStorageFull)
	if isStreamFull {
		tombstone.Sequence = lastSequence // proceed without a tombstone, because removal is what frees space
	} else if err != nil {
		return err
	}
	// The log is purged last, so that a partially removed session stays listed and a later sweep removes it.
	if err := s.purgeIndex(ctx, token, blobInfo.State.LastSeq); err != nil {
		return err
	}
	if err := s.purgeThrough(ctx, shard.blobStream, shard.formatBlobSubject(token, ">"), blobInfo.State.LastSeq); err != nil {
		return err
	}
	if err := s.purgeFragments(ctx, token); err != nil {
		return err
	}
	if err := s.deleteSnapshot(ctx, token, math.MaxUint64); err != nil {
		return err
	}
	if err := s.aggregateLedger(ctx, shard); err != nil {
		return err
	}
	if err := s.purgeThrough(ctx, shard.logStream, shard.formatLogSubject(token), tombstone.Sequence); err != nil {
		return err
	}
	if err := s.writeTombstoneIfUnreadable(ctx, token); err != nil {
		return err
	}
	// A worker may have saved a snapshot since the first deletion; see SaveSnapshot.
	if err := s.deleteSnapshot(ctx, token, math.MaxUint64); err != nil || !isStreamFull {
		return err
	}
	return s.removeIfDamaged(ctx, token)
}

// removeIfDamaged handles a removal without a tombstone. A concurrently written record then has no predecessor, so the
// session is damaged and is removed again.
func (s *Store) removeIfDamaged(ctx context.Context, token subjects.Token) error {
	err := s.replayLog(ctx, NewSession(token), fromNextRecord, math.MaxUint64)
	if HasCode(err, wire.CodeDamaged) {
		_, err = s.Forget(ctx, token)
	}
	return err
}

func (s *Store) purgeFragments(ctx context.Context, token subjects.Token) error {
	if info, err := fetchStreamInfo(ctx, s.js, FragmentStream); err != nil || info == nil || info.State.Msgs == 0 {
		return err
	}
	return s.purge(ctx, FragmentStream, formatFragmentSubject(token, ">"))
}
