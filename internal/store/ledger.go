package store

import (
	"bytes"
	"context"
	"errors"
	"iter"
	"time"

	"github.com/vmihailenco/msgpack/v5"

	"github.com/secateur/secateur/internal/natsutil"
	"github.com/secateur/secateur/internal/rollup"
	"github.com/secateur/secateur/subjects"
)

// ledgerToken is the subject token of the ledger totals. They are stored in the blob streams for the same reasons as
// metadata; see metadataToken.
const ledgerToken subjects.Token = "=ledger"

// ledgerShard implements rollup.Shard.
type ledgerShard struct {
	store *Store
	streamShard
}

// LedgerShards implements rollup.Pool.
func (s *Store) LedgerShards() []rollup.Shard {
	shards := make([]rollup.Shard, len(s.shards))
	for i, shard := range s.shards {
		shards[i] = ledgerShard{s, shard}
	}
	return shards
}

// ReadLedgerRecords implements rollup.Pool.
func (s *Store) ReadLedgerRecords(ctx context.Context, session string) iter.Seq2[rollup.Record, error] {
	return func(yield func(rollup.Record, error) bool) {
		token, err := subjects.Encode(session)
		if err != nil {
			yield(rollup.Record{}, err)
			return
		}
		shard := s.selectShard(token)
		for message, err := range s.scanSubject(ctx, shard.logStream, shard.formatLogSubject(token), 1) {
			if !yield(rollup.Record{Session: session, Entries: extractLedgerEntries(message.Data)}, err) {
				return
			}
		}
	}
}

// aggregateLedger adds the shard's ledger entries to the totals, and must run before records are purged. Unwritable or
// damaged totals do not block the purge: removal is what frees space in a full stream, and unrelated damage must not
// keep a transcript stored.
func (s *Store) aggregateLedger(ctx context.Context, shard streamShard) error {
	err := rollup.Aggregate(ctx, ledgerShard{s, shard})
	if isUnwritable(err) || errors.Is(err, rollup.ErrDamaged) {
		return nil
	}
	return err
}

// extractLedgerEntries returns the Ledger field of an encoded envelope, which follows the version, without decoding the
// other fields.
func extractLedgerEntries(data []byte) []byte {
	const encodedKey, keyOffset = "\xa6ledger", len("\x80\xa1v\x02")
	if len(data) < keyOffset || !bytes.HasPrefix(data[keyOffset:], []byte(encodedKey)) {
		return nil
	}
	remainder := bytes.NewBuffer(data[keyOffset+len(encodedKey):])
	decoder := msgpack.GetDecoder()
	defer msgpack.PutDecoder(decoder)
	decoder.Reset(remainder)
	entriesBytes, err := decoder.DecodeBytesLen()
	if err != nil || entriesBytes < 0 || entriesBytes > remainder.Len() {
		return nil
	}
	return remainder.Next(entriesBytes)
}

// Tail yields the log's records after startCursor. A message is unread if its sequence or its timestamp is past the
// cursor, which covers sequence reuse. Runs of records that this process committed come from commitCache, and all
// others from the stream.
func (l ledgerShard) Tail(ctx context.Context, startCursor rollup.Cursor) iter.Seq2[rollup.Record, error] {
	return func(yield func(rollup.Record, error) bool) {
		startSequence, lastSequence, err := l.findSequenceRange(ctx, startCursor)
		for cursor := startCursor; err == nil && startSequence <= lastSequence; {
			if startSequence == cursor.Sequence+1 {
				for _, record := range l.takeCachedRecords(ctx, cursor, lastSequence) {
					if cursor, startSequence = record.Cursor, record.Cursor.Sequence+1; !yield(record, nil) {
						return
					}
				}
				if startSequence > lastSequence {
					return
				}
			}
			var page []storedMessage
			page, err = l.readPageFrom(ctx, startSequence)
			for _, message := range page {
				startSequence = message.Sequence + 1
				if message.Sequence <= startCursor.Sequence && message.Time.UnixNano() <= startCursor.MaxTimestampNs {
					continue
				}
				cursor = rollup.Cursor{Sequence: message.Sequence, MaxTimestampNs: max(cursor.MaxTimestampNs, message.Time.UnixNano())}
				record := rollup.Record{Cursor: cursor, Entries: extractLedgerEntries(message.Data)}
				if record.Entries != nil {
					record.Session, _ = extractToken(message.Subject).Decode() // a worker validated the token before writing
				}
				if !yield(record, nil) {
					return
				}
			}
		}
		if err != nil {
			yield(rollup.Record{}, err)
		}
	}
}

