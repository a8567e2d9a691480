package store

import (
	"cmp"
	"context"
	"errors"
	"math"

	"github.com/zeebo/xxh3"

	"github.com/secateur/secateur/internal/codec"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/pipeline"
	"github.com/secateur/secateur/subjects"
)

// sessionOverheadBytes covers a Session, its entry in a cache and the allocator's rounding.
const sessionOverheadBytes = 512

// Session is a session's state at a position in its log. It is not safe for concurrent use. State is replaced, never
// mutated.
type Session struct {
	Token subjects.Token
	State *pipeline.State
	Position
	// ReplayedCount is the number of records read from the log to reach Position.
	ReplayedCount int

	bodyLocations locationSet
	// recentGrantHashes holds the hashes of the most recently written grants.
	recentGrantHashes []wire.Digest
	// tailRecordCount and tailBytes measure the records after the last snapshot, which a cold load must replay.
	tailRecordCount, tailBytes int
	// invalidSnapshotRevision is the bucket revision of a stored snapshot that does not match the log, or 0.
	invalidSnapshotRevision uint64
	// hasBodyBlobs is true if a replayed or appended record stores its bodies in a blob.
	hasBodyBlobs  bool
	lastBodyCheck bodyCheck
	// verifiedConnectionID identifies the last connection on which the log was known to contain Position.
	verifiedConnectionID uint64
}

// Position identifies the last message of a session's log.
type Position struct {
	// Sequence is the message's stream sequence, which the next write must expect.
	Sequence uint64
	// Number is the session's record count. It is 0 if the session does not exist.
	Number uint64
	// checksum distinguishes the message from one with the same sequence in a recreated stream.
	checksum uint64
}

func (p Position) matchesMessage(message storedMessage) bool {
	return message.Sequence == p.Sequence && xxh3.Hash(message.Data) == p.checksum
}

// NewSession returns a session at the start of its log.
func NewSession(token subjects.Token) *Session {
	return &Session{Token: token, State: new(pipeline.State)}
}

// EstimateMemoryBytes estimates the session's size in a cache.
func (s *Session) EstimateMemoryBytes() int {
	// The factors are approximate bytes per element: 16 per BodyLocation, 8 per digest and 24 per map entry.
	return sessionOverheadBytes + 2*len(s.Token) + 16*cap(s.bodyLocations) + 8*cap(s.recentGrantHashes) + 24*len(s.lastBodyCheck.lostDigests) + s.State.EstimateMemoryBytes()
}

// reset empties the session, except for Token, ReplayedCount and invalidSnapshotRevision.
func (s *Session) reset() {
	*s = Session{Token: s.Token, State: new(pipeline.State), ReplayedCount: s.ReplayedCount, invalidSnapshotRevision: s.invalidSnapshotRevision}
}

// advance moves Position to message, whose record must already be applied to State.
func (s *Session) advance(message storedMessage, envelope *logEnvelope) {
	s.Position = Position{message.Sequence, envelope.Number, xxh3.Hash(message.Data)}
	s.bodyLocations.addBodies(envelope.Bodies, message.Sequence)
	s.hasBodyBlobs = s.hasBodyBlobs || envelope.Contents != nil && envelope.Contents.Blob != nil
	s.tailRecordCount++
	s.tailBytes += len(message.Data)
	if envelope.Record.Blob != nil {
		s.tailBytes += envelope.Record.Blob.Size
	}
}

// Load reads a session from its snapshot, if that matches the log, and the subsequent records.
func (s *Store) Load(ctx context.Context, token subjects.Token) (*Session, error) {
	session := NewSession(token)
	if err := s.Reload(ctx, session); err != nil {
		return nil, err
	}
	return session, nil
}

