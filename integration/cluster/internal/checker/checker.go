package checker

import (
	"fmt"
	"slices"
	"time"

	"github.com/secateur/secateur/internal/wire"
)

// Rule identifies an invariant that a run must satisfy.
type Rule string

// The rules that Check applies.
const (
	RuleNoFailures       Rule = "served"
	RuleStablePrefix     Rule = "prefix"
	RuleWarmCache        Rule = "warm-cache"
	RuleNoDataLoss       Rule = "nothing-lost"
	RuleLossReported     Rule = "loss-reported"
	RuleOneEventPerRound Rule = "one-event"
	RuleReplay           Rule = "replay"
	RuleLedger           Rule = "ledger"
	RuleCapabilities     Rule = "capabilities"
)

// Violation describes one breach of a Rule in one session.
type Violation struct {
	Rule              Rule
	SessionID, Detail string
}

func (v Violation) String() string {
	return fmt.Sprintf("violation of %s in %s: %s", v.Rule, v.SessionID, v.Detail)
}

// runChecker applies the rules to one session at a time, and accumulates the violations and figures of the run.
type runChecker struct {
	*Run
	// Session is the session being checked.
	*Session
	Figures
	violations []Violation
	// lacksLog is true if only the calls are available, without the session's stored log.
	lacksLog bool
}

func newRunChecker(run *Run, session *Session) *runChecker {
	return &runChecker{Run: run, Session: session, Counts: map[string]int{}}
}

// CheckCalls applies the rules that need only the calls, as observed by the agents and the provider.
func CheckCalls(session *Session, cacheTTL time.Duration) []Violation {
	evaluator := newRunChecker(&Run{CacheTTL: cacheTTL}, session)
	evaluator.lacksLog = true
	evaluator.checkCalls()
	return evaluator.violations
}

// Check applies all rules, and returns the figures of the run and its violations.
func (r *Run) Check() (*Figures, []Violation) {
	evaluator := newRunChecker(r, &Session{ID: "the pool"})
	evaluator.checkReports()
	for _, evaluator.Session = range r.Sessions {
		evaluator.addSession(evaluator.Session)
		evaluator.checkCalls()
		if evaluator.ReplayError != "" {
			// The state after the invalid record is unknown, so the other rules would only report the same error again.
			evaluator.reportViolation(RuleReplay, "replay of the log failed: %s", evaluator.ReplayError)
			continue
		}
		evaluator.checkCommits()
		evaluator.checkEvents()
		evaluator.checkClearings()
		evaluator.checkCapabilities()
		evaluator.checkReplay()
		evaluator.checkLedger()
	}
	return &evaluator.Figures, evaluator.violations
}

func (rc *runChecker) reportViolation(rule Rule, format string, args ...any) {
	rc.violations = append(rc.violations, Violation{rule, rc.ID, fmt.Sprintf(format, args...)})
}

// formatRecentCalls formats up to 15 calls, ending at lastIndex, each with its commits. It gives context to a
// violation.
func (rc *runChecker) formatRecentCalls(lastIndex int) (text string) {
	for callIndex := max(0, lastIndex-14); callIndex <= lastIndex; callIndex++ {
		text += fmt.Sprintf("\n  %d: %s", callIndex, rc.Calls[callIndex])
		for _, commit := range rc.findCommits(rc.Calls[callIndex]) {
			text += fmt.Sprintf("| stored %s on branch %d: %s %v", commit.StoredAt.Format("04:05.000"), commit.Branch, commit.Reason, commit.EditedIndexes)
			for _, disabledCapability := range commit.DisabledCapabilities {
				text += ", " + disabledCapability.Reason
			}
		}
	}
	return text
}

func (rc *runChecker) findCommits(call *Call) (commits []Commit) {
	for _, commit := range rc.Commits {
		if call.containsTime(commit.RequestedAt) {
			commits = append(commits, commit)
		}
	}
	return commits
}

