package rollup

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"github.com/secateur/secateur/internal/ledger"
	"github.com/secateur/secateur/internal/wire"
)

// Ledger is the result of a Reader query.
type Ledger struct {
	// Sums holds entries aggregated by session, tenant, model, group, and hour or day. Several sums can have the same
	// key. Callers must not modify the entries.
	Sums []*ledger.Entry
	// IsDamaged reports that some stored totals were unreadable and are excluded from Sums.
	IsDamaged bool
}

// Total is the sum of a subset of a Ledger.
type Total struct {
	// Key is the KeyFunc value shared by the summed entries.
	Key string
	ledger.Counts
	// ObservedCounts is the part of Counts that comes from observed sessions, which have no actual saving.
	ObservedCounts ledger.Counts
}

// PredictSaving returns the saving that the configured mode would have achieved in the observed sessions.
func (t *Total) PredictSaving() float64 {
	return t.ObservedCounts.Cost - t.ObservedCounts.PredictedCost
}

// AddEntry adds the counts of entry to t.
func (t *Total) AddEntry(entry *ledger.Entry) {
	if t.Add(&entry.Counts); entry.Group == ledger.GroupObserved {
		t.ObservedCounts.Add(&entry.Counts)
	}
}

// ComputeTotal returns the total of all Sums.
func (l *Ledger) ComputeTotal() (total Total) {
	for _, entry := range l.Sums {
		total.AddEntry(entry)
	}
	return total
}

// KeyFunc returns the grouping key of an entry.
type KeyFunc func(*ledger.Entry) string

// KeyByTenant is a KeyFunc that returns the tenant, or "" for a session without a tenant.
func KeyByTenant(entry *ledger.Entry) string { return entry.Tenant }

// KeyByModel is a KeyFunc that returns the model ID.
func KeyByModel(entry *ledger.Entry) string { return entry.Model }

// KeyBySession is a KeyFunc that returns the session ID.
func KeyBySession(entry *ledger.Entry) string { return entry.Session }

// KeyByDay is a KeyFunc that returns the UTC date of the entry's first request.
func KeyByDay(entry *ledger.Entry) string {
	return time.UnixMilli(entry.FirstRequestMs).UTC().Format(time.DateOnly)
}

// GroupBy returns one Total per distinct result of computeKey, sorted by key.
func (l *Ledger) GroupBy(computeKey KeyFunc) []*Total {
	var totals []*Total
	totalByKey := map[string]*Total{}
	for _, entry := range l.Sums {
		key := computeKey(entry)
		total := totalByKey[key]
		if total == nil {
			total = &Total{Key: key}
			totalByKey[key], totals = total, append(totals, total)
		}
		total.AddEntry(entry)
	}
	slices.SortFunc(totals, func(a, b *Total) int { return cmp.Compare(a.Key, b.Key) })
	return totals
}

// FilterByKey returns the subset of l for which computeKey returns value.
func (l *Ledger) FilterByKey(computeKey KeyFunc, value string) *Ledger {
	return l.FilterFunc(func(entry *ledger.Entry) bool { return computeKey(entry) == value })
}

// FilterFunc returns the subset of l for which isIncluded returns true.
func (l *Ledger) FilterFunc(isIncluded func(*ledger.Entry) bool) *Ledger {
	subset := &Ledger{IsDamaged: l.IsDamaged}
	for _, entry := range l.Sums {
		if isIncluded(entry) {
			subset.Sums = append(subset.Sums, entry)
		}
	}
	return subset
}

// ListSessions returns one merged entry per session whose ID contains query, ignoring case, most recent first. The
// model, tenant and group come from the session's last request. Forgotten and expired sessions are included.
func (l *Ledger) ListSessions(query string) []*ledger.Entry {
	var sessions []*ledger.Entry
	sumBySession, query := map[string]*ledger.Entry{}, strings.ToLower(query)
	for _, entry := range l.Sums {
		if query != "" && !strings.Contains(strings.ToLower(entry.Session), query) {
			continue
		}
		sum := sumBySession[entry.Session]
		if sum == nil {
			sum = new(*entry)
			sumBySession[entry.Session], sessions = sum, append(sessions, sum)
			continue
		}
		if entry.LastRequestMs >= sum.LastRequestMs {
			sum.Tenant, sum.Model, sum.Group = entry.Tenant, entry.Model, entry.Group
		}
		sum.Merge(entry)
	}
	slices.SortFunc(sessions, func(a, b *ledger.Entry) int {
		return cmp.Or(cmp.Compare(b.LastRequestMs, a.LastRequestMs), cmp.Compare(a.Session, b.Session))
	})
	return sessions
}

// Health holds session counts. The counts of degraded requests and recovered rejections are in Total.
type Health struct {
	SessionCount int
	// UnprunedByReason counts the sessions without a round, by the reason in their last answer.
	UnprunedByReason map[wire.Reason]int
	// DisabledByCapability counts the sessions that disabled each capability.
	DisabledByCapability map[wire.Capability]int
}

// IsUnpruned reports whether a session's merged entry shows no round. The rounds of an observed session are only
// simulated, so its Round field is ignored.
func IsUnpruned(session *ledger.Entry) bool {
	return session.RoundCount == 0 && (session.Round == 0 || session.Group == ledger.GroupObserved)
}

// ComputeHealth counts the sessions of l by the conditions that prevent savings.
func (l *Ledger) ComputeHealth() Health { return SummarizeHealth(l.ListSessions("")) }

// SummarizeHealth computes Health from a result of ListSessions.
func SummarizeHealth(sessions []*ledger.Entry) Health {
	health := Health{UnprunedByReason: map[wire.Reason]int{}, DisabledByCapability: map[wire.Capability]int{}}
	for _, session := range sessions {
		if health.SessionCount++; IsUnpruned(session) {
			health.UnprunedByReason[session.Reason]++
		}
		for _, capability := range session.DisabledCapabilities {
			health.DisabledByCapability[wire.Capability(capability)]++
		}
	}
	return health
}

// ListUnpricedModels returns the sorted IDs of the models that were priced at the model table's default price.
func (l *Ledger) ListUnpricedModels() []string {
	models := []string{}
	for _, modelTotal := range l.GroupBy(KeyByModel) {
		if modelTotal.UnknownPriceCount > 0 {
			models = append(models, modelTotal.Key)
		}
	}
	return models
}
