package store

import (
	"context"
	"encoding/binary"
	"errors"
	"math"
	"slices"
	"time"

	"github.com/zeebo/xxh3"

	"github.com/secateur/secateur/internal/codec"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/kv"
	"github.com/secateur/secateur/pipeline"
	"github.com/secateur/secateur/subjects"
)

// restoreTimeout bounds a bucket access, so that a request still has time to read the log if the bucket hangs.
const restoreTimeout = time.Second

// The tail thresholds trade snapshot writes against load time: higher values mean fewer snapshots, but more records for
// a worker to replay when it loads the session. The effective threshold is the larger of the base value and the value
// that is proportional to the session's message count.
const (
	// baseTailRecords and baseTailBytes apply to short sessions.
	baseTailRecords = 96
	baseTailBytes   = 512 << 10
	// messagesPerTailRecord and tailBytesPerMessage apply to long sessions, whose snapshots cost more to write.
	messagesPerTailRecord = 16
	tailBytesPerMessage   = 256
)

const (
	// snapshotFieldBytes is the encoded size of one digest or sequence in snapshotValue.Contents.
	snapshotFieldBytes = 8
	// snapshotOverheadBytes is the buffer capacity reserved for the fields of a snapshotValue other than its contents.
	snapshotOverheadBytes = 128
)

// snapshotValue is the decoded form of kv.Snapshot.State.
type snapshotValue struct {
	Number uint64 `json:"n"`
	// AnchorChecksum is the checksum of the snapshot's last record.
	AnchorChecksum uint64 `json:"anchor"`
	// HasSequences and BodyCount describe Contents: BodyCount 8-byte digests, then as many 8-byte sequences if
	// HasSequences is true, then the pipeline state.
	HasSequences bool    `json:"placed,omitempty"`
	BodyCount    int     `json:"stored"`
	Contents     payload `json:"contents"`
	Checksum     uint64  `json:"sum"`
}

// Snapshot is a copy of a session that another goroutine may save.
type Snapshot struct{ session Session }

// NeedsSnapshot reports whether the tail exceeds a record or byte threshold, or the stored snapshot is invalid. The
// thresholds grow with the session, so that the amortized snapshot cost per record is constant.
func (s *Session) NeedsSnapshot() bool {
	messageCount := s.State.TotalMessageCount()
	isTailLong := s.tailRecordCount > max(baseTailRecords, messageCount/messagesPerTailRecord)
	isTailLarge := s.tailBytes > max(baseTailBytes, tailBytesPerMessage*messageCount)
	return isTailLong || isTailLarge || s.invalidSnapshotRevision != 0
}

// TailRecordCount returns the number of records after the session's last snapshot.
func (s *Session) TailRecordCount() int { return s.tailRecordCount }

// TakeSnapshot copies the session and resets its tail counters.
func (s *Session) TakeSnapshot() *Snapshot {
	snapshot := &Snapshot{*s}
	snapshot.session.bodyLocations = slices.Clone(s.bodyLocations)
	s.tailRecordCount, s.tailBytes, s.invalidSnapshotRevision = 0, 0, 0
	return snapshot
}

// SaveSnapshot writes snapshot to the bucket, unless a later snapshot is stored or the log lacks the session's last
// record.
func (s *Store) SaveSnapshot(ctx context.Context, snapshot *Snapshot) error {
	session := &snapshot.session
	if session.invalidSnapshotRevision != 0 {
		if err := s.deleteSnapshot(ctx, session.Token, session.invalidSnapshotRevision); err != nil {
			return err
		}
	}
	if session.Number == 0 {
		return nil
	}
	// The stored snapshot may be the only indication of a loss, so it is kept if the log lacks the last record.
	if hasRecord, err := s.verifyRecordOrDetectLoss(ctx, session); !hasRecord {
		return err
	}
	contents, err := session.encode()
	if err != nil {
		return err
	}
	value := snapshotValue{Number: session.Number, AnchorChecksum: session.checksum, HasSequences: true, BodyCount: len(session.bodyLocations), Checksum: xxh3.Hash(contents)}
	if value.Contents, err = s.packPayload(ctx, session.Token, contents, s.computeMaxMessageBytes()); err != nil {
		return err
	}
	data, err := wire.Msgpack.Append(make([]byte, 0, len(value.Contents.Data)+snapshotOverheadBytes), &value)
	if err != nil {
		return err
	}
	otherSnapshot, err := s.snapshots.Put(ctx, session.Token, kv.Snapshot{Sequence: session.Sequence, State: data})
	s.reportUnreadableKey(ctx, session.Token, string(session.Token), err)
	newBlob, otherBlob := value.Contents.Blob, extractSnapshotBlob(otherSnapshot)
	if newBlob != nil && otherBlob != nil && *newBlob == *otherBlob {
		newBlob, otherBlob = nil, nil
	}
	if errors.Is(err, kv.ErrSuperseded) {
		return s.deleteBlob(ctx, session.Token, newBlob)
	} else if err != nil {
		return errors.Join(err, s.deleteBlob(ctx, session.Token, newBlob))
	}
	// Forget deletes the snapshot again after purging the log. So if the record still exists, a concurrent Forget will
	// delete this snapshot.
	hasRecord, err := s.verifyRecordOrDetectLoss(ctx, session)
	if err == nil && !hasRecord {
		err = s.deleteSnapshot(ctx, session.Token, math.MaxUint64)
	}
	return errors.Join(err, s.deleteBlob(ctx, session.Token, otherBlob))
}