// checkCommits verifies that the log has a matching commit for every call that the pool answered.
func (rc *runChecker) checkCommits() {
	for callIndex, call := range rc.Calls {
		if call.IsDegraded() || call.Failure != "" {
			continue
		}
		matchesResponse := func(commit Commit) bool {
			// If a prompt remains too long, the response's reason says why no round could shorten it, and that reason
			// is not stored.
			hasUnstoredReason := call.Kind == "too long" && !call.IsAccepted && call.Reason != wire.ReasonPruned
			isSameReason := commit.Reason == call.Reason || hasUnstoredReason
			return commit.HistoryDigest == CombineDigests(call.History) &&
				(call.AttemptCount > 1 || isSameReason && slices.Equal(commit.EditedIndexes, call.Edits.listIndexes()))
		}
		switch commits := rc.findCommits(call); {
		case len(commits) == 0:
			rc.checkLoss("answers", call.StartTime, call.EndTime, func() string {
				return fmt.Sprintf("call %d is not in the log%s", callIndex, rc.formatRecentCalls(callIndex))
			})
		case !slices.ContainsFunc(commits, matchesResponse):
			rc.reportViolation(RuleReplay, "no commit of call %d matches its history, reason and edits%s", callIndex, rc.formatRecentCalls(callIndex))
		}
	}
	rc.checkBodies()
}

func (rc *runChecker) checkEvents() {
	// Each branch that has inherited a round may roll it back once, so only rollback events are counted per branch.
	countByEvent := map[Event]int{}
	for _, event := range rc.Events {
		if !event.IsRollback {
			event.Branch = 0
		}
		countByEvent[event]++
	}
	for event, count := range countByEvent {
		if count > 1 {
			rc.reportViolation(RuleOneEventPerRound, "event %+v is stored %d times, expected once", event, count)
		}
		if !slices.ContainsFunc(rc.Rounds, func(round Round) bool { return round.Epoch == event.Epoch && round.Number == event.Round }) {
			rc.reportViolation(RuleOneEventPerRound, "event %+v refers to a round that was never committed", event)
		}
	}
	for _, round := range rc.Rounds {
		if countByEvent[Event{Epoch: round.Epoch, Round: round.Number}] > 0 {
			continue
		}
		if _, _, isTruncated := rc.findTruncation(round.StoredAt, round.StoredAt); isTruncated { // The log was truncated between the round and its event.
			rc.checkLoss("events", round.StoredAt, round.StoredAt, func() string { return fmt.Sprintf("round %d has no event", round.Number) })
		} else {
			rc.reportViolation(RuleOneEventPerRound, "round %d has no audit event", round.Number)
		}
	}
	prunedCount := 0
	for _, commit := range rc.Commits {
		if commit.Reason == wire.ReasonPruned {
			prunedCount++
		}
	}
	if prunedCount != len(rc.Rounds) {
		rc.reportViolation(RuleOneEventPerRound, "%d commits have the reason pruned, expected one for each of %d rounds", prunedCount, len(rc.Rounds))
	}
}

func (rc *runChecker) checkClearings() {
	isReportedByCall := map[int]bool{}
	for _, clearingTime := range rc.ClearingTimes {
		callIndex := slices.IndexFunc(rc.Calls, func(call *Call) bool {
			return call.containsTime(clearingTime) && call.IsAccepted && slices.Contains(call.Capabilities, CountServerClearing)
		})
		if callIndex < 0 || isReportedByCall[callIndex] {
			rc.reportViolation(RuleOneEventPerRound, "the server-side clearing event at %s is a duplicate, or matches no accepted call with server-side clearing", clearingTime.Format("04:05.000"))
		}
		isReportedByCall[callIndex] = true
		rc.Counts["clearings by the provider without a round in the log"]++
	}
}

// checkCapabilities verifies that no capability was disabled, since the fake provider supports all of them.
func (rc *runChecker) checkCapabilities() {
	if commitIndex := slices.IndexFunc(rc.Commits, func(commit Commit) bool { return len(commit.DisabledCapabilities) > 0 }); commitIndex >= 0 {
		callIndex := slices.IndexFunc(rc.Calls, func(call *Call) bool { return call.containsTime(rc.Commits[commitIndex].RequestedAt) })
		rc.reportViolation(RuleCapabilities, "a supported capability was disabled before call %d%s", callIndex, rc.formatRecentCalls(callIndex))
	}
}

func (rc *runChecker) checkReplay() {
	if rc.ReplayedViews != nil && !slices.EqualFunc(rc.LiveViews, rc.ReplayedViews, slices.Equal) {
		rc.reportViolation(RuleReplay, "edits after a replay differ: live workers return %v, a new worker returns %v", rc.LiveViews, rc.ReplayedViews)
	}
	for _, problem := range rc.ReplayProblems {
		// The snapshot of a session that has lost records is ahead of its log.
		if problem.SessionID == rc.ID && !rc.hasSessionReport("records", time.Time{}) {
			rc.reportViolation(RuleReplay, "the replayer reported a problem: %s", problem.Detail)
		}
	}
}
