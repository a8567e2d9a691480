package store

import (
	"context"
	"fmt"
	"math"

	"github.com/zeebo/xxh3"

	"github.com/secateur/secateur/internal/wire"
)

// observation is a session state that a source (a snapshot, a worker's cache or a gateway) has seen. Loss detection
// compares observations with the log: a state that the leader's log lacks is a loss, unless Forget or Expire explains
// it.
type observation struct {
	source   string
	epoch    int64
	revision uint64
	// position is zero for a gateway, which does not know log positions.
	position Position
}

func (s *Session) newObservation(source string) observation {
	return observation{source, s.State.Epoch(), s.State.Revision(), s.Position}
}

// IsMissingRevision reports whether the session's history cannot include epoch and revision.
func (s *Session) IsMissingRevision(epoch int64, revision uint64) bool {
	currentEpoch, currentRevision := s.State.Epoch(), s.State.Revision()
	isAhead := epoch > currentEpoch || epoch == currentEpoch && revision > currentRevision
	// A reset increments both epoch and revision, so an epoch more than currentRevision
	// below currentEpoch predates the creation of this session.
	predatesSession := epoch < currentEpoch-int64(currentRevision)
	return epoch != 0 && (isAhead || predatesSession)
}

// VerifyGatewayRevision checks the epoch and revision that a gateway received in an earlier response. It advances
// session to the end of the leader's log, and reports a loss if the log lacks that revision.
func (s *Store) VerifyGatewayRevision(ctx context.Context, session *Session, epoch int64, revision uint64) error {
	if err := s.CatchUpWithLeader(ctx, session); err != nil || !session.IsMissingRevision(epoch, revision) {
		return err
	}
	return s.reportUnlessRemoved(ctx, session, observation{source: "gateway", epoch: epoch, revision: revision})
}

// detectLoss reports a loss if the leader lacks the record at observedState.position, which comes from a snapshot or a
// worker's cache.
func (s *Store) detectLoss(ctx context.Context, session *Session, observedState observation) error {
	if observedState.epoch == 0 || s.lossWatcher.Load() == nil {
		return nil
	}
	shard := s.selectShard(session.Token)
	if err := s.waitForLeader(ctx, shard); err != nil {
		return err
	}
	// The read has no subject filter: a snapshot that matches another session's record is invalid, but indicates no
	// loss.
	message, err := s.readFromLeader(ctx, shard.logStream, getRequest{Sequence: observedState.position.Sequence})
	if err != nil || xxh3.Hash(message.Data) == observedState.position.checksum {
		return err
	}
	return s.reportUnlessRemoved(ctx, session, observedState)
}

// verifyRecordOrDetectLoss reports whether the log contains the session's last record, and runs detectLoss if it does
// not.
func (s *Store) verifyRecordOrDetectLoss(ctx context.Context, session *Session) (bool, error) {
	hasRecord, err := s.containsRecord(ctx, session.Token, session.Position)
	if hasRecord || err != nil {
		return hasRecord, err
	}
	replayedSession := NewSession(session.Token)
	if err := s.replayAll(ctx, replayedSession); err != nil {
		return false, err
	}
	return false, s.detectLoss(ctx, replayedSession, session.newObservation("worker"))
}

func (s *Store) reportUnlessRemoved(ctx context.Context, session *Session, observedState observation) error {
	if isRemoved, err := s.isExplainedByRemoval(ctx, session, observedState); isRemoved || err != nil {
		return err
	}
	logSummary := "holds no record of the session"
	if session.Number > 0 {
		logSummary = fmt.Sprintf("ends at epoch %d, revision %d", session.State.Epoch(), session.State.Revision())
	}
	s.reportLoss(ctx, Loss{
		ID: computeLossID(LostRecords, session.Token, observedState.epoch, session.Position), Kind: LostRecords, DetectedBy: observedState.source,
		Session: session.Token, Stream: s.selectShard(session.Token).logStream,
		Detail: fmt.Sprintf("the %s has seen epoch %d, revision %d, which the log lacks; it %s", observedState.source, observedState.epoch, observedState.revision, logSummary),
	})
	return nil
}

// confirmDamage replays a damaged session again from the leader, and reports a loss if the damage persists. The first
// read may have hit a faulty replica, or raced with a removal and missed its tombstone.
func (s *Store) confirmDamage(ctx context.Context, session *Session, damageErr error) error {
	if s.reportedLossIDs.Contains(computeLossID(LostRecords, session.Token, damageErr)) {
		return damageErr
	}
	shard := s.selectShard(session.Token)
	if err := s.waitForLeader(ctx, shard); err != nil {
		return err
	}
	session.reset()
	damageErr = s.replayWithScanner(ctx, s.scanLeader, session, fromNextRecord, math.MaxUint64)
	if HasCode(damageErr, wire.CodeDamaged) {
		s.reportLoss(ctx, Loss{
			ID: computeLossID(LostRecords, session.Token, damageErr), Kind: LostRecords, DetectedBy: "record",
			Session: session.Token, Stream: shard.logStream, Detail: damageErr.Error(),
		})
	}
	return damageErr
}

// CatchUpWithLeader is like CatchUp, but reads from the leader, which avoids replica lag and is slow.
func (s *Store) CatchUpWithLeader(ctx context.Context, session *Session) error {
	if err := s.waitForLeader(ctx, s.selectShard(session.Token)); err != nil {
		return err
	}
	err := s.replayWithScanner(ctx, s.scanLeader, session, fromNextRecord, math.MaxUint64)
	if HasCode(err, wire.CodeDamaged) {
		return s.confirmDamage(ctx, session, err)
	}
	return err
}

// waitForLeader is a read barrier: it returns once the log has a leader that has applied every acknowledged write. A
// deposed leader still serves reads for a while, but cannot commit the empty purge that waitForLeader issues.
func (s *Store) waitForLeader(ctx context.Context, shard streamShard) error {
	if !s.IsReplicated() {
		return nil
	}
	return s.purge(ctx, shard.logStream, shard.formatLogSubject(metadataToken))
}