// deleteSnapshot removes the session's snapshot and its blob, unless the snapshot's revision exceeds maxRevision.
func (s *Store) deleteSnapshot(ctx context.Context, token subjects.Token, maxRevision uint64) error {
	snapshot, err := s.snapshots.Get(ctx, token)
	if err != nil || snapshot.Revision > maxRevision {
		return err
	}
	if snapshot.Revision == 0 && !s.IsReplicated() {
		return nil
	}
	if err := s.deleteBlob(ctx, token, extractSnapshotBlob(snapshot)); err != nil {
		return err
	}
	// The bound is maxRevision rather than snapshot.Revision, because a replica may have returned an older revision.
	return s.snapshots.Delete(ctx, token, min(maxRevision, math.MaxInt64))
}

func extractSnapshotBlob(snapshot kv.Snapshot) *blobRef {
	var value snapshotValue
	if wire.Msgpack.Unmarshal(snapshot.State, &value) != nil {
		return nil
	}
	return value.Contents.Blob
}

// restoreSnapshot loads the stored snapshot into an empty session, and reports whether it succeeded. It sets
// invalidSnapshotRevision, which the caller clears after verifying the snapshot against the log.
func (s *Store) restoreSnapshot(ctx context.Context, session *Session) bool {
	ctx, cancel := context.WithTimeout(ctx, restoreTimeout)
	defer cancel()
	select {
	case reader := <-s.readerPool: // counts as a concurrent read, because a snapshot can be as large as a page
		snapshot, err := s.snapshots.Get(ctx, session.Token)
		s.readerPool <- reader
		if err == nil {
			err = s.decodeSnapshot(ctx, session, snapshot)
		}
		if err == nil || errors.Is(err, errBadSnapshot) {
			session.invalidSnapshotRevision = snapshot.Revision
		}
		return err == nil
	case <-ctx.Done():
		return false
	}
}

// ReadSnapshot returns the session's bucket entry and its decoded state, without reading the log. The state is nil if
// the entry or the bucket does not exist.
func (s *Store) ReadSnapshot(ctx context.Context, token subjects.Token) (kv.Snapshot, *pipeline.State, error) {
	entry, err := s.snapshots.Get(ctx, token)
	if err != nil || entry.Revision == 0 {
		return entry, nil, err
	}
	session := Session{Token: token}
	err = s.decodeSnapshot(ctx, &session, entry)
	return entry, session.State, err
}

var errBadSnapshot = errors.New("the snapshot cannot be decoded")

// decodeSnapshot loads snapshot into session. On failure session is unchanged.
func (s *Store) decodeSnapshot(ctx context.Context, session *Session, snapshot kv.Snapshot) error {
	var value snapshotValue
	if err := wire.UnmarshalStored(snapshot.State, &value); snapshot.HasNewerFormat || errors.Is(err, codec.ErrNewerFormat) {
		return newUpgradeError("the session's snapshot")
	} else if err != nil {
		return errBadSnapshot
	}
	contents, err := s.unpackPayload(ctx, session.Token, value.Contents)
	if err != nil && !errors.Is(err, errBlobLost) {
		return err
	}
	if err != nil || snapshot.Sequence == 0 || xxh3.Hash(contents) != value.Checksum {
		return errBadSnapshot
	}
	if err := session.decode(contents, value.BodyCount, value.HasSequences); err != nil {
		return err
	}
	session.Position = Position{snapshot.Sequence, value.Number, value.AnchorChecksum}
	return nil
}

// encode returns the session's body locations and state in the layout of snapshotValue.Contents.
func (s *Session) encode() ([]byte, error) {
	encodedState, err := s.State.MarshalBinary()
	bodyCount := len(s.bodyLocations)
	contents := make([]byte, 2*snapshotFieldBytes*bodyCount, 2*snapshotFieldBytes*bodyCount+len(encodedState))
	for i, location := range s.bodyLocations {
		binary.BigEndian.PutUint64(contents[snapshotFieldBytes*i:], uint64(location.Digest))
		binary.BigEndian.PutUint64(contents[snapshotFieldBytes*(bodyCount+i):], location.Sequence)
	}
	return append(contents, encodedState...), err
}

func (s *Session) decode(contents []byte, bodyCount int, hasSequences bool) error {
	entryBytes := snapshotFieldBytes
	if hasSequences {
		entryBytes = 2 * snapshotFieldBytes
	}
	if bodyCount < 0 || bodyCount > len(contents)/entryBytes {
		return errBadSnapshot
	}
	locations, state := make(locationSet, bodyCount), new(pipeline.State)
	for i := range locations {
		if locations[i].Digest = wire.Digest(binary.BigEndian.Uint64(contents[snapshotFieldBytes*i:])); hasSequences {
			locations[i].Sequence = binary.BigEndian.Uint64(contents[snapshotFieldBytes*(bodyCount+i):])
		}
	}
	if err := state.UnmarshalBinary(contents[entryBytes*bodyCount:]); errors.Is(err, codec.ErrNewerFormat) {
		return newUpgradeError("the session's snapshot")
	} else if err != nil || !slices.IsSortedFunc(locations, compareDigests) {
		return errBadSnapshot
	}
	s.bodyLocations, s.State = locations, state
	return nil
}
