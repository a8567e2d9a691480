package store

import (
	"context"
	"time"

	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/subjects"
)

// A removal is recorded in metadata before it starts, so that loss detection does not report the removed data. The
// values are epochs, which are timestamps in milliseconds.

// expiredEpochKey is the metadata key of the latest epoch that expiry may have removed from a shard.
const expiredEpochKey = "expired.through"

// formatForgottenEpochKey returns the metadata key of a forgotten session's latest epoch. The key contains only a hash
// of token.
func formatForgottenEpochKey(token subjects.Token) string {
	return wire.ComputeDigest([]byte(token)).String() + forgottenSuffix
}

const forgottenSuffix = ".forgotten"

// maxClockSkew is the assumed maximum by which a worker's clock, the source of epochs, is ahead of the servers'.
const maxClockSkew = time.Hour

// runRecordedRemoval raises key to epoch and then calls remove. If key was unwritable, it retries the write after
// remove, which may have freed space.
func (s *Store) runRecordedRemoval(ctx context.Context, shard streamShard, key string, epoch int64, remove func() error) error {
	_, err := s.raiseMetadata(ctx, shard, key, epoch)
	isUnrecorded := isUnwritable(err)
	if err != nil && !isUnrecorded {
		return err
	}
	if err := remove(); err != nil || !isUnrecorded {
		return err
	}
	if _, err = s.raiseMetadata(ctx, shard, key, epoch); isUnwritable(err) {
		return nil
	}
	return err
}

// isExplainedByRemoval reports whether Forget or Expire may have removed observedState, which the log lacks.
func (s *Store) isExplainedByRemoval(ctx context.Context, session *Session, observedState observation) (bool, error) {
	shard := s.selectShard(session.Token)
	forgottenEpoch, _, err := s.readMetadata(ctx, shard, formatForgottenEpochKey(session.Token))
	if err != nil || observedState.epoch <= forgottenEpoch || observedState.epoch == session.State.Epoch() {
		return observedState.epoch <= forgottenEpoch, err
	}
	expiredEpoch, _, err := s.readMetadata(ctx, shard, expiredEpochKey)
	if err != nil || observedState.epoch > expiredEpoch || observedState.source != "snapshot" {
		return observedState.epoch <= expiredEpoch, err
	}
	// An old session with a recent snapshot was active, so it did not expire. The snapshot is read again because expiry
	// deletes it before the log.
	snapshot, err := s.snapshots.Get(ctx, session.Token)
	return snapshot.Sequence != observedState.position.Sequence || snapshot.WrittenAt.UnixMilli() <= expiredEpoch, err
}
