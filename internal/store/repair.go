package store

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/secateur/secateur/internal/natsutil"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/subjects"
)

// newRepairBlobRef returns the reference under which a resent lost body is stored: a separate blob named after the
// body's digest. A repair does not modify the log.
func newRepairBlobRef(digest wire.Digest, size int) *blobRef { return &blobRef{uint64(digest), size} }

// checkIntervalFactor is the minimum interval between resend-triggered body checks, as a multiple of the last check's
// duration. It bounds the cost of gateways that always send the full history.
const checkIntervalFactor = 1000

// verifyGenerationKey is the metadata key that makes workers check bodies. It is set from a loss in a blob stream until
// that loss is acknowledged. A later LostFile loss increases the value.
const verifyGenerationKey = "blobs.suspect"

// bodyCheck is the result of the last check of a session's bodies.
type bodyCheck struct {
	lostDigests   map[wire.Digest]bool
	nextCheckTime time.Time
	generation    int64
	// needsResend is true until the gateway has been asked to resend the lost bodies.
	needsResend bool
	// acknowledgedLoss is set if the operator has acknowledged the loss.
	acknowledgedLoss *Loss
}

func (l *Loss) isInBlobStream() bool { return strings.HasPrefix(l.Stream, blobStreamPrefix) }

// raiseVerifyGeneration makes every worker check the bodies of the sessions that it serves.
func (s *Store) raiseVerifyGeneration(ctx context.Context, loss *Loss) error {
	generation := int64(1)
	if loss.Kind == LostFile {
		generation = loss.FoundAt.UnixMilli()
	}
	generation, err := s.raiseMetadata(ctx, s.shards[0], verifyGenerationKey, generation)
	s.verifyGeneration.Store(generation)
	return err
}

// InspectBlobs refreshes verifyGeneration, which is non-zero if any process has detected a loss in a blob stream and
// the loss record still exists.
func (s *Store) InspectBlobs(ctx context.Context) error {
	generation, _, err := s.readMetadata(ctx, s.shards[0], verifyGenerationKey)
	if err != nil {
		return err
	}
	// A loss record is removed with its session and can then not be acknowledged, so the generation applies only while
	// a record exists.
	hasBlobLoss := false
	if generation != 0 {
		err = s.ScanLosses(ctx, subjects.AnySession, func(loss Loss) { hasBlobLoss = hasBlobLoss || loss.isInBlobStream() })
	}
	if err == nil && !hasBlobLoss {
		generation = 0
	}
	s.verifyGeneration.Store(generation)
	return err
}

// TakeResendRequest reports whether the current history has lost bodies that the gateway should resend. It returns true
// at most once per check.
func (s *Session) TakeResendRequest() bool {
	needsResend := s.lastBodyCheck.needsResend
	s.lastBodyCheck.needsResend = false
	return needsResend && slices.ContainsFunc(s.State.ListDigests(), func(digest wire.Digest) bool { return s.lastBodyCheck.lostDigests[digest] })
}

// RepairBodies stores again the elements of messages whose bodies the session has lost, and returns their count. It
// first runs CheckBodies in two cases:
//   - verifyGeneration has increased since the session's last check.
//   - isResend is true and nextCheckTime has passed.
func (s *Store) RepairBodies(ctx context.Context, session *Session, messages [][]byte, isResend bool) (repairedCount int, err error) {
	lastCheck, generation := &session.lastBodyCheck, s.verifyGeneration.Load()
	if isNewGeneration := generation > lastCheck.generation; isNewGeneration || isResend && time.Now().After(lastCheck.nextCheckTime) {
		startTime := time.Now()
		err := s.CheckBodies(ctx, session)
		lastCheck.nextCheckTime, lastCheck.generation, lastCheck.needsResend = startTime.Add(checkIntervalFactor*time.Since(startTime)), max(generation, lastCheck.generation), !isResend
		if err != nil {
			return 0, err
		}
	}
	lostDigests := session.lastBodyCheck.lostDigests
	for i := 0; i < len(messages) && len(lostDigests) > 0 && err == nil; i++ {
		if digest := wire.ComputeDigest(messages[i]); lostDigests[digest] {
			if err = s.writeBlob(ctx, session.Token, newRepairBlobRef(digest, len(messages[i])), messages[i]); err == nil {
				delete(lostDigests, digest)
				repairedCount++
			} else if errors.Is(err, natsutil.ErrUnreadable) {
				delete(lostDigests, digest) // the body stays lost, and must not block the other repairs
				err = nil
			}
		}
	}
	if repairedCount == 0 {
		return 0, err
	}
	// A removal that started before these writes does not purge the new blobs, so they are deleted here.
	if isRemoved, cleanupErr := s.isSessionRemoved(ctx, session); isRemoved {
		for _, message := range messages {
			cleanupErr = errors.Join(cleanupErr, s.deleteBlob(ctx, session.Token, newRepairBlobRef(wire.ComputeDigest(message), 0)))
		}
		return 0, cleanupErr
	}
	if loss := lastCheck.acknowledgedLoss; loss != nil { // lower the acknowledged count, so that losing a repaired body is reported again
		loss.missingBodyCount = len(lostDigests)
		err = errors.Join(err, s.resolveLossRecord(ctx, *loss))
	}
	return repairedCount, err
}

