package verifier

import (
	"fmt"
	"net/http"
	"slices"

	"github.com/secateur/secateur/internal/testkit/fakeprovider"
)

const reasonRound = "pruned"

// Result holds the statistics, coverage and violations of one session.
type Result struct {
	RequestCount         int
	CountByReason        map[string]int
	RoundIndexes         []int // indexes of the requests that opened a round
	KeptEditsCount       int   // requests without a round that kept an earlier edit
	DroppedThinkingCount int   // requests in which the provider dropped thinking

	HasResume, HasSubAgent, HasCompaction bool

	// Violations describes rejections, failures, and changes to an accepted prefix outside a round.
	Violations []string
}

// requestView is an accepted request, both as the agent sent it and as the provider received it.
type requestView struct {
	fakeprovider.Exchange
	requestIndex, turnIndex     int
	conversationID              string
	agentBlocks, providerBlocks []fakeprovider.Block
}

// Verify returns the violations and the coverage of the session that entries records.
func Verify(entries []Entry) Result {
	result := Result{RequestCount: len(entries), CountByReason: map[string]int{}}
	var views []requestView
	for requestIndex, entry := range entries {
		result.CountByReason[entry.Reason]++
		if entry.Reason == reasonRound {
			result.RoundIndexes = append(result.RoundIndexes, requestIndex)
		}
		if !result.checkAccepted(requestIndex, entry) {
			continue
		}
		acceptedAttempt := entry.Attempts[len(entry.Attempts)-1]
		currentView := requestView{
			acceptedAttempt, requestIndex, entry.Turn, ExtractConversationID(acceptedAttempt.Header),
			acceptedAttempt.ParseBlocks([]byte(entry.Body)), acceptedAttempt.ParseBlocks(acceptedAttempt.Body),
		}
		if entry.Reason != reasonRound {
			result.checkPrefix(currentView, views, entry.Reason)
		}
		if currentView.DroppedThinkingCount > 0 {
			result.DroppedThinkingCount++
		}
		views = append(views, currentView)
	}
	result.recordCoverage(views)
	return result
}

func (r *Result) addViolation(requestIndex int, format string, args ...any) {
	r.Violations = append(r.Violations, fmt.Sprintf("request %d: ", requestIndex)+fmt.Sprintf(format, args...))
}

// checkAccepted reports whether the provider accepted the request. A rejection is a violation even if the proxy
// recovered from it.
func (r *Result) checkAccepted(requestIndex int, entry Entry) bool {
	previousCount := len(r.Violations)
	for _, attempt := range entry.Attempts {
		if attempt.Rejection != "" {
			r.addViolation(requestIndex, "rejected by the provider (reason %s): %s", entry.Reason, attempt.Rejection)
		}
	}
	isAccepted := entry.Status == http.StatusOK && len(entry.Attempts) > 0
	if !isAccepted && len(r.Violations) == previousCount {
		r.addViolation(requestIndex, "status %d after %d attempts (reason %s)", entry.Status, len(entry.Attempts), entry.Reason)
	}
	return isAccepted
}

// checkPrefix verifies that a prefix that the agent did not change reaches the provider as in the preceding request.
func (r *Result) checkPrefix(currentView requestView, earlierViews []requestView, reason string) {
	if len(currentView.providerBlocks) != len(currentView.agentBlocks) {
		r.addViolation(currentView.requestIndex, "the agent sent %d blocks and the provider received %d", len(currentView.agentBlocks), len(currentView.providerBlocks))
		return
	}
	previousView, sharedCount := findPredecessor(currentView, earlierViews)
	if unchangedCount := countCommonPrefix(currentView.providerBlocks, previousView.providerBlocks); unchangedCount < sharedCount {
		r.addViolation(currentView.requestIndex, "%s differs from request %d (reason %s)", currentView.providerBlocks[unchangedCount].Path, previousView.requestIndex, reason)
		return
	}
	if currentView.DroppedThinkingCount > previousView.DroppedThinkingCount || currentView.ClearedResultCount > previousView.ClearedResultCount {
		r.addViolation(currentView.requestIndex, "the provider removed more thinking blocks or tool results than in request %d (reason %s)", previousView.requestIndex, reason)
	}
	if countCommonPrefix(currentView.providerBlocks, currentView.agentBlocks) < sharedCount {
		r.KeptEditsCount++
	}
}

// findPredecessor returns the latest of the earlierViews that share the longest prefix with currentView, and the block
// count of that prefix. Only a conversation's first request may have a predecessor in another conversation.
func findPredecessor(currentView requestView, earlierViews []requestView) (previousView requestView, sharedCount int) {
	isKnownConversation := slices.ContainsFunc(earlierViews, func(candidate requestView) bool { return candidate.conversationID == currentView.conversationID })
	for _, candidate := range earlierViews {
		if prefixLength := countCommonPrefix(currentView.agentBlocks, candidate.agentBlocks); prefixLength >= sharedCount && (!isKnownConversation || candidate.conversationID == currentView.conversationID) {
			previousView, sharedCount = candidate, prefixLength
		}
	}
	return previousView, sharedCount
}

func countCommonPrefix(a, b []fakeprovider.Block) int {
	prefixLength := 0
	for prefixLength < min(len(a), len(b)) && a[prefixLength].Digest == b[prefixLength].Digest {
		prefixLength++
	}
	return prefixLength
}
