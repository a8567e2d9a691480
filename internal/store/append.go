package store

import (
	"context"
	"errors"
	"strconv"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/nats-io/nuid"

	"github.com/secateur/secateur/internal/bufpool"
	"github.com/secateur/secateur/internal/engine"
	"github.com/secateur/secateur/internal/ledger"
	"github.com/secateur/secateur/internal/natsutil"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/subjects"
)

// maxInlineBodyBytes is the largest total size of bodies that is stored inside the record. Larger inline bodies would
// slow down writes to every session of the shard, and every read of this session's tail.
const maxInlineBodyBytes = 64 << 10

// maxBodiesPerRecord keeps the body list, at up to 15 bytes per entry, within one NATS message.
const maxBodiesPerRecord = 32 << 10

// Append commits step's record, bodies and audit events on the condition that session is still at the end of its log,
// and advances session. It fails with ErrConflict or a *wire.Error. After a timeout the record may have been stored.
func (s *Store) Append(ctx context.Context, session *Session, step *engine.Step) error {
	connectionID := s.readConnectionID()
	if err := s.verifyLastRecord(ctx, session, connectionID); err != nil {
		return err
	}
	record, err := step.Record.MarshalBinary()
	if err != nil {
		return err
	}
	envelope := &logEnvelope{Number: session.Number + 1, PreviousSequence: session.Sequence, PreviousChecksum: uint32(session.checksum), Ledger: ledger.Encode(step.Entries)}
	if envelope.Record, err = s.packPayload(ctx, session.Token, record, s.chunkBytes/2); errors.Is(err, natsutil.ErrUnreadable) {
		return classifyError("write the record", err)
	} else if err != nil {
		return err
	}
	totalBodyBytes := 0
	for _, body := range step.Bodies {
		totalBodyBytes += len(body.Data)
	}
	scratch := bufpool.Get(totalBodyBytes + computeCompressBufferSize(totalBodyBytes))
	defer scratch.Release()
	if err := s.packBodies(ctx, session, envelope, step.Bodies, scratch.Bytes); err != nil {
		return err
	}
	if err := s.indexHandles(ctx, session, envelope, step.Handles, step.HandlesTenant); err != nil {
		return err
	}
	message, err := s.commitEnvelope(ctx, session.Token, envelope, step.Events)
	if err != nil {
		return err
	}
	session.State = step.NextState
	session.advance(message, envelope)
	s.recentCommits.addRecord(connectionID, logLocation{s.selectShard(session.Token).logStream, message.Sequence}, committedMessage{session.Token, envelope.Ledger, session.checksum}, len(step.Events))
	return nil
}

// packBodies adds to envelope the bodies that session has not stored yet. It concatenates and compresses them in
// scratch.
func (s *Store) packBodies(ctx context.Context, session *Session, envelope *logEnvelope, bodies []engine.Body, scratch []byte) error {
	concatenatedBodies := scratch
	seenDigests := make(map[wire.Digest]bool)
	for _, body := range bodies {
		if !seenDigests[body.Digest] && !session.bodyLocations.containsDigest(body.Digest) {
			seenDigests[body.Digest] = true
			envelope.Bodies = append(envelope.Bodies, bodyEntry{Digest: body.Digest, Size: len(body.Data)})
			concatenatedBodies = append(concatenatedBodies, body.Data...)
		}
	}
	if len(envelope.Bodies) > maxBodiesPerRecord {
		return wire.Errorf(wire.CodeTooLarge, "the request has %d distinct new messages; the limit is %d, so send them in pages", len(envelope.Bodies), maxBodiesPerRecord)
	}
	if len(envelope.Bodies) == 0 {
		return nil
	}
	concatenatedBodies, envelope.UncompressedBytes = compressBodies(concatenatedBodies[len(concatenatedBodies):], concatenatedBodies)
	bodiesPayload, err := s.packPayload(ctx, session.Token, concatenatedBodies, min(maxInlineBodyBytes, s.chunkBytes/2))
	envelope.Contents = &bodiesPayload
	if errors.Is(err, natsutil.ErrUnreadable) {
		return nil // pruning needs no bodies, and RepairBodies stores these under other blob names
	}
	return err
}

// commitEnvelope writes envelope and events on the condition that envelope.PreviousSequence is the subject's last
// sequence.
func (s *Store) commitEnvelope(ctx context.Context, token subjects.Token, envelope *logEnvelope, events []wire.Event) (storedMessage, error) {
	data, err := envelope.encode()
	if err != nil {
		return storedMessage{}, err
	}
	shard := s.selectShard(token)
	record := &nats.Msg{Subject: shard.formatLogSubject(token), Data: data, Header: nats.Header{
		jetstream.ExpectedLastSubjSeqHeader: {strconv.FormatUint(envelope.PreviousSequence, 10)},
	}}
	var sequence uint64
	if len(events) == 0 {
		sequence, err = s.publish(ctx, record)
	} else {
		sequence, err = s.publishBatch(ctx, record, shard.formatAuditSubject(token), events)
	}
	if err != nil {
		return storedMessage{}, classifyError("write to "+shard.logStream, err)
	}
	return storedMessage{Sequence: sequence - uint64(len(events)), Data: data}, nil
}

// publishBatch stores record and events as one atomic batch, in one round trip. It returns the sequence of the last
// event.
func (s *Store) publishBatch(ctx context.Context, record *nats.Msg, auditSubject string, events []wire.Event) (uint64, error) {
	// The connection may have failed over to another server since Open checked the version.
	if err := checkServerVersion(s.nc); err != nil {
		return 0, err
	}
	batch := []*nats.Msg{record}
	for _, event := range events {
		data, err := encodeEvent(event, s.computeMaxMessageBytes())
		if err != nil {
			return 0, err
		}
		batch = append(batch, &nats.Msg{Subject: auditSubject, Data: data, Header: nats.Header{}})
	}
	batchID, lastMessage := nuid.Next(), batch[len(batch)-1]
	for i, message := range batch {
		message.Header.Set("Nats-Batch-Id", batchID)
		message.Header.Set("Nats-Batch-Sequence", strconv.Itoa(i+1))
	}
	lastMessage.Header.Set("Nats-Batch-Commit", "1")

	select {
	case s.batchSemaphore <- struct{}{}:
		defer func() { <-s.batchSemaphore }()
	case <-ctx.Done():
		return 0, ctx.Err()
	}
	for _, message := range batch[:len(batch)-1] {
		if err := s.nc.PublishMsg(message); err != nil {
			return 0, err
		}
	}
	return s.publish(ctx, lastMessage)
}

// encodeEvent omits trailing results until the encoded event fits in maxBytes, because the event's size must not fail a
// round.
func encodeEvent(event wire.Event, maxBytes int) ([]byte, error) {
	for {
		data, err := wire.JSON.Marshal(&event)
		if err != nil || len(data) <= maxBytes || len(event.Results) == 0 {
			return data, err
		}
		// Each retry omits the last quarter of the results, so the number of encodings is logarithmic.
		keptCount := len(event.Results) * 3 / 4
		event.OmittedResultCount += len(event.Results) - keptCount
		event.Results = event.Results[:keptCount]
	}
}

// computeMaxMessageBytes returns the size limit of an audit event or of inline snapshot contents. chunkBytes is at most
// half of the server's maximum payload, so at least a quarter of the payload remains for headers and other fields.
func (s *Store) computeMaxMessageBytes() int { return s.chunkBytes * 3 / 2 }
