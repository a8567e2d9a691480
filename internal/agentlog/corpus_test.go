package agentlog

import (
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/tidwall/gjson"

	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/testenv"
)

func mustFindLogs(t testing.TB, dir string, expectedCount int) []string {
	t.Helper()
	files, errs := Find(dir)
	if len(files) != expectedCount || errs != nil {
		t.Fatalf("Find returned %d files, expected %d; errors: %v", len(files), expectedCount, errs)
	}
	return files
}

type sessionSummary struct{ requestCount, peakKilotokens, idleGapCount, compactionCount int }

func summarizeSession(session Session) (summary sessionSummary) {
	previousMs := session.Requests[0].StartedAtMs
	for _, request := range session.Requests {
		if request.FollowsCompaction {
			summary.compactionCount++
		}
		if request.Usage.PromptTokens == 0 {
			continue
		}
		// An idle gap is longer than 5 minutes, the default cache TTL.
		if request.StartedAtMs-previousMs > 300_000 {
			summary.idleGapCount++
		}
		summary.requestCount, summary.peakKilotokens, previousMs = summary.requestCount+1, max(summary.peakKilotokens, request.Usage.PromptTokens/1000), request.StartedAtMs
	}
	return summary
}

func TestCorpus_TranscriptsMatchExpectedSummaries(t *testing.T) {
	dir := testenv.FindCorpusFile(t, "transcripts")
	for name, expected := range map[string]sessionSummary{
		"pi/refactor-two-compactions":  {471, 184, 1, 2},
		"pi/issue-with-image":          {156, 152, 1, 0},
		"claude-code/fix-history":      {101, 114, 0, 0},
		"claude-code/review-tui":       {72, 95, 2, 0},
		"claude-code/go-session-logic": {250, 155, 12, 2},
		"claude-code/go-attribution":   {194, 155, 13, 2},
		"claude-code/go-rebase":        {165, 166, 9, 1},
		"claude-code/go-empty-repo":    {52, 151, 4, 0},
		"claude-code/go-planning":      {59, 138, 3, 0},
		"codex/example":                {14, 24, 0, 0},
	} {
		check.Equal(t, name, summarizeSession(mustRead(t, filepath.Join(dir, name+".jsonl.gz"))[0]), expected)
	}
}

func TestCorpus_TranscriptsAreWellFormed(t *testing.T) {
	for _, path := range mustFindLogs(t, testenv.FindCorpusFile(t, "transcripts"), 17) {
		sessions := mustRead(t, path)
		checkWellFormed(t, sessions)
		for _, session := range sessions {
			if session.Format == formatAnthropic {
				checkResultsFollowCalls(t, session)
			}
		}
	}
}

// checkResultsFollowCalls checks merged messages against the provider's rule that the first user message after a tool
// call contains its result.
func checkResultsFollowCalls(t *testing.T, session Session) {
	t.Helper()
	var pendingCallIDs []string
	for i, request := range session.Requests {
		for _, message := range request.NewMessages {
			var resultCallIDs []string
			for _, block := range listElements(gjson.GetBytes(message, "content")) {
				switch block.Get("type").Str {
				case "tool_use":
					pendingCallIDs = append(pendingCallIDs, block.Get("id").Str)
				case "tool_result":
					resultCallIDs = append(resultCallIDs, block.Get("tool_use_id").Str)
				}
			}
			if gjson.GetBytes(message, "role").Str != "user" {
				continue
			}
			slices.Sort(pendingCallIDs)
			slices.Sort(resultCallIDs)
			if !slices.Equal(pendingCallIDs, resultCallIDs) {
				t.Errorf("%s, request %d: expected results for calls %q, got results for %q", session.Name, i, pendingCallIDs, resultCallIDs)
			}
			pendingCallIDs = nil
		}
	}
}

func TestCaptures_AreWellFormedAndSourceIsDetected(t *testing.T) {
	for _, path := range mustFindLogs(t, testenv.FindTestdata(t, "captures/transcripts"), 9) {
		sessions := mustRead(t, path)
		checkWellFormed(t, sessions)
		if name, _ := filepath.Rel(testenv.FindTestdata(t, "captures/transcripts"), path); !strings.HasPrefix(name, sessions[0].Source) {
			t.Errorf("%s: Source = %s, expected a prefix of the file name", name, sessions[0].Source)
		}
	}
}

func TestOpenClawExport_MatchesTranscript(t *testing.T) {
	var requestsByLog [2][]Request
	for i, name := range []string{"openclaw-export/events.jsonl.gz", "openclaw-anthropic.jsonl.gz"} {
		for _, request := range mustRead(t, testenv.FindTestdata(t, "captures/transcripts/"+name))[0].Requests {
			// Redaction changes the text, but not the number of messages.
			clear(request.NewMessages)
			clear(request.Reply)
			request.DeduplicationKey = 0
			requestsByLog[i] = append(requestsByLog[i], request)
		}
	}
	check.Equal(t, "requests", requestsByLog[0], requestsByLog[1])
}

func BenchmarkReadRealTranscripts(b *testing.B) {
	files := mustFindLogs(b, testenv.FindCorpusFile(b, "transcripts"), 17)
	b.ReportAllocs()
	for b.Loop() {
		for _, path := range files {
			mustRead(b, path)
		}
	}
}
