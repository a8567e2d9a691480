package worker

import (
	"context"
	"time"

	"github.com/secateur/secateur/internal/rollup"
)

const (
	// aggregationInterval bounds the unaggregated log tail that a report must read.
	aggregationInterval = 2 * time.Second
	// idleAggregationInterval applies while this worker commits nothing. It covers the entries that another worker
	// committed before exiting.
	idleAggregationInterval = time.Minute
	aggregationTimeout      = time.Minute
)

// runLedgerAggregation periodically adds the ledger entries in the logs to the ledger's totals, until ctx is done.
// Requests never wait for aggregation.
func (w *Worker) runLedgerAggregation(ctx context.Context) {
	var lastRunTime time.Time
	for {
		select {
		case <-ctx.Done():
			return
		case <-time.After(addJitter(aggregationInterval)):
		}
		if !w.hasUnaggregatedRecords.Swap(false) && time.Since(lastRunTime) < idleAggregationInterval {
			continue
		}
		lastRunTime = time.Now()
		for _, shard := range w.store.LedgerShards() {
			w.aggregateShard(ctx, shard)
		}
	}
}

func (w *Worker) aggregateShard(ctx context.Context, shard rollup.Shard) {
	timeoutCtx, cancel := context.WithTimeout(ctx, aggregationTimeout)
	defer cancel()
	for hasMore := true; hasMore; {
		var err error
		if hasMore, err = rollup.AggregateBatch(timeoutCtx, shard, aggregationInterval/2); err != nil && ctx.Err() == nil {
			w.warnings.startWarning("ledger").Err(err).Msg("could not update the ledger totals; the entries remain in the log")
		}
	}
}
