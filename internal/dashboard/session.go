package dashboard

import (
	"context"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/secateur/secateur/internal/chart"
	"github.com/secateur/secateur/internal/ledger"
	"github.com/secateur/secateur/internal/report"
	"github.com/secateur/secateur/internal/simulate"
	"github.com/secateur/secateur/pipeline"
)

const (
	roundsPerPage = 20
	// minPauseMs is the shortest TTL of a provider's cache. The chart marks a gap of at least this length as a pause.
	minPauseMs = int64(5 * time.Minute / time.Millisecond)
)

type sessionPage struct {
	*sessionDetail
	// Summary describes the branch in the chart. It is nil without a stored session.
	Summary *pipeline.Summary
	Notes   []string
	// Chart is nil until the branch has two requests.
	Chart     *chart.Chart
	SubAgents []*ledger.Entry
	Search    string
	// IsSingleRound is set if the query selects one round, which is then listed with all its results.
	IsSingleRound bool
	Rounds        []*roundDetail
	Pagination    pagination
}

func loadSessionPage(ctx context.Context, request *pageRequest) (any, error) {
	detail, err := loadSessionDetail(ctx, request)
	if err != nil {
		return nil, err
	}
	page := &sessionPage{sessionDetail: detail, Search: strings.TrimSpace(request.query.Get("q")), IsSingleRound: request.query.Has("round")}
	if page.Summary, err = detail.summarizeBranch(request.query.Get("branch")); err != nil {
		return nil, err
	}
	if page.Summary != nil {
		page.Chart = detail.buildChart(page.Summary.BranchID)
	}
	page.Notes = report.BuildSavingsNotes(detail.sessionLedger, detail.Total)
	page.SubAgents = request.visibleLedger.FilterFunc(func(entry *ledger.Entry) bool { return entry.RootSession == detail.ID && entry.Session != detail.ID }).ListSessions("")
	page.SubAgents = page.SubAgents[:min(len(page.SubAgents), sessionsPerPage)]

	rounds := detail.listRounds(request.ShowLevel)
	switch {
	case page.IsSingleRound:
		rounds = slices.DeleteFunc(rounds, func(round *roundDetail) bool { return round.Key != request.query.Get("round") })
	case page.Search != "":
		rounds = slices.DeleteFunc(rounds, func(round *roundDetail) bool { return !round.filterChanges(page.Search) })
	}
	page.Rounds, page.Pagination, err = paginateItems(request, rounds, roundsPerPage, func(pageNumber string) string {
		return buildSessionLink(detail.ID, "branch", request.query.Get("branch"), "q", page.Search, "page", pageNumber) + "#rounds"
	})
	if !page.IsSingleRound {
		for _, round := range page.Rounds {
			round.truncateChanges()
		}
	}
	return page, err
}

// summarizeBranch summarizes the branch whose decimal id is branchParam, or the most recently used branch if
// branchParam is empty.
func (d *sessionDetail) summarizeBranch(branchParam string) (*pipeline.Summary, error) {
	if d.storedSession == nil {
		return nil, nil
	}
	if branchParam == "" {
		return new(d.storedSession.State.Summarize()), nil
	}
	branchID, err := strconv.ParseUint(branchParam, 10, 64)
	summary, found := d.storedSession.State.SummarizeBranch(branchID)
	if err != nil || !found {
		return nil, &pageError{status: http.StatusNotFound, Title: "No such branch", Advice: "A session evicts idle branches when it reaches its branch limit."}
	}
	return &summary, nil
}

func (d *sessionDetail) buildChart(branchID uint64) *chart.Chart {
	const baselineSeries = "none"
	prunedSeries := "pruning"
	if d.IsObserved() {
		prunedSeries = "predicted"
	}
	var points []simulate.Point
	var previousEntry *ledger.Entry
	for i := range d.requests {
		entry := &d.requests[i]
		if entry.Branch != branchID {
			continue
		}
		prunedTokens, baselineTokens := entry.PromptTokens, entry.BaselineTokens
		if d.IsObserved() {
			prunedTokens, baselineTokens = entry.PredictedTokens, entry.PromptTokens
		} else if baselineTokens == 0 && len(points) > 0 { // the request only returns recall results, so it has no baseline
			baselineTokens = points[len(points)-1].PromptByPolicy[baselineSeries].Tokens
		}
		points = append(points, simulate.Point{
			TimestampMs: entry.FirstRequestMs, IsAfterPause: previousEntry != nil && entry.FirstRequestMs-previousEntry.FirstRequestMs >= minPauseMs, IsCompacted: entry.CompactionCount > 0,
			PromptByPolicy: map[string]simulate.Prompt{baselineSeries: {Tokens: baselineTokens}, prunedSeries: {Tokens: prunedTokens, HasRound: previousEntry != nil && entry.Round > previousEntry.Round}},
		})
		previousEntry = entry
	}
	if len(points) < 2 {
		return nil
	}
	return new(chart.NewChart(points, baselineSeries, prunedSeries))
}
