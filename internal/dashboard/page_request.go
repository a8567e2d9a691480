package dashboard

import (
	"cmp"
	"net/http"
	"net/url"
	"slices"
	"time"

	"github.com/secateur/secateur/internal/httpauth"
	"github.com/secateur/secateur/internal/ledger"
	"github.com/secateur/secateur/internal/rollup"
	"github.com/secateur/secateur/internal/store"
)

const (
	hourMs = int64(time.Hour / time.Millisecond)
	dayMs  = 24 * hourMs
)

// period is a time range of unitCount whole UTC hours or days, including the current one; a unitCount of 0 means all
// time. The ledger has no finer resolution.
type period struct {
	Name, Label       string
	unitMs, unitCount int64
}

var periods = []period{{"24h", "24 hours", hourMs, 24}, {"7d", "7 days", dayMs, 7}, {"30d", "30 days", dayMs, 30}, {"all", "All time", dayMs, 0}}

const defaultPeriod = "30d"

// pageRequest is the context of one page request: the caller, and the filters on the ledger.
type pageRequest struct {
	Caller httpauth.Caller
	Period period
	// Tenant and Model filter the ledger. An empty value matches every entry.
	Tenant, Model string
	NowMs         int64
	Workers       workerStatus
	ShowLevel     ShowLevel
	FlagPrefix    string

	query  url.Values
	store  *store.Store
	reader *rollup.Reader
	// visibleLedger is the part of the ledger that Caller may see, before the filters.
	visibleLedger *rollup.Ledger
}

// newPageRequest parses r. It returns a non-nil pageRequest even with an error, so that the error page can be rendered.
func (s *Server) newPageRequest(r *http.Request) (*pageRequest, error) {
	query := r.URL.Query()
	request := &pageRequest{
		Caller: httpauth.CallerFromContext(r.Context()), Model: query.Get("model"), NowMs: time.Now().UnixMilli(),
		ShowLevel: s.options.ShowLevel, FlagPrefix: s.options.FlagPrefix, query: query,
	}
	if request.Caller.Operator {
		request.Tenant = query.Get("tenant")
	} else if request.Caller.Tenant == "" { // rollup.Filter treats an empty tenant as all tenants
		return request, &pageError{status: http.StatusForbidden, Title: "This token has no tenant"}
	}
	periodIndex := slices.IndexFunc(periods, func(candidate period) bool { return candidate.Name == cmp.Or(query.Get("period"), defaultPeriod) })
	if periodIndex < 0 {
		return request, newQueryError("`period` must be 24h, 7d, 30d or all.")
	}
	request.Period = periods[periodIndex]
	return request, nil
}

func newQueryError(advice string) *pageError {
	return &pageError{status: http.StatusBadRequest, Title: "Invalid query parameter", Advice: advice}
}

// Periods returns the selectable periods.
func (*pageRequest) Periods() []period { return periods }

// IsEmpty reports whether the caller has no requests in the ledger, regardless of the filters.
func (r *pageRequest) IsEmpty() bool { return len(r.visibleLedger.Sums) == 0 }

// BuildLink is like buildLink, but preserves the period, tenant and model filters.
func (r *pageRequest) BuildLink(path string, queryPairs ...string) string {
	periodName := r.Period.Name
	if periodName == defaultPeriod {
		periodName = ""
	}
	return buildLink(path, append([]string{"period", periodName, "tenant", r.Tenant, "model", r.Model}, queryPairs...)...)
}

// BuildListLink is like BuildLink, but also preserves the session list's search, filters and sort order. It omits the
// page number.
func (r *pageRequest) BuildListLink(path string, queryPairs ...string) string {
	var preservedPairs []string
	for _, name := range [...]string{"q", "reason", "lever", "sort"} {
		preservedPairs = append(preservedPairs, name, r.query.Get(name))
	}
	return r.BuildLink(path, append(preservedPairs, queryPairs...)...)
}

// computePeriodStartMs returns the start of r.Period in Unix milliseconds, or 0 for all time.
func (r *pageRequest) computePeriodStartMs() int64 {
	if r.Period.unitCount == 0 {
		return 0
	}
	return (r.NowMs/r.Period.unitMs - r.Period.unitCount + 1) * r.Period.unitMs
}

func (r *pageRequest) filterLedger(sinceMs int64) *rollup.Ledger {
	return r.visibleLedger.FilterFunc(func(entry *ledger.Entry) bool {
		matchesTenant := r.Tenant == "" || entry.Tenant == r.Tenant
		matchesModel := r.Model == "" || entry.Model == r.Model
		return entry.LastRequestMs >= sinceMs && matchesTenant && matchesModel
	})
}
