package play

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/secateur/secateur/internal/report"
	"github.com/secateur/secateur/internal/textfmt"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/subjects"
)

// edgeResultCount is the number of results printed from each end of a round's result list.
const edgeResultCount = 2

// Report summarizes the playback of one session.
type Report struct {
	// Name is the session's name in the log, and Session its id in the pool.
	Name          string              `json:"name"`
	Session       string              `json:"session"`
	RequestCount  int                 `json:"requests"`
	CountByReason map[wire.Reason]int `json:"reasons"`
	Rounds        []Round             `json:"rounds"`
}

// Round describes a request that triggered a pruning round.
type Round struct {
	RequestNumber int         `json:"request"`
	TimestampMs   int64       `json:"at"`
	IdleMs        int64       `json:"idleMs"`
	CharsBefore   int64       `json:"charsBefore"`
	CharsAfter    int64       `json:"charsAfter"`
	Event         *wire.Event `json:"event,omitempty"`
}

// Add adds step to the report. Steps must be added in order.
func (r *Report) Add(step *Step) {
	if r.CountByReason == nil {
		r.CountByReason = map[wire.Reason]int{}
	}
	view := step.View
	r.CountByReason[view.Reason]++
	r.RequestCount = step.Number
	if view.Reason == wire.ReasonPruned {
		r.Rounds = append(r.Rounds, Round{step.Number, step.StartTime.UnixMilli(), step.IdleDuration.Milliseconds(), view.CharsBefore, view.CharsAfter, step.Event})
	}
}

// String formats the report for a terminal.
func (r *Report) String() string {
	var text strings.Builder
	fmt.Fprintf(&text, "Played %s as session %s\n\n", textfmt.EscapeLine(r.Name), r.Session)
	for _, round := range r.Rounds {
		fmt.Fprintf(&text, "Request %d, after a pause of %s: pruned, %s\n", round.RequestNumber,
			(time.Duration(round.IdleMs) * time.Millisecond).Round(time.Second), report.FormatSizeChange(round.CharsBefore, round.CharsAfter))
		if round.Event != nil {
			writeEvent(&text, round.Event)
		}
		text.WriteByte('\n')
	}
	reasons := slices.SortedFunc(maps.Keys(r.CountByReason), func(a, b wire.Reason) int {
		return cmp.Or(r.CountByReason[b]-r.CountByReason[a], cmp.Compare(a, b))
	})
	countTexts := make([]string, len(reasons))
	for i, reason := range reasons {
		countTexts[i] = fmt.Sprintf("%d %s", r.CountByReason[reason], textfmt.EscapeLine(string(reason)))
	}
	fmt.Fprintf(&text, "Requests: %d (%s)\n", r.RequestCount, strings.Join(countTexts, ", "))
	return text.String()
}

func writeEvent(text *strings.Builder, event *wire.Event) {
	fmt.Fprintf(text, "  audit event on %s: %s\n", subjects.Cleared, report.FormatEventHeadline(event))
	omittedCount := len(event.Results) - 2*edgeResultCount
	for i, result := range event.Results {
		isEdgeResult := i < edgeResultCount || i >= edgeResultCount+omittedCount
		switch {
		case omittedCount < 2 || isEdgeResult: // Omitting a single result would not save a line.
			fmt.Fprintf(text, "    %s\n", report.FormatEventResult(result))
		case i == edgeResultCount:
			fmt.Fprintf(text, "    ... %d more\n", omittedCount)
		}
	}
}
