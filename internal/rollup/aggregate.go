package rollup

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/secateur/secateur/internal/ledger"
	"github.com/secateur/secateur/internal/natsutil"
)

const (
	// maxRecentBytes limits head.RecentSums, which every batch rewrites.
	maxRecentBytes = 32 << 10
	// maxSegmentBytes limits the data that one batch merges, and therefore its memory use.
	maxSegmentBytes = 4 << 20
	// maxBatchRecords limits a batch, so that an aggregation with a large backlog commits its progress periodically.
	maxBatchRecords = 1 << 16
)

// Aggregate adds every record committed to the log of shard before the call to the shard's totals. Concurrent calls are
// safe.
//
// Each batch adds the records after the head's cursor to head.RecentSums. When the recent sums exceed their size limit,
// they move into a new immutable segment. A compare-and-set on the head commits the batch, and a conflict is retried
// with backoff.
func Aggregate(ctx context.Context, shard Shard) error {
	for conflictCount := 0; ; {
		shardHead, err := readHead(ctx, shard)
		if err != nil {
			return err
		}
		isDone, err := shardHead.aggregateRecords(ctx, shard)
		if errors.Is(err, ErrConflict) {
			conflictCount++
			err = natsutil.SleepWithBackoff(ctx, conflictCount)
		}
		if isDone || err != nil {
			return err
		}
	}
}

// AggregateBatch runs one batch of Aggregate, for use by competing workers. AggregateBatch skips totals that are newer
// than minAge, and does not retry after a conflict. hasMore reports whether the next batch should run immediately.
func AggregateBatch(ctx context.Context, shard Shard, minAge time.Duration) (hasMore bool, err error) {
	shardHead, err := readHead(ctx, shard)
	if err != nil || time.Since(time.Unix(0, shardHead.Cursor.MaxTimestampNs)).Abs() < minAge {
		return false, err
	}
	isDone, err := shardHead.aggregateRecords(ctx, shard)
	if errors.Is(err, ErrConflict) {
		return false, nil
	}
	return !isDone && err == nil, err
}

// readLogTail returns h.RecentSums plus the entries of the following records, and advances h.Cursor past these records.
// Reading stops at the end of the log, or at the first cursor advance from maxRecords records on.
func (h *head) readLogTail(ctx context.Context, shard Shard, maxRecords int) (recentSums *sumTable, recordCount int, err error) {
	entries, err := ledger.Decode(nil, h.RecentSums)
	if err != nil {
		return nil, 0, translateDecodeError(err)
	}
	recentSums = newSumTable(time.Now())
	recentSums.add(entries)
	for record, err := range shard.Tail(ctx, h.Cursor) {
		if err == nil {
			entries, err = record.decodeEntries(entries)
		}
		if err != nil {
			return nil, 0, err
		}
		recentSums.add(entries)
		hasAdvanced := record.Cursor != h.Cursor
		if h.Cursor, recordCount = record.Cursor, recordCount+1; recordCount >= maxRecords && hasAdvanced {
			break
		}
	}
	return recentSums, recordCount, nil
}

// aggregateRecords aggregates and commits one batch. isDone reports whether the batch reached the end of the log.
func (h *head) aggregateRecords(ctx context.Context, shard Shard) (isDone bool, err error) {
	recentSums, recordCount, err := h.readLogTail(ctx, shard, maxBatchRecords)
	if err != nil || recordCount == 0 {
		return err == nil, err
	}
	var newSegments, replacedSegments []segment
	if h.RecentSums = ledger.Encode(recentSums.entries); len(h.RecentSums) > min(maxRecentBytes, shard.MaxValueBytes()/2) {
		if replacedSegments, err = h.mergeSegments(ctx, shard, recentSums); err != nil {
			return false, err
		}
		newSegment, err := writeSegment(ctx, shard, recentSums.entries)
		if newSegments = []segment{newSegment}; err != nil {
			deleteSegments(ctx, shard, newSegments)
			return false, err
		}
		h.RecentSums, h.Segments = nil, append(h.Segments, newSegment)
	}
	// After an error other than ErrConflict the head may have been written, so no segment is deleted.
	switch err = h.write(ctx, shard); {
	case err == nil:
		deleteSegments(ctx, shard, replacedSegments)
	case errors.Is(err, ErrConflict):
		deleteSegments(ctx, shard, newSegments)
	}
	return err == nil && recordCount < maxBatchRecords, err
}

// mergeSegments merges the newest segments into recentSums while each is at most twice the merged size. This
// size-tiered compaction keeps the segment count low, keeps a session in few segments, and rewrites each sum only a few
// times.
func (h *head) mergeSegments(ctx context.Context, shard Shard, recentSums *sumTable) (replacedSegments []segment, err error) {
	mergedBytes := len(h.RecentSums)
	for _, candidate := range slices.Backward(h.Segments) {
		if candidate.SizeBytes > 2*mergedBytes || candidate.SizeBytes+mergedBytes > maxSegmentBytes {
			break
		}
		olderSums, err := candidate.read(ctx, shard)
		if errors.Is(err, ErrDamaged) {
			break // the damaged segment stays in the head, so that reports show the damage
		} else if err != nil {
			return nil, err
		}
		mergedSums := newSumTable(time.Now())
		mergedSums.add(olderSums)
		mergedSums.add(recentSums.entries)
		*recentSums, mergedBytes, replacedSegments = *mergedSums, mergedBytes+candidate.SizeBytes, append(replacedSegments, candidate)
	}
	h.Segments = h.Segments[:len(h.Segments)-len(replacedSegments)]
	return replacedSegments, nil
}

func deleteSegments(ctx context.Context, shard Shard, segments []segment) {
	for _, storedSegment := range segments {
		_ = shard.Delete(ctx, storedSegment.Name) // no head references the segment, so a failed delete only wastes storage
	}
}
