package dashboard

import (
	"cmp"
	"context"
	"slices"

	"github.com/secateur/secateur/internal/experiment"
	"github.com/secateur/secateur/internal/ledger"
	"github.com/secateur/secateur/internal/report"
	"github.com/secateur/secateur/internal/rollup"
)

const (
	// maxLatestSessions and maxGroups bound the rows of the overview's session list and of each breakdown.
	maxLatestSessions = 8
	maxGroups         = 20
)

type overviewPage struct {
	Total          *rollup.Total
	Notes          []string
	Timeline       *timeline
	Breakdowns     []breakdown
	Experiment     *experiment.Comparison
	Health         rollup.Health
	LatestSessions []*ledger.Entry
}

// breakdown lists the tenants or models with the highest baseline cost, at most maxGroups.
type breakdown struct {
	Dimension    string
	Groups       []*rollup.Total
	OmittedCount int
}

func loadOverviewPage(_ context.Context, request *pageRequest) (any, error) {
	filteredLedger := request.filterLedger(request.computePeriodStartMs())
	total, sessions := filteredLedger.ComputeTotal(), filteredLedger.ListSessions("")
	page := &overviewPage{
		Total: &total, Notes: report.BuildSavingsNotes(filteredLedger, &total), Timeline: buildTimeline(filteredLedger, request.computePeriodStartMs(), request.NowMs),
		Experiment: experiment.Compare(filteredLedger), Health: rollup.SummarizeHealth(sessions), LatestSessions: sessions[:min(len(sessions), maxLatestSessions)],
	}
	if request.Caller.Operator {
		page.Breakdowns = append(page.Breakdowns, buildBreakdown(filteredLedger, "tenant"))
	}
	page.Breakdowns = append(page.Breakdowns, buildBreakdown(filteredLedger, "model"))
	return page, nil
}

func buildBreakdown(filteredLedger *rollup.Ledger, dimension string) breakdown {
	groups := filteredLedger.GroupBy(report.SavingsKeyFuncs[dimension])
	slices.SortStableFunc(groups, func(a, b *rollup.Total) int { return cmp.Compare(b.BaselineCost, a.BaselineCost) })
	listedCount := min(len(groups), maxGroups)
	return breakdown{dimension, groups[:listedCount], len(groups) - listedCount}
}

// IsOnlyObserved reports whether every request is observed, so that the page has a predicted saving but no actual one.
func (o *overviewPage) IsOnlyObserved() bool {
	return o.Total.RequestCount > 0 && o.Total.ObservedCounts.RequestCount == o.Total.RequestCount
}

// CountUnprunedSessions returns the number of sessions that have had no round.
func (o *overviewPage) CountUnprunedSessions() (count int) {
	for _, sessionCount := range o.Health.UnprunedByReason {
		count += sessionCount
	}
	return count
}
