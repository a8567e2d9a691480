package worker

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/secateur/secateur/internal/store"
)

const (
	// saveConcurrency bounds the concurrent snapshot writes. saveTimeout bounds each write, and the final writes in
	// close.
	saveConcurrency = 4
	saveTimeout     = 10 * time.Second
	// These limits bound memory: a pending snapshot retains its state even after the cache evicts the session.
	maxPendingSnapshots = 4096
	maxPendingBytes     = 64 << 20
)

// snapshotWriter writes snapshots in the background, outside the request path. saveConcurrency goroutines consume a
// bounded queue.
type snapshotWriter struct {
	pendingSnapshots chan pendingSnapshot
	pendingBytes     atomic.Int64
	cancelWrites     context.CancelFunc
	wg               sync.WaitGroup
}

type pendingSnapshot struct {
	snapshot  *store.Snapshot
	sizeBytes int64
}

func startSnapshotWriter(sessionStore *store.Store, workerMetrics *metrics, warnings *throttledLog) *snapshotWriter {
	ctx, cancelWrites := context.WithCancel(context.Background())
	writer := &snapshotWriter{pendingSnapshots: make(chan pendingSnapshot, maxPendingSnapshots), cancelWrites: cancelWrites}
	for range saveConcurrency {
		writer.wg.Go(func() {
			for pendingItem := range writer.pendingSnapshots {
				ctx, cancel := context.WithTimeout(ctx, saveTimeout)
				result := "ok"
				if err := sessionStore.SaveSnapshot(ctx, pendingItem.snapshot); err != nil {
					result = "failed"
					warnings.startWarning("snapshot").Err(err).Msg("could not write a snapshot; if the bucket is gone, run the replayer")
				}
				cancel()
				workerMetrics.snapshots.WithLabelValues(result).Inc()
				writer.pendingBytes.Add(-pendingItem.sizeBytes)
			}
		})
	}
	return writer
}

// enqueue never blocks. If the queue is full, the snapshot is dropped, and the session is enqueued again when its log
// tail is long.
func (s *snapshotWriter) enqueue(session *store.Session) {
	if s.pendingBytes.Load() > maxPendingBytes || len(s.pendingSnapshots) == cap(s.pendingSnapshots) {
		return
	}
	pendingItem := pendingSnapshot{session.TakeSnapshot(), int64(session.EstimateMemoryBytes())}
	select {
	case s.pendingSnapshots <- pendingItem:
		s.pendingBytes.Add(pendingItem.sizeBytes)
	default:
	}
}

// close writes the pending snapshots, and cancels the remaining writes after saveTimeout.
func (s *snapshotWriter) close() {
	close(s.pendingSnapshots)
	defer time.AfterFunc(saveTimeout, s.cancelWrites).Stop()
	s.wg.Wait()
	s.cancelWrites()
}
