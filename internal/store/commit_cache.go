package store

import (
	"context"
	"sync"

	"github.com/zeebo/xxh3"

	"github.com/secateur/secateur/internal/rollup"
	"github.com/secateur/secateur/subjects"
)

const (
	// maxCachedCommits bounds the messages in a commitCache, across all shards.
	maxCachedCommits = 1 << 15
	// minCachedRunLength is the shortest run that justifies the read needed to verify it.
	minCachedRunLength = 16
)

// commitCache holds the ledger entries that this process has committed. For a run of consecutive sequences with no
// other writer, ledger aggregation uses the cache instead of reading the records and their bodies from the log. The
// cache is cleared on a reconnect, on sequence reuse and when it is full.
type commitCache struct {
	mu                 sync.Mutex
	connectionID       uint64
	messagesByLocation map[logLocation]committedMessage
}

type logLocation struct {
	streamName string
	sequence   uint64
}

// committedMessage is a cached log message. The zero value represents an audit event.
type committedMessage struct {
	token         subjects.Token
	ledgerEntries []byte
	checksum      uint64
}

// addRecord caches record at location, followed by eventCount audit events.
func (c *commitCache) addRecord(connectionID uint64, location logLocation, record committedMessage, eventCount int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if _, isSequenceReused := c.messagesByLocation[location]; isSequenceReused || connectionID != c.connectionID || len(c.messagesByLocation) >= maxCachedCommits {
		c.connectionID, c.messagesByLocation = connectionID, map[logLocation]committedMessage{}
	}
	c.messagesByLocation[location] = record
	for range eventCount {
		location.sequence++
		c.messagesByLocation[location] = committedMessage{}
	}
}

// takeRun removes the consecutive messages from location up to lastSequence, and returns them without trailing audit
// events.
func (c *commitCache) takeRun(connectionID uint64, location logLocation, lastSequence uint64) (run []committedMessage) {
	c.mu.Lock()
	defer c.mu.Unlock()
	runLength := 0
	for ; connectionID == c.connectionID && location.sequence <= lastSequence; location.sequence++ {
		message, found := c.messagesByLocation[location]
		if !found {
			break
		}
		delete(c.messagesByLocation, location)
		if run = append(run, message); message.token != "" {
			runLength = len(run)
		}
	}
	return run[:runLength]
}

// takeCachedRecords returns the run of records after startCursor that this process committed, if the log still contains
// the run's last record unchanged. Only that record's timestamp is known, so only that record advances the cursor.
func (l ledgerShard) takeCachedRecords(ctx context.Context, startCursor rollup.Cursor, lastSequence uint64) (records []rollup.Record) {
	run := l.store.recentCommits.takeRun(l.store.readConnectionID(), logLocation{l.logStream, startCursor.Sequence + 1}, lastSequence)
	if len(run) < minCachedRunLength {
		return nil
	}
	endSequence := startCursor.Sequence + uint64(len(run))
	page, _, err := l.store.readPage(ctx, l.logStream, getRequest{Sequence: endSequence, NextBySubject: ">", BatchSize: 1})
	if err != nil || len(page) == 0 {
		return nil
	}
	lastCommit := run[len(run)-1]
	isSameLocation := page[0].Sequence == endSequence && page[0].Subject == l.formatLogSubject(lastCommit.token)
	if !isSameLocation || xxh3.Hash(page[0].Data) != lastCommit.checksum {
		return nil
	}
	endCursor := rollup.Cursor{Sequence: endSequence, MaxTimestampNs: max(startCursor.MaxTimestampNs, page[0].Time.UnixNano())}
	if firstUnreadSequence, err := l.findFirstUnreadSequence(ctx, endCursor); err != nil || firstUnreadSequence <= endSequence {
		return nil // a clock moved backwards within the run, so the next aggregation would count some records twice
	}
	records = make([]rollup.Record, len(run))
	for i, message := range run {
		if records[i] = (rollup.Record{Cursor: startCursor, Entries: message.ledgerEntries}); message.ledgerEntries != nil {
			records[i].Session, _ = message.token.Decode() // the worker validated the token before writing
		}
	}
	records[len(records)-1].Cursor = endCursor
	return records
}