// findSequenceRange returns the range of sequences that may follow startCursor.
func (l ledgerShard) findSequenceRange(ctx context.Context, startCursor rollup.Cursor) (startSequence, lastSequence uint64, err error) {
	logInfo, err := l.store.requireStreamInfo(ctx, l.logStream)
	if err != nil {
		return 0, 0, err
	}
	startSequence, err = l.findFirstUnreadSequence(ctx, startCursor)
	return max(startSequence, logInfo.State.FirstSeq), logInfo.State.LastSeq, err
}

// findFirstUnreadSequence returns the lowest sequence that is past startCursor by sequence or by timestamp.
func (l ledgerShard) findFirstUnreadSequence(ctx context.Context, startCursor rollup.Cursor) (startSequence uint64, err error) {
	startSequence = startCursor.Sequence + 1
	if startCursor.MaxTimestampNs > 0 {
		laterPage, _, err := l.store.readPage(ctx, l.logStream, getRequest{StartTime: time.Unix(0, startCursor.MaxTimestampNs+1).UTC(), NextBySubject: ">", BatchSize: 1})
		if err != nil {
			return 0, err
		}
		if len(laterPage) > 0 && laterPage[0].Time.UnixNano() > startCursor.MaxTimestampNs {
			startSequence = min(startSequence, laterPage[0].Sequence)
		}
	}
	return startSequence, nil
}

// readPageFrom reads a page from startSequence, which the log must have assigned already. If no server can read that
// message or a later one, readPageFrom returns an empty placeholder message.
func (l ledgerShard) readPageFrom(ctx context.Context, startSequence uint64) ([]storedMessage, error) {
	page, _, err := l.store.readPage(ctx, l.logStream, getRequest{Sequence: startSequence, NextBySubject: ">", BatchSize: maxPageMessages, MaxBytes: maxPageBytes})
	if err != nil || len(page) > 0 {
		return page, err
	}
	if l.store.IsReplicated() {
		if message, err := l.store.readFromLeader(ctx, l.logStream, getRequest{Sequence: startSequence, NextBySubject: ">"}); err != nil {
			return nil, err
		} else if message.Sequence != 0 {
			return []storedMessage{message}, nil
		}
	}
	return []storedMessage{{Sequence: startSequence, Time: time.Unix(0, 0)}}, nil
}

func (l ledgerShard) Get(ctx context.Context, name string) ([]byte, uint64, error) {
	message, err := l.store.readLatestMessage(ctx, l.streamShard, l.formatBlobSubject(ledgerToken, name))
	return message.Data, message.Sequence, err
}

func (l ledgerShard) Put(ctx context.Context, name string, data []byte, revision uint64) error {
	err := l.store.publishIfLastSequence(ctx, l.formatBlobSubject(ledgerToken, name), data, revision)
	if err == nil {
		return nil
	}
	if err = classifyError("write the ledger to "+l.blobStream, err); !errors.Is(err, ErrConflict) {
		return err
	}
	if revision == 0 && !l.store.IsReplicated() {
		if _, currentRevision, err := l.Get(ctx, name); err == nil && currentRevision == 0 {
			l.store.reportUnreadable(ctx, l.blobStream, "", l.formatBlobSubject(ledgerToken, name))
			return natsutil.ErrUnreadable
		}
	}
	return rollup.ErrConflict
}

func (l ledgerShard) Delete(ctx context.Context, prefix string) error {
	return l.store.purge(ctx, l.blobStream, l.formatBlobSubject(ledgerToken, prefix+".*"))
}

func (l ledgerShard) MaxValueBytes() int { return l.store.chunkBytes }
