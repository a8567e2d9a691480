// Package rollup aggregates ledger entries into the billed cost and the baseline cost, which is the cost without
// Secateur. Reader queries the Shards of a Pool and returns a Ledger, and Metrics exports totals to Prometheus.
//
// An entry is committed inside the record of its request or outcome, so each entry exists exactly once. Aggregate adds
// a log's entries to stored totals that outlive the log. One compare-and-set updates both the totals and their Cursor,
// so no entry is added twice. Reader adds the entries after the cursor at query time.
package rollup

import (
	"context"
	"errors"
	"iter"
)

// Pool is the storage of a ledger. *store.Store implements Pool.
type Pool interface {
	LedgerShards() []Shard
	// ReadLedgerRecords yields the records of session, oldest first.
	ReadLedgerRecords(ctx context.Context, session string) iter.Seq2[Record, error]
}

// Shard is one log and a set of named values. Removing a session does not affect the values.
type Shard interface {
	// Tail yields the records after cursor, at least up to the last record committed before the call.
	Tail(ctx context.Context, cursor Cursor) iter.Seq2[Record, error]
	// Get returns the value stored under name and its revision. The revision is 0 if the value does not exist.
	Get(ctx context.Context, name string) (data []byte, revision uint64, err error)
	// Put stores data under name if the current revision equals revision, and otherwise returns ErrConflict.
	Put(ctx context.Context, name string, data []byte, revision uint64) error
	// Delete removes the values named prefix + "." + one further token.
	Delete(ctx context.Context, prefix string) error
	// MaxValueBytes returns the maximum size of a value.
	MaxValueBytes() int
}

// Record is one message of a shard's log.
type Record struct {
	// Cursor is the log position after this record. Where aggregation must not stop after this record, Cursor keeps the
	// previous position.
	Cursor Cursor
	// Entries is the record's encoded entry list. Session is set if Entries is not empty.
	Entries []byte
	Session string
}

// Cursor is a position in a shard's log.
type Cursor struct {
	Sequence uint64 `json:"seq"`
	// MaxTimestampNs is the maximum Unix timestamp of the messages up to Sequence. A log restored from a backup reuses
	// sequence numbers, but not timestamps.
	MaxTimestampNs int64 `json:"latest"`
}

var (
	// ErrConflict reports that a compare-and-set failed because of a concurrent write.
	ErrConflict = errors.New("write ledger value: revision conflict with a concurrent write")
	// ErrDamaged reports that stored totals cannot be decoded.
	ErrDamaged = errors.New("read ledger: stored totals are damaged; restore the blob streams from a backup")
)