// Reload is like Load, but reads into session. Like CatchUp and Verify, it leaves session at a valid position on
// failure, so that a long read can resume later.
func (s *Store) Reload(ctx context.Context, session *Session) error {
	var snapshotObservation observation
	session.reset()
	if s.restoreSnapshot(ctx, session) {
		err := s.replayFromLast(ctx, session)
		if errors.Is(err, errLastRecordMissing) {
			snapshotObservation = session.newObservation("snapshot")
		} else if !HasCode(err, wire.CodeDamaged) {
			session.invalidSnapshotRevision = 0
			return err
		}
		session.reset()
	}
	err := s.replayAll(ctx, session)
	if err == nil {
		err = s.detectLoss(ctx, session, snapshotObservation)
	}
	if err != nil && snapshotObservation.epoch != 0 && !HasCode(err, wire.CodeDamaged) {
		session.reset() // the next load must read the snapshot again to detect the loss
	}
	return err
}

// replayAll replays to the end of the log, and confirms any damage with the leader.
func (s *Store) replayAll(ctx context.Context, session *Session) error {
	err := s.replayLog(ctx, session, fromNextRecord, math.MaxUint64)
	if HasCode(err, wire.CodeDamaged) {
		return s.confirmDamage(ctx, session, err)
	}
	return err
}

// reloadAndDetectLoss reloads a cached session that the log does not continue, and reports a loss if the log lacks the
// cached position.
func (s *Store) reloadAndDetectLoss(ctx context.Context, session *Session) error {
	cachedObservation := session.newObservation("worker")
	if err := s.Reload(ctx, session); err != nil {
		return err
	}
	return s.detectLoss(ctx, session, cachedObservation)
}

// CatchUp replays the records that follow the session's position.
func (s *Store) CatchUp(ctx context.Context, session *Session) error {
	initialPosition := session.Position
	if initialPosition.Sequence == 0 {
		return s.Reload(ctx, session)
	}
	err := s.replayLog(ctx, session, fromNextRecord, math.MaxUint64)
	switch {
	case HasCode(err, wire.CodeDamaged):
		return s.reloadAndDetectLoss(ctx, session) // the cached state may be wrong, or the damage may precede a snapshot
	case err == nil && session.Position == initialPosition:
		return s.Verify(ctx, session)
	}
	return err
}

// Verify is like CatchUp, for a session that is probably current. It also reads the session's last record, which is
// missing if the session was forgotten.
func (s *Store) Verify(ctx context.Context, session *Session) error {
	if session.Sequence == 0 {
		return s.Reload(ctx, session)
	}
	err := s.replayFromLast(ctx, session)
	if errors.Is(err, errLastRecordMissing) || HasCode(err, wire.CodeDamaged) {
		return s.reloadAndDetectLoss(ctx, session)
	}
	return err
}

// IsReplicated reports whether the streams have several replicas, in which case a read may be stale.
func (s *Store) IsReplicated() bool { return s.replicaCount > 1 }

var errLastRecordMissing = errors.New("the session's last record is missing from the log")

// replayFromLast checks that the log contains the session's last record, and replays the subsequent records. It returns
// errLastRecordMissing only if the leader also lacks that record.
func (s *Store) replayFromLast(ctx context.Context, session *Session) error {
	err := s.replayLog(ctx, session, fromLastRecord, math.MaxUint64)
	if errors.Is(err, errLastRecordMissing) && s.IsReplicated() {
		if hasRecord, err := s.containsRecord(ctx, session.Token, session.Position); hasRecord || err != nil {
			return err
		}
	}
	return err
}

// containsRecord reports whether the leader's log contains the message at position.
func (s *Store) containsRecord(ctx context.Context, token subjects.Token, position Position) (bool, error) {
	shard := s.selectShard(token)
	message, err := s.readFromLeader(ctx, shard.logStream, getRequest{Sequence: position.Sequence, NextBySubject: shard.formatLogSubject(token)})
	return position.matchesMessage(message), err
}

// The values of startOffset: the first sequence to read, relative to the session's position.
const (
	fromLastRecord = 0
	fromNextRecord = 1
)

