package store

import (
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/secateur/secateur/internal/experiment"
	"github.com/secateur/secateur/internal/ledger"
	"github.com/secateur/secateur/internal/rollup"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/subjects"
)

// appendLedgerEntries commits one record with entries, each set to one request and a cost of $1.
func appendLedgerEntries(t testing.TB, store *Store, sessionID string, entries ...ledger.Entry) {
	for i := range entries {
		entries[i].RequestCount, entries[i].Cost = 1, 1
	}
	session := check.Must(store.Load(t.Context(), subjects.Token(sessionID)))
	step := computeStep(session, [][]byte{[]byte(`{"role":"user","content":"go"}`)})
	step.Entries = entries
	check.NoError(t, store.Append(t.Context(), session, step))
}

func readTotalCost(t testing.TB, store *Store) float64 {
	totals := check.Must(rollup.NewReader(store).Read(t.Context(), rollup.Filter{}))
	check.Equal(t, "damaged", totals.IsDamaged, false)
	return totals.ComputeTotal().Cost
}

func TestLedger_ConcurrentAggregationAndRemovalCountEntriesOnce(t *testing.T) {
	const writerCount, sessionCount, modelCount = 3, 8, 300
	store := newStore(t, "")
	var wg sync.WaitGroup
	for writerIndex := range writerCount {
		wg.Go(func() {
			for i := range sessionCount {
				id, entries := fmt.Sprint("s", writerIndex, "-", i), make([]ledger.Entry, modelCount)
				for entryIndex := range entries {
					entries[entryIndex].Model = fmt.Sprint("model-", entryIndex)
				}
				if appendLedgerEntries(t, store, id, entries...); i%2 == 0 {
					check.Must(store.Forget(t.Context(), subjects.Token(id)))
				} else if i < sessionCount-1 {
					check.NoError(t, rollup.Aggregate(t.Context(), store.LedgerShards()[0]))
				}
			}
		})
	}
	wg.Wait()
	check.Equal(t, "cost", readTotalCost(t, store), writerCount*sessionCount*modelCount)
	check.Equal(t, "expired", check.Must(store.Expire(t.Context(), time.Nanosecond)), writerCount*sessionCount/2)
	check.NoError(t, store.js.DeleteStream(t.Context(), stateStream))
	check.Equal(t, "cost without sessions and bucket", readTotalCost(t, store), writerCount*sessionCount*modelCount)
}

func TestLedger_SequenceReuseLosesNoEntries(t *testing.T) {
	store := newStore(t, "")
	appendLedgerEntries(t, store, "a", ledger.Entry{})
	appendLedgerEntries(t, store, "b", ledger.Entry{})
	check.NoError(t, rollup.Aggregate(t.Context(), store.LedgerShards()[0]))
	check.NoError(t, store.js.DeleteStream(t.Context(), FormatLogStreamName(0)))
	check.Must(Provision(t.Context(), store.nc, Layout{}))
	for _, id := range []string{"c", "d", "e"} {
		appendLedgerEntries(t, store, id, ledger.Entry{})
	}
	check.Equal(t, "cost", readTotalCost(t, store), 5)
	check.NoError(t, rollup.Aggregate(t.Context(), store.LedgerShards()[0]))
	check.Equal(t, "cost after aggregation", readTotalCost(t, store), 5)
}

func TestLedger_AggregationReadsOnlyOtherWritersRecords(t *testing.T) {
	const runLength = 4 * minCachedRunLength
	store := newStore(t, "")
	otherStore := check.Must(Open(t.Context(), store.nc))
	appendRecords := func(writer *Store, sessionPrefix string, count int) {
		for i := range count {
			appendLedgerEntries(t, writer, fmt.Sprint(sessionPrefix, i), ledger.Entry{})
		}
	}
	aggregateLedger := func() (receivedCount uint64) {
		initialCount := store.nc.Stats().InMsgs
		check.NoError(t, rollup.Aggregate(t.Context(), store.LedgerShards()[0]))
		return store.nc.Stats().InMsgs - initialCount
	}
	appendRecords(store, "own", runLength)
	check.Equal(t, "aggregation receives fewer messages than the store wrote", aggregateLedger() < runLength/2, true)
	appendRecords(store, "before", runLength)
	appendRecords(otherStore, "foreign", runLength)
	appendRecords(store, "after", runLength)
	check.Equal(t, "aggregation reads the other store's records", aggregateLedger() >= runLength, true)
	check.Equal(t, "cost", readTotalCost(t, otherStore), 4*runLength)

	appendRecords(store, "lost", runLength)
	check.NoError(t, store.js.DeleteStream(t.Context(), FormatLogStreamName(0)))
	check.Must(Provision(t.Context(), store.nc, Layout{}))
	appendRecords(otherStore, "again", 6*runLength)
	aggregateLedger()
	check.Equal(t, "cost after sequence reuse", readTotalCost(t, otherStore), 10*runLength)
	check.Equal(t, "sessions", len(check.Must(rollup.NewReader(otherStore).Read(t.Context(), rollup.Filter{})).ListSessions("again")), 6*runLength)
}

// BenchmarkLedgerReport reads a million requests in 20,000 sessions with a cold cache, and computes every grouping.
func BenchmarkLedgerReport(b *testing.B) {
	const sessionCount, requestCount = 20_000, 50
	store, now := newStore(b, ""), time.Now()
	for i := range sessionCount {
		entries := make([]ledger.Entry, requestCount)
		for entryIndex := range entries {
			timestampMs := now.Add(time.Duration(2*(i-sessionCount)+entryIndex) * time.Minute).UnixMilli()
			entries[entryIndex] = ledger.Entry{
				Tenant: fmt.Sprint("team-", i%20), Model: "claude-sonnet-4-5", Group: []string{"control", "treated"}[min(1, i%10)], FirstRequestMs: timestampMs, LastRequestMs: timestampMs, Reason: "warm",
				BaselineCost: 1.25, PromptTokens: 90_000, ReadTokens: 88_000, WriteTokens: 2000, BaselineTokens: 120_000, TurnCount: int64(entryIndex % 2),
			}
		}
		if appendLedgerEntries(b, store, fmt.Sprintf("00000000-0000-4000-8000-%012d", i), entries...); i%200 == 100 {
			check.NoError(b, rollup.Aggregate(b.Context(), store.LedgerShards()[0]))
		}
	}
	for b.Loop() {
		totals := check.Must(rollup.NewReader(store).Read(b.Context(), rollup.Filter{}))
		check.Equal(b, "requests", totals.ComputeTotal().RequestCount, sessionCount*requestCount)
		for _, key := range []rollup.KeyFunc{rollup.KeyByTenant, rollup.KeyByModel, rollup.KeyByDay, rollup.KeyBySession} {
			totals.GroupBy(key)
		}
		check.Equal(b, "sessions", totals.ComputeHealth().SessionCount, sessionCount)
		check.Equal(b, "control group", experiment.Compare(totals).ControlCount, sessionCount/10)
	}
}
