package rollup

import (
	"cmp"
	"context"
	"errors"
	"math"
	"slices"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"
	"golang.org/x/sync/errgroup"

	"github.com/secateur/secateur/internal/ledger"
)

const (
	// cachedSegmentsPerShard sizes the segment cache. A shard gains one permanent segment per roughly 30,000 sessions.
	cachedSegmentsPerShard = 24
	// maxConcurrentShards bounds the number of shards that one ledger read loads concurrently.
	maxConcurrentShards = 8
)

// Filter selects a subset of the ledger. The zero value selects all entries.
type Filter struct {
	// Tenant, if not empty, excludes other tenants and sessions without a tenant.
	Tenant string
	// Since excludes the sums whose last request is earlier. A sum covers one hour of a session, or one day if older
	// than two days.
	Since time.Time
	// MatchSession, if not nil, reports whether to include the session with the given id.
	MatchSession func(id string) bool
}

func (f *Filter) matchesEntry(entry *ledger.Entry) bool {
	matchesTenant := f.Tenant == "" || entry.Tenant == f.Tenant
	if !matchesTenant || !f.includesTime(entry.LastRequestMs) {
		return false
	}
	return f.MatchSession == nil || f.MatchSession(entry.Session)
}

func (f *Filter) includesTime(timestampMs int64) bool {
	return f.Since.IsZero() || timestampMs >= f.Since.UnixMilli()
}

// Reader is a read-only client of a pool's ledger, and is safe for concurrent use. Reader caches decoded segments, so a
// reused Reader is faster.
type Reader struct {
	pool         Pool
	segmentCache *lru.Cache[string, []ledger.Entry]
}

// NewReader returns a Reader for the ledger of pool.
func NewReader(pool Pool) *Reader {
	segmentCache, _ := lru.New[string, []ledger.Entry](cachedSegmentsPerShard * max(1, len(pool.LedgerShards()))) // lru.New fails only for a size below 1
	return &Reader{pool: pool, segmentCache: segmentCache}
}

// Read returns the sums that match filter. The result covers every entry committed before the call, even if no worker
// is running.
func (r *Reader) Read(ctx context.Context, filter Filter) (*Ledger, error) {
	shards := r.pool.LedgerShards()
	shardLedgers := make([]*Ledger, len(shards))
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(maxConcurrentShards)
	for i, shard := range shards {
		group.Go(func() (err error) {
			shardLedgers[i], err = r.readShard(ctx, shard, &filter)
			return err
		})
	}
	if err := group.Wait(); err != nil {
		return nil, err
	}
	mergedLedger := new(Ledger)
	for _, shardLedger := range shardLedgers {
		mergedLedger.Sums, mergedLedger.IsDamaged = append(mergedLedger.Sums, shardLedger.Sums...), mergedLedger.IsDamaged || shardLedger.IsDamaged
	}
	return mergedLedger, nil
}

// maxRetries limits how often readShard restarts because a concurrent aggregation changed the head, after which records
// may also have been removed. A result with unreadable segments is retried beyond this limit.
const maxRetries = 2

// readShard reads the head, the segments and the log tail, and then reads the head again. An unchanged head revision
// proves that the result is consistent.
func (r *Reader) readShard(ctx context.Context, shard Shard, filter *Filter) (*Ledger, error) {
	shardHead, err := readHead(ctx, shard)
	for attempt := 0; err == nil; attempt++ {
		shardLedger, initialRevision := new(Ledger), shardHead.revision
		if err = r.collectSums(ctx, shard, shardHead, filter, shardLedger); err != nil {
			break
		}
		if shardHead, err = readHead(ctx, shard); err != nil {
			break
		}
		isConsistent := shardHead.revision == initialRevision
		canAcceptInconsistency := attempt >= maxRetries && !shardLedger.IsDamaged
		if isConsistent || canAcceptInconsistency {
			return shardLedger, nil
		}
	}
	return nil, err
}

func (r *Reader) collectSums(ctx context.Context, shard Shard, shardHead *head, filter *Filter, result *Ledger) error {
	for _, storedSegment := range shardHead.Segments {
		if !filter.includesTime(storedSegment.LastRequestMs) {
			continue
		}
		sums, isCached := r.segmentCache.Get(storedSegment.Name)
		if !isCached {
			var err error
			if sums, err = storedSegment.read(ctx, shard); errors.Is(err, ErrDamaged) {
				result.IsDamaged = true
				continue
			} else if err != nil {
				return err
			}
			r.segmentCache.Add(storedSegment.Name, sums)
		}
		result.appendMatchingSums(sums, filter)
	}
	recentSums, _, err := shardHead.readLogTail(ctx, shard, math.MaxInt)
	if err == nil {
		result.appendMatchingSums(recentSums.entries, filter)
	}
	return err
}

// ReadEntries returns the unaggregated entries of sessions, so filter.Since applies exactly. Entries are retained only
// as long as their session, whereas sums are retained longer.
func (r *Reader) ReadEntries(ctx context.Context, filter Filter, sessions ...string) (*Ledger, error) {
	result := new(Ledger)
	for _, session := range sessions {
		for record, err := range r.pool.ReadLedgerRecords(ctx, session) {
			var entries []ledger.Entry
			if err == nil {
				entries, err = record.decodeEntries(nil)
			}
			if err != nil {
				return nil, err
			}
			result.appendMatchingSums(entries, &filter)
		}
	}
	return result, nil
}

func (l *Ledger) appendMatchingSums(sums []ledger.Entry, filter *Filter) {
	for i := range sums {
		if filter.matchesEntry(&sums[i]) {
			l.Sums = append(l.Sums, &sums[i])
		}
	}
}

// ReadRequests returns one entry per request of session with reported usage, oldest first. A non-empty tenant excludes
// the requests of other tenants.
func (r *Reader) ReadRequests(ctx context.Context, session, tenant string) (requests []ledger.Entry, err error) {
	result, err := r.ReadEntries(ctx, Filter{Tenant: tenant}, session)
	if err != nil {
		return nil, err
	}
	// A compaction is recorded in the request's entry, which precedes the usage entry and has the same timestamp.
	compactionCountByTime := map[int64]int64{}
	for _, entry := range result.Sums {
		if compactionCountByTime[entry.FirstRequestMs] += entry.CompactionCount; entry.RequestCount > 0 {
			requests = append(requests, *entry)
			requests[len(requests)-1].CompactionCount = compactionCountByTime[entry.FirstRequestMs]
		}
	}
	slices.SortStableFunc(requests, func(a, b ledger.Entry) int { return cmp.Compare(a.FirstRequestMs, b.FirstRequestMs) })
	return requests, nil
}
