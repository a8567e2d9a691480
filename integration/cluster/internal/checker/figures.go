package checker

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"
)

// Keys of Figures.Counts. Each Call.Kind is also a key, and the last three are the values of Call.Capabilities.
const (
	CountDegraded       = "degraded"
	CountRecovered      = "recovered from a rejection"
	CountRounds         = "rounds"
	CountLedgerMatches  = "ledger: entries equal to the billed usage"
	CountBreakpoints    = "requests with a breakpoint at the prune boundary"
	CountTTLSelections  = "requests with a selected cache TTL"
	CountServerClearing = "requests with server-side clearing"
)

// FormatRoundCountKey returns the key in Figures.Counts for the rounds of a route, in mode cache-ttl or auto.
func FormatRoundCountKey(route string, isAuto bool) string {
	if isAuto {
		return "rounds of auto on " + route
	}
	return "rounds of cache-ttl on " + route
}

// Figures holds the statistics of a run. Tests use Counts to verify that the run exercised each case.
type Figures struct {
	Counts map[string]int
	// LongestOutage is the longest time from the start of a session's first degraded call to the end of its next
	// non-degraded call.
	LongestOutage, LongestCall time.Duration
}

func (f *Figures) addSession(session *Session) {
	f.Counts["sessions"]++
	var outageStart time.Time
	for _, call := range session.Calls {
		f.Counts["requests"]++
		f.Counts[call.Kind]++
		for _, capability := range call.Capabilities {
			f.Counts[capability]++
		}
		f.LongestCall = max(f.LongestCall, call.EndTime.Sub(call.StartTime))
		if call.IsAccepted && call.AttemptCount > 1 {
			f.Counts[CountRecovered]++
		}
		if call.IsDegraded() {
			if f.Counts[CountDegraded]++; outageStart.IsZero() {
				outageStart = call.StartTime
			}
		}
		if !outageStart.IsZero() {
			f.LongestOutage = max(f.LongestOutage, call.EndTime.Sub(outageStart))
		}
		if !call.IsDegraded() {
			outageStart = time.Time{}
		}
	}
	for _, event := range session.Events {
		if event.IsRollback {
			f.Counts["rounds rolled back"]++
		} else {
			f.Counts[CountRounds]++
			f.Counts[FormatRoundCountKey(session.Route, session.IsAuto)]++
		}
	}
}

func (f *Figures) String() string {
	var text strings.Builder
	fmt.Fprintf(&text, "longest outage %s; longest request %s", f.LongestOutage.Round(100*time.Millisecond), f.LongestCall.Round(time.Millisecond))
	for _, name := range slices.Sorted(maps.Keys(f.Counts)) {
		fmt.Fprintf(&text, "\n%7d  %s", f.Counts[name], name)
	}
	return text.String()
}