// isSessionRemoved reports whether the leader's log lacks the session's last record or has a tombstone after it.
func (s *Store) isSessionRemoved(ctx context.Context, session *Session) (bool, error) {
	shard := s.selectShard(session.Token)
	if err := s.waitForLeader(ctx, shard); err != nil {
		return false, err
	}
	foundLastRecord := false
	for message, err := range s.scanLeader(ctx, shard.logStream, shard.formatLogSubject(session.Token), session.Sequence) {
		if err != nil {
			return false, err
		}
		foundLastRecord = foundLastRecord || session.matchesMessage(message)
		if envelope, err := decodeEnvelope(message.Data); !foundLastRecord || err == nil && envelope.isTombstone() {
			return true, nil
		}
	}
	return !foundLastRecord, nil
}

// HasBodyBlobs reports whether any record stores its bodies in a blob, which CheckBodies would read. The session must
// have been replayed from its first record.
func (s *Session) HasBodyBlobs() bool { return s.hasBodyBlobs }

// CheckBodies reads the blobs that hold the session's bodies, and reports a loss if any body is missing and not
// repaired.
func (s *Store) CheckBodies(ctx context.Context, session *Session) error {
	shard := s.selectShard(session.Token)
	lostDigests := map[wire.Digest]bool{}
	var lostBlobs []blobRef
	for message, err := range s.scanSubject(ctx, shard.logStream, shard.formatLogSubject(session.Token), 1) {
		if err != nil {
			return err
		}
		envelope, err := decodeEnvelope(message.Data)
		if err != nil || message.Sequence > session.Sequence {
			continue
		}
		if envelope.Number <= 1 { // earlier records belong to a removed session
			lostDigests, lostBlobs = map[wire.Digest]bool{}, nil
		}
		if envelope.Contents == nil || envelope.Contents.Blob == nil {
			continue
		}
		if _, err := s.unpackPayload(ctx, session.Token, *envelope.Contents); err == nil {
			continue
		} else if !errors.Is(err, errBlobLost) {
			return err
		}
		for _, body := range envelope.Bodies {
			lostDigests[body.Digest] = true
		}
		repairedBodies, err := s.readRepairedBodies(ctx, session.Token, envelope, lostDigests)
		if err != nil {
			return err
		}
		for digest := range repairedBodies {
			delete(lostDigests, digest)
		}
		lostBlobs = append(lostBlobs, *envelope.Contents.Blob)
	}
	if session.lastBodyCheck.lostDigests, session.lastBodyCheck.acknowledgedLoss = nil, nil; len(lostDigests) == 0 {
		return nil
	}
	if isRemoved, err := s.isSessionRemoved(ctx, session); isRemoved || err != nil {
		return err
	}
	session.lastBodyCheck.lostDigests = lostDigests
	loss := Loss{
		ID: computeLossID(LostBodies, session.Token, lostBlobs), Kind: LostBodies, DetectedBy: "record", Session: session.Token, Stream: shard.blobStream,
		Detail:           fmt.Sprintf("%d messages were in blobs that are missing or altered; a gateway that sends the whole history stores them again", len(lostDigests)),
		missingBodyCount: len(lostDigests),
	}
	if s.isLossAcknowledged(ctx, loss) {
		session.lastBodyCheck.acknowledgedLoss = &loss
	} else {
		s.reportLoss(ctx, loss)
	}
	return nil
}

// readRepairedBodies returns envelope's bodies that are in pendingDigests and that RepairBodies has stored again.
func (s *Store) readRepairedBodies(ctx context.Context, token subjects.Token, envelope *logEnvelope, pendingDigests map[wire.Digest]bool) (map[wire.Digest][]byte, error) {
	shard := s.selectShard(token)
	countsBySubject, err := s.countBySubject(ctx, shard.blobStream, shard.formatBlobSubject(token, "*.0"))
	if err != nil {
		return nil, err
	}
	bodiesByDigest := map[wire.Digest][]byte{}
	for _, body := range envelope.Bodies {
		blob := newRepairBlobRef(body.Digest, body.Size)
		if !pendingDigests[body.Digest] || countsBySubject[shard.formatBlobSubject(token, blob.formatChunkName(0))] == 0 {
			continue
		}
		data, err := s.readBlob(ctx, token, blob)
		if err != nil && !errors.Is(err, errBlobLost) {
			return nil, err
		}
		if err == nil && wire.ComputeDigest(data) == body.Digest {
			bodiesByDigest[body.Digest] = data
		}
	}
	return bodiesByDigest, nil
}
