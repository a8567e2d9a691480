package verifier

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
)

var toolResultIDPattern = regexp.MustCompile(`"(?:tool_use_id|tool_call_id|call_id|functionResponse":\{"id)":\s*"([^"]+)"`)

// recordCoverage detects sub-agents, compactions and resumes from the first tool result ID of each request. A resumed
// run still starts with the session's first ID, and a compacted history does not.
func (r *Result) recordCoverage(views []requestView) {
	var firstView requestView
	var firstCallID string
	for _, currentView := range views {
		match := toolResultIDPattern.FindSubmatch(currentView.Body)
		switch {
		case !currentView.HasTools || match == nil:
		case firstCallID == "":
			firstView, firstCallID = currentView, string(match[1])
		case currentView.conversationID != firstView.conversationID:
			r.HasSubAgent = true
		case string(match[1]) != firstCallID:
			r.HasCompaction = true
		case currentView.turnIndex > firstView.turnIndex:
			r.HasResume = true
		}
	}
}

// Expectation specifies what a session must cover. Every session must also have a resume and no violation.
type Expectation struct {
	// NoRoundReason is the reason that the proxy must report instead of a round. If it is empty, the session must have
	// a round whose edits a later request keeps.
	NoRoundReason string
	// RequiresDroppedThinking expects the provider to drop thinking blocks, which proves that it treated them as bound.
	RequiresDroppedThinking bool
	// RequiresSubAgentAndCompaction expects both a sub-agent and a compaction.
	RequiresSubAgentAndCompaction bool
}

// ListProblems returns the violations, followed by each unmet expectation.
func (r Result) ListProblems(expected Expectation) []string {
	problems := slices.Clone(r.Violations)
	requireCondition := func(condition bool, problem string) {
		if !condition {
			problems = append(problems, problem)
		}
	}
	if expected.NoRoundReason == "" {
		requireCondition(len(r.RoundIndexes) > 0, "round count = 0, expected at least 1")
		requireCondition(len(r.RoundIndexes) == 0 || r.KeptEditsCount > 0, "no request after a round kept its edits")
	} else {
		requireCondition(len(r.RoundIndexes) == 0, fmt.Sprintf("round count = %d, expected 0", len(r.RoundIndexes)))
		requireCondition(r.CountByReason[expected.NoRoundReason] > 0, "no request had the reason "+expected.NoRoundReason)
	}
	requireCondition(r.DroppedThinkingCount > 0 || !expected.RequiresDroppedThinking, "dropped thinking count = 0, expected at least 1")
	requireCondition(r.DroppedThinkingCount == 0 || expected.RequiresDroppedThinking, fmt.Sprintf("dropped thinking count = %d, expected 0", r.DroppedThinkingCount))
	requireCondition(r.CountByReason["degraded"] == 0, "a request was degraded: the pool missed the deadline")
	requireCondition(r.HasResume, "session has no resumed turn")
	requireCondition(r.HasSubAgent || !expected.RequiresSubAgentAndCompaction, "session has no sub-agent")
	requireCondition(r.HasCompaction || !expected.RequiresSubAgentAndCompaction, "session has no compaction")
	return problems
}

// String returns a one-line summary of the session.
func (r Result) String() string {
	var reasons []string
	for reason, count := range r.CountByReason {
		reasons = append(reasons, fmt.Sprintf("%s %d", reason, count))
	}
	slices.Sort(reasons)
	return fmt.Sprintf("%d requests (%s), %d kept edits, %d violations", r.RequestCount, strings.Join(reasons, ", "), r.KeptEditsCount, len(r.Violations))
}
