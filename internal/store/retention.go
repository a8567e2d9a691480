package store

import (
	"cmp"
	"context"
	"errors"
	"math"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/secateur/secateur/internal/natsutil"
	"github.com/secateur/secateur/kv"
)

// The pool's retention is stored both in metadata and in the bucket, so that losing one copy cannot shorten it.
const (
	retentionMetadataKey = "pool.retention"
	// retentionBucketKey contains a dot, so it cannot collide with a session token. Workers of format version 1 also
	// read and write this key.
	retentionBucketKey = "pool.retention"
)

// unlimitedRetention represents a retention of 0 as a value that compares greater than all others.
const unlimitedRetention = time.Duration(math.MaxInt64)

// ExtendRetention raises the pool's retention to at least minRetention, and returns the effective retention. In both
// values 0 means unlimited. Only SetRetention shortens the retention.
func (s *Store) ExtendRetention(ctx context.Context, minRetention time.Duration) (time.Duration, error) {
	bucketRetention := s.readBucketRetention(ctx)
	metadataRetention, err := s.raiseMetadata(ctx, s.shards[0], retentionMetadataKey, int64(max(cmp.Or(minRetention, unlimitedRetention), bucketRetention)))
	// A full stream must not fail the call, because expiry is what frees space.
	if err != nil && !isUnwritable(err) {
		return 0, err
	}
	retention := time.Duration(metadataRetention) % unlimitedRetention
	if time.Duration(metadataRetention) != bucketRetention {
		_ = s.writeBucketRetention(ctx, retention) // InspectBucket reports a missing bucket
	}
	return retention, nil
}

// SetRetention replaces the pool's retention. A worker configured with a longer retention raises it again.
func (s *Store) SetRetention(ctx context.Context, retention time.Duration) error {
	shard := s.shards[0]
	for attempt := 1; ; attempt++ {
		_, err := s.updateMetadata(ctx, shard, retentionMetadataKey, func(int64) int64 { return int64(cmp.Or(retention, unlimitedRetention)) })
		isMetadataWritten := err == nil
		if isUnwritable(err) {
			err = s.purge(ctx, shard.blobStream, shard.formatBlobSubject(metadataToken, retentionMetadataKey)) // the bucket's copy applies alone
		}
		if err = cmp.Or(err, s.writeBucketRetention(ctx, retention)); err != nil && (!isMetadataWritten || !errors.Is(err, natsutil.ErrUnreadable)) {
			return err
		}
		// A worker may have restored one copy from the other between the two writes.
		if effectiveRetention, _ := s.ReadRetention(ctx); effectiveRetention == retention || attempt == maxLagAttempts {
			return nil
		}
	}
}

// ReadRetention returns the pool's retention, where 0 means unlimited. found is false if neither copy can be read.
func (s *Store) ReadRetention(ctx context.Context) (retention time.Duration, found bool) {
	metadataRetention, _, _ := s.readMetadata(ctx, s.shards[0], retentionMetadataKey) // on error the bucket's copy applies
	retention = max(time.Duration(metadataRetention), s.readBucketRetention(ctx))
	return retention % unlimitedRetention, retention > 0
}

func (s *Store) writeBucketRetention(ctx context.Context, retention time.Duration) error {
	ctx, cancel := context.WithTimeout(ctx, restoreTimeout)
	defer cancel()
	bucket, err := s.js.KeyValue(ctx, kv.Bucket)
	if err != nil {
		return err
	}
	value := []byte(retention.String())
	err = natsutil.RetryCompareAndSet(ctx, func() (uint64, error) {
		currentEntry, err := bucket.Get(ctx, retentionBucketKey)
		if err == nil {
			_, err = bucket.Update(ctx, retentionBucketKey, value, currentEntry.Revision())
			return currentEntry.Revision(), err
		}
		if errors.Is(err, jetstream.ErrKeyNotFound) {
			_, err = bucket.Create(ctx, retentionBucketKey, value)
		}
		return 0, err
	})
	s.reportUnreadableKey(ctx, "", retentionBucketKey, err)
	return err
}

// readBucketRetention returns the bucket's copy of the retention, or 0 if that is missing or unreadable.
func (s *Store) readBucketRetention(ctx context.Context) time.Duration {
	ctx, cancel := context.WithTimeout(ctx, restoreTimeout)
	defer cancel()
	bucket, err := s.js.KeyValue(ctx, kv.Bucket)
	if err != nil {
		return 0
	}
	entry, err := bucket.Get(ctx, retentionBucketKey)
	if err != nil {
		return 0
	}
	retention, err := time.ParseDuration(string(entry.Value()))
	if err != nil {
		return 0
	}
	return cmp.Or(retention, unlimitedRetention)
}
