package store

import (
	"context"
	"errors"
	"fmt"
	"math"
	"strconv"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/subjects"
)

// A running server silently skips a corrupt record in reads and purges, but still counts the record and uses its
// sequence for the compare-and-set.

// CheckReadable fails with CodeDamaged if the leader cannot read the session's last record. A replay cannot detect this
// case, because no later record reveals a gap.
func (s *Store) CheckReadable(ctx context.Context, session *Session) error {
	shard := s.selectShard(session.Token)
	lastSequence, err := s.findUnreadableLastSequence(ctx, session.Token)
	if lastSequence == 0 {
		return err
	}
	damageErr := newDamagedError(lastSequence, "cannot be read by its server")
	s.reportLoss(ctx, Loss{
		ID: computeLossID(LostRecords, session.Token, damageErr), Kind: LostRecords, DetectedBy: "server",
		Session: session.Token, Stream: shard.logStream, Detail: damageErr.Error(),
	})
	return damageErr
}

// findUnreadableLastSequence returns the sequence of the session's last record if the leader cannot read that record,
// and 0 otherwise.
func (s *Store) findUnreadableLastSequence(ctx context.Context, token subjects.Token) (uint64, error) {
	shard := s.selectShard(token)
	if countsBySubject, err := s.countBySubject(ctx, shard.logStream, shard.formatLogSubject(token)); err != nil || len(countsBySubject) == 0 {
		return 0, err
	}
	lastSequence, err := s.probeLastSequence(ctx, token)
	if lastSequence == 0 {
		return 0, err
	}
	if message, err := s.readFromLeader(ctx, shard.logStream, getRequest{Sequence: lastSequence}); err != nil || message.Sequence != 0 {
		return 0, err
	}
	// A concurrent purge also makes the record unreadable, but changes the last sequence.
	if recheckedSequence, err := s.probeLastSequence(ctx, token); recheckedSequence != lastSequence {
		return 0, err
	}
	return lastSequence, nil
}

// probeLastSequence publishes with an impossible expected sequence, and parses the subject's last sequence from the
// rejection. It returns 0 if the rejection does not contain a sequence.
func (s *Store) probeLastSequence(ctx context.Context, token subjects.Token) (sequence uint64, _ error) {
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	shard := s.selectShard(token)
	_, err := s.publish(ctx, &nats.Msg{Subject: shard.formatLogSubject(token), Header: nats.Header{
		jetstream.ExpectedLastSubjSeqHeader: {strconv.FormatInt(math.MaxInt64/10, 10)},
	}})
	if apiErr, ok := errors.AsType[*jetstream.APIError](err); ok {
		_, _ = fmt.Sscanf(apiErr.Description, "wrong last sequence: %d", &sequence)
		return sequence, nil
	}
	return 0, classifyError("probe "+shard.logStream, err)
}

// writeTombstoneIfUnreadable appends a tombstone after an unreadable record that a purge skipped, so that the session
// can start again.
func (s *Store) writeTombstoneIfUnreadable(ctx context.Context, token subjects.Token) error {
	lastSequence, err := s.findUnreadableLastSequence(ctx, token)
	if lastSequence == 0 {
		return err
	}
	if _, err = s.commitEnvelope(ctx, token, &logEnvelope{PreviousSequence: lastSequence}, nil); errors.Is(err, ErrConflict) || HasCode(err, wire.CodeStorageFull) {
		return nil
	}
	return err
}
