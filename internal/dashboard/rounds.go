package dashboard

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/secateur/secateur/internal/format"
	"github.com/secateur/secateur/internal/ledger"
	"github.com/secateur/secateur/internal/report"
	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/wire"
)

// maxResultsPerRound bounds the results that the session page lists for one round. The remainder is only counted.
const maxResultsPerRound = 40

// roundDetail is the page data of one audit event, or of the active replacements that no stored audit event lists.
type roundDetail struct {
	*wire.Event
	// Key identifies the round in links, and is stable when older events expire.
	Key, Title, Explanation string
	Price                   *roundPrice
	Changes                 []resultChange
	// UnlistedCount is the number of changes that truncateChanges removed.
	UnlistedCount int
}

// resultChange is the change that a round made to one result.
type resultChange struct {
	wire.EventResult
	// Target is the call's path or command. It is empty unless the show level allows paths.
	Target, Link string
}

// roundPrice holds the ledger's figures for a round: the cost of the request that opened it, and the saving of the
// later requests up to the next round.
type roundPrice struct {
	Cost, BaselineCost float64
	LaterRequestCount  int
	LaterSaving        float64
}

var explanationByTrigger = map[string]string{
	"cold":        "The cache had expired, so the prompt had to be written again anyway.",
	"paid-back":   "The cost of rereading these results had reached the cost of rewriting the cache without them, multiplied by the break-even factor.",
	"full-window": "The context window was nearly full.",
}

func explainRound(event *wire.Event) string {
	switch {
	case event.IsRollback, event.Cause != "", event.ServerCleared != nil:
		headline := report.FormatEventHeadline(event)
		return strings.ToUpper(headline[:1]) + headline[1:] + "."
	case event.IsOverflow:
		return "The provider rejected the prompt as too long."
	case event.Payback != nil && event.Payback.Trigger != "":
		return cmp.Or(explanationByTrigger[event.Payback.Trigger], event.Payback.Trigger)
	case event.Branch == 0 && cmp.Or(event.Mode, settings.ModeCacheTTL) == settings.ModeCacheTTL:
		return "The session had paused for longer than its ttl, so the cache was cold, and the history was large enough to prune."
	}
	return "The cache had expired, or the branch inherited a round from its parent."
}

// listRounds returns the session's rounds, newest first, followed by one entry for any active replacements that no
// audit event lists.
func (d *sessionDetail) listRounds(showLevel ShowLevel) (rounds []*roundDetail) {
	requestsByRound, listedResultIDs := map[uint64][]*ledger.Entry{}, map[string]bool{}
	for i := range d.requests {
		requestsByRound[d.requests[i].Round] = append(requestsByRound[d.requests[i].Round], &d.requests[i])
	}
	for i := range slices.Backward(d.events) {
		event := &d.events[i]
		round := &roundDetail{Event: event, Title: fmt.Sprint("Round ", event.Round), Explanation: explainRound(event), Key: fmt.Sprintf("%d-%d-%d", event.Epoch, event.Round, event.TimestampMs)}
		switch {
		case event.ServerCleared != nil:
			round.Title = "Server-side clearing"
		case event.IsRollback || event.Cause != "":
			round.Title, round.Key = fmt.Sprint("Rolled back from round ", event.Round), round.Key+"-back"
		case d.storedSession != nil && event.Epoch == d.storedSession.State.Epoch(): // round numbers restart in each epoch
			round.Price = computeRoundPrice(event, requestsByRound[event.Round])
		}
		for _, result := range event.Results {
			round.Changes, listedResultIDs[result.ID] = append(round.Changes, d.buildResultChange(result, showLevel)), true
		}
		rounds = append(rounds, round)
	}
	if unauditedRound := d.buildUnauditedRound(listedResultIDs, showLevel); len(unauditedRound.Changes) > 0 {
		rounds = append(rounds, unauditedRound)
	}
	return rounds
}

func (d *sessionDetail) buildResultChange(result wire.EventResult, showLevel ShowLevel) resultChange {
	return resultChange{result, showLevel.redactTarget(d.resultByID[result.ID].Target), buildLink("result", "id", d.ID, "result", result.ID)}
}

func (d *sessionDetail) buildUnauditedRound(listedResultIDs map[string]bool, showLevel ShowLevel) *roundDetail {
	round := &roundDetail{Event: new(wire.Event), Key: "other", Title: "Other active replacements",
		Explanation: "No stored audit event lists these: it has expired or was too long, or they are images that aged without a round."}
	if d.IsObserved() {
		round.Title, round.Explanation = "Predicted only", "The mode would have removed these results. The model still received them, since the session is only observed."
	}
	if d.storedSession == nil {
		return round
	}
	for _, branch := range d.storedSession.State.Summarize().Branches {
		summary, _ := d.storedSession.State.SummarizeBranch(branch.ID)
		for _, replacement := range summary.Replacements {
			if replacement.ID != "" && !listedResultIDs[replacement.ID] {
				round.Changes, listedResultIDs[replacement.ID] = append(round.Changes, d.buildResultChange(wire.EventResult(replacement), showLevel)), true
			}
		}
	}
	return round
}

// computeRoundPrice returns nil if requests lacks the request that opened the round, as when its usage is missing.
func computeRoundPrice(event *wire.Event, requests []*ledger.Entry) (price *roundPrice) {
	for _, request := range requests {
		switch prunedCost, baselineCost := selectCosts(request); {
		case price != nil:
			price.LaterRequestCount, price.LaterSaving = price.LaterRequestCount+1, price.LaterSaving+baselineCost-prunedCost
		case request.FirstRequestMs == event.TimestampMs:
			price = &roundPrice{Cost: prunedCost, BaselineCost: baselineCost}
		}
	}
	return price
}

// filterChanges keeps the changes that match search, and reports whether any remain. It matches only text that the show
// level allows, so that a search cannot leak hidden targets.
func (r *roundDetail) filterChanges(search string) bool {
	lowercaseSearch, shortenedSearch := strings.ToLower(search), format.TruncateTarget(search)
	r.Changes = slices.DeleteFunc(r.Changes, func(change resultChange) bool {
		return change.Target != shortenedSearch && !strings.Contains(strings.ToLower(change.Tool+"\n"+change.Target+"\n"+change.ID), lowercaseSearch)
	})
	return len(r.Changes) > 0
}

// truncateChanges keeps the changes to the maxResultsPerRound largest results, in message order.
func (r *roundDetail) truncateChanges() {
	if r.UnlistedCount = max(0, len(r.Changes)-maxResultsPerRound); r.UnlistedCount > 0 {
		slices.SortStableFunc(r.Changes, func(a, b resultChange) int { return cmp.Compare(b.CharsBefore, a.CharsBefore) })
		r.Changes = r.Changes[:maxResultsPerRound]
		slices.SortStableFunc(r.Changes, func(a, b resultChange) int { return cmp.Compare(a.Index, b.Index) })
	}
}
