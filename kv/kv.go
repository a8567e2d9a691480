// Package kv stores a Snapshot of each session's state (settings, TTL clock and active replacements) in a JetStream
// key-value bucket, through SnapshotStore. Snapshots are derived from the log stream, so losing the bucket only
// costs replay time.
package kv

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/secateur/secateur/internal/codec"
	"github.com/secateur/secateur/internal/natsutil"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/subjects"
)

// Bucket is the name of the bucket. A session's key is its token.
const Bucket = "SECATEUR_STATE"

// formatVersion is the format version that Put writes. Get reads all earlier versions too.
const formatVersion = 2

// ErrSuperseded reports that the bucket already contains a snapshot with an equal or higher Sequence, or in a newer
// format.
var ErrSuperseded = errors.New("the stored snapshot has an equal or higher sequence, or a newer format")

// Snapshot is a session's state as of one record of its transcript.
type Snapshot struct {
	// Sequence is the stream sequence of that record.
	Sequence uint64
	// State is the encoded session state, opaque to this package.
	State []byte
	// Revision is the revision of the bucket entry that Get read, or 0 if there was none.
	Revision uint64
	// WrittenAt is the server's timestamp of the bucket entry that Get read.
	WrittenAt time.Time
	// HasNewerFormat is true if a later release wrote the snapshot. State is then empty, and Put never replaces the
	// snapshot.
	HasNewerFormat bool
}

type storedSnapshot struct {
	Version  int    `json:"v"`
	Sequence uint64 `json:"seq"`
	State    []byte `json:"state"`
}

// SnapshotStore reads and writes the bucket. It is safe for concurrent use.
type SnapshotStore struct {
	js           jetstream.JetStream
	cachedBucket atomic.Pointer[jetstream.KeyValue]
}

// New returns a SnapshotStore that opens the bucket on first use, because the bucket may be deleted and recreated at
// any time.
func New(js jetstream.JetStream) *SnapshotStore { return &SnapshotStore{js: js} }

// Get returns a session's snapshot, or the zero value if the key or the bucket does not exist. For an undecodable
// value, the result has a Revision but no State.
func (s *SnapshotStore) Get(ctx context.Context, token subjects.Token) (Snapshot, error) {
	var entry jetstream.KeyValueEntry
	bucket, err := s.openBucket(ctx)
	if err == nil {
		entry, err = bucket.Get(ctx, string(token))
	}
	switch {
	case errors.Is(err, jetstream.ErrKeyNotFound), errors.Is(err, jetstream.ErrBucketNotFound), errors.Is(err, nats.ErrNoResponders):
		return Snapshot{}, nil
	case err != nil:
		return Snapshot{}, fmt.Errorf("read snapshot: %w", err)
	}
	snapshot := Snapshot{Revision: entry.Revision(), WrittenAt: entry.Created()}
	var decodedSnapshot storedSnapshot
	switch err := wire.UnmarshalStored(entry.Value(), &decodedSnapshot); {
	case decodedSnapshot.Version > formatVersion, decodedSnapshot.Version == formatVersion && errors.Is(err, codec.ErrNewerFormat):
		snapshot.HasNewerFormat = true
	case err == nil && decodedSnapshot.Version > 0:
		snapshot.Sequence, snapshot.State = decodedSnapshot.Sequence, decodedSnapshot.State
	}
	return snapshot, nil
}

// Put stores snapshot with a compare-and-set and returns the snapshot that it replaced. The stored Sequence never
// decreases: if snapshot is not more recent, Put returns the stored snapshot and ErrSuperseded.
func (s *SnapshotStore) Put(ctx context.Context, token subjects.Token, snapshot Snapshot) (Snapshot, error) {
	const overheadBytes = 64 // buffer capacity for the fields of storedSnapshot other than the state
	data, err := wire.Msgpack.Append(make([]byte, 0, len(snapshot.State)+overheadBytes), storedSnapshot{formatVersion, snapshot.Sequence, snapshot.State})
	if err != nil {
		return Snapshot{}, err
	}
	bucket, err := s.openBucket(ctx)
	if err != nil {
		return Snapshot{}, fmt.Errorf("write snapshot: %w", err)
	}
	var previousSnapshot Snapshot
	err = natsutil.RetryCompareAndSet(ctx, func() (_ uint64, err error) {
		switch previousSnapshot, err = s.Get(ctx, token); {
		case err != nil:
		case previousSnapshot.HasNewerFormat || previousSnapshot.Sequence >= snapshot.Sequence:
			err = ErrSuperseded
		case previousSnapshot.Revision == 0:
			_, err = bucket.Create(ctx, string(token), data) // Create also overwrites a delete marker
		default:
			_, err = bucket.Update(ctx, string(token), data, previousSnapshot.Revision)
		}
		return previousSnapshot.Revision, err
	})
	if err != nil && !errors.Is(err, ErrSuperseded) {
		return Snapshot{}, fmt.Errorf("write snapshot: %w", err)
	}
	return previousSnapshot, err
}

// Delete removes a session's snapshot, unless it was replaced after revision. It purges the subject, because a delete
// marker would retain the session ID in its key.
func (s *SnapshotStore) Delete(ctx context.Context, token subjects.Token, revision uint64) error {
	stream, err := s.js.Stream(ctx, "KV_"+Bucket)
	if err == nil && revision > 0 {
		err = stream.Purge(ctx, jetstream.WithPurgeSubject("$KV."+Bucket+"."+string(token)), jetstream.WithPurgeSequence(revision+1))
	}
	if err != nil && !errors.Is(err, jetstream.ErrStreamNotFound) {
		return fmt.Errorf("delete snapshot: %w", err)
	}
	return nil
}

func (s *SnapshotStore) openBucket(ctx context.Context) (jetstream.KeyValue, error) {
	if bucket := s.cachedBucket.Load(); bucket != nil {
		return *bucket, nil
	}
	bucket, err := s.js.KeyValue(ctx, Bucket)
	if err == nil {
		s.cachedBucket.Store(&bucket)
	}
	return bucket, err
}
