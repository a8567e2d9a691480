package integration

import (
	"bytes"
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/secateur/secateur/internal/synthetic"
	"github.com/secateur/secateur/internal/testkit/testenv"
)

func TestBench_PrintsEveryMetricAndDumpsPrunedView(t *testing.T) {
	history, dir := synthetic.GenerateSession(2, 100_000), t.TempDir()
	sessionPath, dumpPath := filepath.Join(dir, "session.jsonl"), filepath.Join(dir, "view.json")
	if err := os.WriteFile(sessionPath, append([]byte("\uFEFF"), bytes.Join(history, []byte("\r\n\r\n"))...), 0o600); err != nil {
		t.Fatal(err)
	}
	stdout, stderr, exitCode := testenv.Run(t, "secateur", "bench", "--json", "--callers", "2", "--workers", "2", "--apart", "--dump", dumpPath, sessionPath)
	var metricsByName map[string]float64
	if err := json.Unmarshal([]byte(stdout), &metricsByName); err != nil || exitCode != 0 {
		t.Fatalf("bench: exit code = %d, decode error = %v; expected 0 and JSON output:\n%s", exitCode, err, stderr)
	}
	for name := range strings.FieldsSeq("warmMs warmP99Ms roundMs coldWorkerMs appendMs floorMs perSecond floorPerSecond cpuMsPerRequest edits youngTurnMs oldTurnMs youngTurnBytes oldTurnBytes") {
		if metricsByName[name] <= 0 {
			t.Errorf("metric %s = %v, expected a positive value", name, metricsByName[name])
		}
	}
	if recordsPerRequest, ok := metricsByName["recordsReadPerRequest"]; !ok || recordsPerRequest >= 0.1 {
		t.Errorf("recordsReadPerRequest = %v, expected a reported value below 0.1", recordsPerRequest)
	}
	var view []json.RawMessage
	dumpJSON, _ := os.ReadFile(dumpPath)
	if err := json.Unmarshal(dumpJSON, &view); err != nil || len(view) != len(history) || !bytes.Contains(dumpJSON, []byte("[Tool result trimmed")) {
		t.Errorf("dump has %d messages, expected %d with a trimmed result; decode error = %v", len(view), len(history), err)
	}
}

func TestBench_RejectsUnusableSession(t *testing.T) {
	for content, expectedMessage := range map[string]string{"": "no message", `{"role":"user"}`: "no round", `{"role":`: "invalid JSON"} {
		sessionPath := filepath.Join(t.TempDir(), "session.jsonl")
		if err := os.WriteFile(sessionPath, []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
		if _, stderr, exitCode := testenv.Run(t, "secateur", "bench", sessionPath); exitCode != 1 || !strings.Contains(stderr, expectedMessage) {
			t.Errorf("bench on %q: exit code = %d, stderr = %q; expected 1 and %q", content, exitCode, stderr, expectedMessage)
		}
	}
}
