package agentlog

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/tidwall/gjson"
)

func joinLines(lines ...string) string { return strings.Join(lines, "\n") + "\n" }

func mustDecode(t testing.TB, log string) []Session {
	t.Helper()
	sessions, err := Decode("log", strings.NewReader(log))
	if err != nil {
		t.Fatal(err)
	}
	return sessions
}

func decodeSingleSession(t testing.TB, log string) Session {
	t.Helper()
	sessions := mustDecode(t, log)
	if len(sessions) != 1 {
		t.Fatalf("Decode returned %d sessions, expected 1", len(sessions))
	}
	return sessions[0]
}

func mustRead(t testing.TB, path string) []Session {
	t.Helper()
	sessions, err := Read(path)
	if err != nil {
		t.Fatal(err)
	}
	return sessions
}

func writeFile(t testing.TB, path, content string) string {
	t.Helper()
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		t.Fatal(err)
	}
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func checkNoteContains(t testing.TB, session Session, substring string) {
	t.Helper()
	if !slices.ContainsFunc(session.Notes, func(note string) bool { return strings.Contains(note, substring) }) {
		t.Errorf("expected a note containing %q, got Notes = %q", substring, session.Notes)
	}
}

func checkErrorContains(t testing.TB, err error, substring string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), substring) {
		t.Errorf("error = %v, expected an error containing %q", err, substring)
	}
}

// formatMessageLabel abbreviates message to its texts and call ids, joined by "+".
func formatMessageLabel(message gjson.Result) string {
	if message.Type == gjson.String {
		return message.Str
	}
	if message.IsArray() {
		var parts []string
		for _, block := range message.Array() {
			parts = append(parts, formatMessageLabel(block))
		}
		return strings.Join(parts, "+")
	}
	for _, name := range []string{"text", "content", "parts", "functionCall", "functionResponse", "summary", "output", "call_id", "id"} {
		if value := message.Get(name); value.Exists() {
			return formatMessageLabel(value)
		}
	}
	return "?"
}

// checkHistories compares the full history of each request, as message labels, with expected. The prefix "*" denotes
// FollowsCompaction and "!" denotes HasFailed.
func checkHistories(t testing.TB, session Session, expected ...string) {
	t.Helper()
	var actual []string
	for request, messages := range session.Histories() {
		var labels []string
		for _, message := range messages {
			labels = append(labels, formatMessageLabel(gjson.ParseBytes(message)))
		}
		historyLabel := strings.Join(labels, " ")
		if request.FollowsCompaction {
			historyLabel = "*" + historyLabel
		}
		if request.HasFailed {
			historyLabel = "!" + historyLabel
		}
		actual = append(actual, historyLabel)
	}
	if !slices.Equal(actual, expected) {
		t.Errorf("histories:\nactual   %q\nexpected %q", actual, expected)
	}
}

func listPromptTokens(session Session) []int {
	var tokenCounts []int
	for _, request := range session.Requests {
		tokenCounts = append(tokenCounts, request.Usage.PromptTokens)
	}
	return tokenCounts
}

// baseTimeMs is formatTimestamp(0) in Unix ms.
const baseTimeMs = 1_800_000_000_000

func formatTimestamp(second int) string { return fmt.Sprintf("2027-01-15T08:00:%02d.000Z", second) }

func listStartSeconds(session Session) []int {
	var startSeconds []int
	for _, request := range session.Requests {
		startSeconds = append(startSeconds, int(request.StartedAtMs-baseTimeMs)/1000)
	}
	return startSeconds
}

func formatParentID(id string) string {
	if id == "" {
		return "null"
	}
	return `"` + id + `"`
}
