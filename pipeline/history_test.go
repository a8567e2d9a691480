package pipeline_test

import (
	"fmt"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/wire"
)

func buildTurn(turnIndex int) [][]byte {
	return [][]byte{buildToolCall(fmt.Sprint("call", turnIndex)), buildToolResult(fmt.Sprint("call", turnIndex), strings.Repeat(fmt.Sprintf("line %5d\n", turnIndex), 200))}
}

func buildTurns(startIndex, endIndex int) (messages [][]byte) {
	for turnIndex := startIndex; turnIndex < endIndex; turnIndex++ {
		messages = append(messages, buildTurn(turnIndex)...)
	}
	return messages
}

func (s *testSession) countStoredBytes() int { return len(slices.Concat(s.records...)) }

// uploadHistory sends the history from startIndex in pages, and returns the last answer.
func (s *testSession) uploadHistory(startIndex int) (answer wire.Answer) {
	const pageSize = 400
	for ; startIndex < len(s.history); startIndex += pageSize {
		request, endIndex := s.requestTemplate, min(startIndex+pageSize, len(s.history))
		request.TimestampMs, request.Base, request.Messages, request.HasMore = s.nowMs, computeBase(s.history[:startIndex]), s.history[startIndex:endIndex], endIndex < len(s.history)
		answer = s.sendRequest(request)
	}
	return answer
}

func TestHistoryRewrite_StoresOnlyNewMessages(t *testing.T) {
	for _, format := range []wire.Format{wire.FormatAnthropic, wire.FormatAnthropic + wire.BranchOptInSuffix} {
		for name, rewriteHistory := range map[string]func(session *testSession, turnIndex int){
			"first message": func(session *testSession, turnIndex int) {
				session.history[0] = buildUserMessage(fmt.Sprint("It is ", turnIndex))
			},
			"window": func(session *testSession, _ int) { session.history = slices.Delete(session.history, 1, 3) },
		} {
			measureBytesPerTurn := func(messageCount int) int {
				session := newTestSession(t, append([][]byte{buildUserMessage("go")}, buildTurns(0, messageCount/2)...)...)
				session.requestTemplate.Format = format
				session.uploadHistory(0)
				session.reportSuccess(wire.Outcome{})
				session.nowMs += longPauseMs
				editCount := len(session.uploadHistory(len(session.history) - 1).Edits)
				check.Equal(t, "edit count", editCount, messageCount/2-3)
				initialBytes := session.countStoredBytes()
				const turnCount = 3
				for turnIndex := range turnCount {
					rewriteHistory(session, turnIndex)
					session.history = append(session.history, buildTurn(messageCount+turnIndex)...)
					if name == "window" {
						editCount--
					}
					check.Equal(t, "edit count", len(session.uploadHistory(0).Edits), editCount)
				}
				session.checkReplay()
				if name == "first message" || format == wire.FormatAnthropic {
					check.Equal(t, "stored message count", session.state.TotalMessageCount(), len(session.history))
				}
				// The store keeps each new message once, in addition to the records.
				return (session.countStoredBytes()-initialBytes)/turnCount + len(slices.Concat(buildTurn(0)...))
			}
			shortSessionBytes, longSessionBytes := measureBytesPerTurn(500), measureBytesPerTurn(5000)
			if t.Logf("%s, %s: %d bytes per turn at 500 messages, %d at 5,000", format, name, shortSessionBytes, longSessionBytes); longSessionBytes >= 3*shortSessionBytes {
				t.Errorf("%s, %s: bytes per turn grow with the history length, expected a factor below 3", format, name)
			}
		}
	}
}

