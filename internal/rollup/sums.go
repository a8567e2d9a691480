package rollup

import (
	"errors"
	"time"

	"github.com/secateur/secateur/internal/codec"
	"github.com/secateur/secateur/internal/ledger"
)

const (
	hourMs = int64(time.Hour / time.Millisecond)
	dayMs  = 24 * hourMs
	// hourlyRetentionDays is the minimum time for which sums keep hourly resolution. Older sums are merged by day.
	hourlyRetentionDays = 2
)

// sumTable aggregates entries by session, tenant, model, group and period.
type sumTable struct {
	entries    []ledger.Entry
	indexByKey map[sumKey]int
	// dailyCutoffMs is the start of a UTC day. Earlier entries are aggregated by day, and later entries by hour.
	dailyCutoffMs int64
}

type sumKey struct {
	session, tenant, model, group string
	periodStartMs                 int64
}

func newSumTable(now time.Time) *sumTable {
	return &sumTable{indexByKey: map[sumKey]int{}, dailyCutoffMs: (now.UnixMilli()/dayMs - hourlyRetentionDays) * dayMs}
}

func (s *sumTable) add(entries []ledger.Entry) {
	for i := range entries {
		entry := &entries[i]
		key := sumKey{entry.Session, entry.Tenant, entry.Model, entry.Group, entry.FirstRequestMs - entry.FirstRequestMs%hourMs}
		if entry.FirstRequestMs < s.dailyCutoffMs {
			key.periodStartMs = entry.FirstRequestMs - entry.FirstRequestMs%dayMs
		}
		if index, found := s.indexByKey[key]; found {
			s.entries[index].Merge(entry)
		} else {
			s.indexByKey[key], s.entries = len(s.entries), append(s.entries, *entry)
		}
	}
}

// decodeEntries decodes r.Entries, reusing the capacity of buf. A malformed record yields no entries and no error.
func (r *Record) decodeEntries(buf []ledger.Entry) ([]ledger.Entry, error) {
	entries, err := ledger.Decode(buf[:0], r.Entries)
	if errors.Is(err, codec.ErrNewerFormat) {
		return nil, translateDecodeError(err)
	}
	for i := range entries {
		entries[i].Session = r.Session
	}
	return entries, nil
}