// replayLog applies the session's records up to maxSequence, reading from any replica. Workers and the replayer both
// use it.
func (s *Store) replayLog(ctx context.Context, session *Session, startOffset, maxSequence uint64) error {
	return s.replayWithScanner(ctx, s.scanSubject, session, startOffset, maxSequence)
}

// replayWithScanner applies the records that scan yields, up to maxSequence. With fromLastRecord, the first message
// must match session.Position, or the result is errLastRecordMissing. A tombstone or a first record resets the session
// and clears earlier damage, so the scan continues past a gap or an undecodable record. In a replay from the start, a
// record whose PreviousSequence matches but whose number or checksum does not is an orphan record, which resets the session.
func (s *Store) replayWithScanner(ctx context.Context, scan scanFunc, session *Session, startOffset, maxSequence uint64) error {
	shard := s.selectShard(session.Token)
	isAnchored, isStateForked := startOffset == fromNextRecord, false
	isFullReplay, connectionID := session.Sequence == 0, s.readConnectionID()
	var damageErr error
	// firstOrphanSequence is the sequence of the first orphan record since the last tombstone or first record, or 0.
	var firstOrphanSequence uint64
	for message, err := range scan(ctx, shard.logStream, shard.formatLogSubject(session.Token), session.Sequence+startOffset) {
		if err != nil {
			return err
		}
		if !isAnchored {
			if isAnchored = session.matchesMessage(message); !isAnchored {
				break
			}
			continue
		}
		if message.Sequence > maxSequence {
			break
		}
		session.ReplayedCount++
		envelope, err := decodeEnvelope(message.Data)
		switch {
		case errors.Is(err, codec.ErrNewerFormat):
			damageErr = newUpgradeError("a record of the session")
			continue
		case err == nil && envelope.Number <= 1:
			// Earlier records belong to a removed session, even if they have not been purged yet.
			session.reset()
			damageErr, firstOrphanSequence = nil, 0
		case damageErr != nil:
			continue
		case err != nil:
			damageErr = newDamagedError(message.Sequence, err.Error())
			continue
		case envelope.PreviousSequence != session.Sequence, !isFullReplay && !envelope.isSuccessorOf(session.Position):
			damageErr = newDamagedError(message.Sequence, "does not follow the one before it, so records are missing")
			continue
		case !envelope.isSuccessorOf(session.Position):
			session.resetAtOrphan(message)
			firstOrphanSequence = cmp.Or(firstOrphanSequence, message.Sequence)
			continue
		}
		if !isStateForked {
			session.State, isStateForked = session.State.Fork(), true
		}
		if err := s.applyRecord(ctx, session, message, envelope); HasCode(err, wire.CodeDamaged) || HasCode(err, wire.CodeUpgrade) {
			damageErr = err
		} else if err != nil {
			return err
		}
	}
	if !isAnchored {
		return errLastRecordMissing
	}
	if isFullReplay || startOffset == fromLastRecord {
		session.verifiedConnectionID = connectionID
	}
	if firstOrphanSequence != 0 {
		s.reportOrphanRecord(ctx, session.Token, firstOrphanSequence)
	}
	return damageErr
}

func (s *Store) applyRecord(ctx context.Context, session *Session, message storedMessage, envelope *logEnvelope) error {
	if !envelope.isTombstone() {
		data, err := s.unpackPayload(ctx, session.Token, envelope.Record)
		if errors.Is(err, errBlobLost) {
			return newDamagedError(message.Sequence, err.Error())
		} else if err != nil {
			return err
		}
		var record pipeline.Record
		if err = record.UnmarshalBinary(data); err == nil {
			if err = session.State.Apply(&record); err != nil {
				session.reset() // the state may be partially updated
			}
		}
		if errors.Is(err, codec.ErrNewerFormat) {
			return newUpgradeError("a record of the session")
		} else if err != nil {
			return newDamagedError(message.Sequence, "cannot be applied")
		}
	}
	session.advance(message, envelope)
	return nil
}