// startPaybackAgent uploads turnCount turns in mode payback and continues until a round runs. It returns a function
// that adds one turn with its outcome.
func startPaybackAgent(session *testSession, turnCount int) func() {
	session.requestTemplate = wire.Request{Format: wire.FormatAnthropic + wire.BranchOptInSuffix, Config: &wire.Config{Mode: "payback"}, ContextWindow: new(int64(1_000_000))}
	session.history = append([][]byte{buildUserMessage("go")}, buildTurns(0, turnCount)...)
	answer, messageCount := session.uploadHistory(0), len(session.history)
	runTurn := func() {
		session.reportSuccess(wire.Outcome{Revision: answer.Revision, Branch: &wire.BranchOutcome{ViewVersion: answer.Branch.ViewVersion}, Usage: &wire.Usage{PromptTokens: answer.CharsAfter / 3}})
		request := session.requestTemplate
		session.nowMs += 1000
		request.TimestampMs, request.Base, request.Messages = session.nowMs, &wire.Base{Count: messageCount, Digest: answer.Digest}, buildTurn(messageCount)
		request.Epoch, request.Version, request.IsIncremental = answer.Epoch, new(answer.Version), true
		answer, messageCount = session.sendRequest(request), messageCount+2
	}
	for answer.Reason != wire.ReasonPruned {
		runTurn()
	}
	return runTurn
}

func TestTurnCost_IsIndependentOfHistoryLength(t *testing.T) {
	measureTurnCost := func(turnCount int) (allocatedBytes, storedBytes int) {
		session := newTestSession(t)
		runTurn := startPaybackAgent(session, turnCount)
		var allocationSamples []int
		initialBytes := session.countStoredBytes()
		for range 101 {
			var startStats, endStats runtime.MemStats
			runtime.ReadMemStats(&startStats)
			runTurn()
			runtime.ReadMemStats(&endStats)
			allocationSamples = append(allocationSamples, int(endStats.TotalAlloc-startStats.TotalAlloc))
		}
		slices.Sort(allocationSamples)
		return allocationSamples[len(allocationSamples)/2], (session.countStoredBytes() - initialBytes) / len(allocationSamples)
	}
	shortAllocatedBytes, shortStoredBytes := measureTurnCost(300)
	longAllocatedBytes, longStoredBytes := measureTurnCost(3000)
	t.Logf("per turn, short and long session: %d and %d bytes allocated (median), %d and %d bytes stored", shortAllocatedBytes, longAllocatedBytes, shortStoredBytes, longStoredBytes)
	if 2*longAllocatedBytes > 3*shortAllocatedBytes || 2*longStoredBytes > 3*shortStoredBytes {
		t.Error("cost per turn grows with the history length, expected a factor of at most 1.5")
	}
}

// A state loaded from a snapshot has no running totals, so it recomputes the payback metrics.
func TestPayback_RunningTotalsEqualRecomputedTotals(t *testing.T) {
	session := newTestSession(t, buildUserMessage("go"))
	session.requestTemplate.Config = &wire.Config{Mode: "payback", KeepLastAssistants: new(2)}
	session.requestTemplate.ContextWindow, session.requestTemplate.Route = new(int64(60_000)), &wire.Route{Model: "claude-opus-5-6"}
	for turnIndex := range 80 {
		switch session.history = append(session.history, buildTurn(turnIndex)...); turnIndex % 10 {
		case 2:
			session.history = append(session.history, buildImageMessage(fmt.Sprint(turnIndex)), buildAssistantMessage("seen"), buildUserMessage("on"))
		case 5:
			session.history = slices.Clone(session.history[:len(session.history)-4])
		case 7:
			session.requestTemplate.Config = &wire.Config{Mode: "payback", KeepLastAssistants: new(2 + turnIndex%3), Tools: &wire.ToolPolicy{Deny: []string{"read", "x"}[turnIndex/10%2:]}}
		case 9:
			if turnIndex%20 == 9 {
				session.history = append(session.history, buildThinkingMessage(), buildUserMessage("on"))
			}
		}
		reloadedSession := *session
		reloadedSession.reloadState()
		check.Equal(t, fmt.Sprint("payback metrics of turn ", turnIndex), *session.sendHistory().Payback, *reloadedSession.sendHistory().Payback)
		session.reportSuccess(wire.Outcome{})
	}
	if len(session.events) == 0 {
		t.Error("event count = 0, expected at least one round")
	}
}
