package dashboard

import (
	"cmp"
	"context"
	"slices"
	"strconv"
	"strings"

	"github.com/secateur/secateur/internal/ledger"
	"github.com/secateur/secateur/internal/rollup"
	"github.com/secateur/secateur/internal/wire"
)

const sessionsPerPage = 50

// sortKeyFuncs maps the query parameter "sort" to the value by which sessions are sorted in descending order.
var sortKeyFuncs = map[string]func(*ledger.Entry) float64{
	"":      func(entry *ledger.Entry) float64 { return float64(entry.LastRequestMs) },
	"cost":  func(entry *ledger.Entry) float64 { return entry.Cost },
	"saved": func(entry *ledger.Entry) float64 { return entry.ComputeSaving() },
	"lost":  func(entry *ledger.Entry) float64 { return -entry.ComputeSaving() },
}

type sessionListPage struct {
	Search, Sort, Capability string
	Reason                   wire.Reason
	Rows                     []*ledger.Entry
	Pagination               pagination
}

func loadSessionListPage(_ context.Context, request *pageRequest) (any, error) {
	page := &sessionListPage{
		Search: strings.TrimSpace(request.query.Get("q")), Sort: request.query.Get("sort"), Capability: request.query.Get("lever"), Reason: wire.Reason(request.query.Get("reason")),
	}
	computeSortKey, sinceMs := sortKeyFuncs[page.Sort], request.computePeriodStartMs()
	if computeSortKey == nil {
		return nil, newQueryError("`sort` must be cost, saved or lost, or be omitted.")
	}
	if page.Search != "" {
		sinceMs = 0 // a search by id covers all time, since the user may not know the session's age
	}
	sessions := slices.DeleteFunc(request.filterLedger(sinceMs).ListSessions(page.Search), func(entry *ledger.Entry) bool {
		hasOtherReason := page.Reason != "" && (entry.Reason != page.Reason || !rollup.IsUnpruned(entry))
		lacksCapability := page.Capability != "" && !slices.Contains(entry.DisabledCapabilities, page.Capability)
		return hasOtherReason || lacksCapability
	})
	slices.SortStableFunc(sessions, func(a, b *ledger.Entry) int { return cmp.Compare(computeSortKey(b), computeSortKey(a)) })
	var err error
	page.Rows, page.Pagination, err = paginateItems(request, sessions, sessionsPerPage, func(pageNumber string) string { return request.BuildListLink("sessions", "page", pageNumber) })
	return page, err
}

// pagination holds the 1-based range of the listed items and the links to the adjacent pages.
type pagination struct {
	FirstNumber, LastNumber, TotalCount int64
	PreviousLink, NextLink              string
}

// paginateItems returns the items of the page that the query parameter "page" selects. The page number is clamped to
// the last page, since a list can shrink while it is open.
func paginateItems[Item any](request *pageRequest, items []Item, pageSize int, buildPageLink func(pageNumber string) string) ([]Item, pagination, error) {
	pageNumber, err := strconv.Atoi(cmp.Or(request.query.Get("page"), "1"))
	if err != nil || pageNumber < 1 {
		return nil, pagination{}, newQueryError("`page` must be an integer of at least 1.")
	}
	pageNumber = min(pageNumber, max(1, (len(items)+pageSize-1)/pageSize))
	startIndex, endIndex := (pageNumber-1)*pageSize, min(pageNumber*pageSize, len(items))
	result := pagination{FirstNumber: int64(startIndex + 1), LastNumber: int64(endIndex), TotalCount: int64(len(items))}
	if pageNumber > 1 {
		result.PreviousLink = buildPageLink(strconv.Itoa(pageNumber - 1))
	}
	if endIndex < len(items) {
		result.NextLink = buildPageLink(strconv.Itoa(pageNumber + 1))
	}
	return items[startIndex:endIndex], result, nil
}
