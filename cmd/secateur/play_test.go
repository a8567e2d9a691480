package main

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/nats-io/nats.go"

	"github.com/secateur/secateur/cmd/secateur/internal/audit"
	"github.com/secateur/secateur/cmd/secateur/internal/play"
	"github.com/secateur/secateur/internal/agentlog"
	"github.com/secateur/secateur/internal/report"
	"github.com/secateur/secateur/internal/testkit/testenv"
	"github.com/secateur/secateur/internal/wire"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func TestPlay_SampleTrimsThenClearsAndRemovesTempFiles(t *testing.T) {
	tempDir := t.TempDir()
	command := exec.Command(testenv.BuildProgram(t, "secateur"), "play")
	command.Dir, command.Env = tempDir, []string{"TMPDIR=" + tempDir, "HOME=" + tempDir}
	process := testenv.StartCommand(t, command)
	if exitCode := process.Wait(); exitCode != 0 || process.Stderr() != "" {
		t.Fatalf("play: exit code = %d, expected 0 and empty stderr; stderr:\n%s", exitCode, process.Stderr())
	}
	rounds := strings.Split(process.Stdout(), "audit event on pruning.cleared")[1:]
	if len(rounds) != 2 || !strings.Contains(rounds[0], " soft") || strings.Contains(rounds[0], " hard") || !strings.Contains(rounds[1], " hard") {
		t.Errorf("play output, expected one soft trim round followed by one hard clear round:\n%s", process.Stdout())
	}
	if remainingEntries, _ := os.ReadDir(tempDir); len(remainingEntries) > 0 {
		t.Errorf("temporary directory entries = %v, expected none", remainingEntries)
	}
}

func TestPlay_ReadsSettingsFileAndStdin(t *testing.T) {
	configPath := filepath.Join(t.TempDir(), "openclaw.json")
	configText := `{agents: {defaults: {contextPruning: {mode: 'cache-ttl', hardClear: {enabled: false}, tools: {allow: ['grep']}}}}}`
	if err := os.WriteFile(configPath, []byte(configText), 0o600); err != nil {
		t.Fatal(err)
	}
	sample := play.GenerateSample()
	var sessionLog bytes.Buffer
	for _, request := range sample.Requests {
		for _, message := range request.NewMessages {
			sessionLog.Write(append(message, '\n'))
		}
	}
	rounds := testenv.DecodeJSONLines[play.Report](t, testenv.RunSecateur(t, "play", "--json", "--config", configPath))[0].Rounds
	if len(rounds) == 0 {
		t.Error("round count = 0, expected at least 1")
	}
	for _, round := range rounds {
		if slices.ContainsFunc(round.Event.Results, func(result wire.EventResult) bool { return result.Tool != "grep" || result.Action != "soft" }) {
			t.Errorf("event results = %+v, expected only soft trims of grep results", round.Event.Results)
		}
	}

	command := exec.Command(testenv.BuildProgram(t, "secateur"), "play", "--json", "-")
	command.Stdin = &sessionLog
	output, err := command.Output()
	if err != nil {
		t.Fatal(err)
	}
	// The sample's last request has no reply in sessionLog, so it may not be played.
	if actualCount := testenv.DecodeJSONLines[play.Report](t, string(output))[0].RequestCount; actualCount < len(sample.Requests)-1 {
		t.Errorf("played request count = %d, expected at least %d", actualCount, len(sample.Requests)-1)
	}
}

func TestPlay_PlaysEverySessionInLog(t *testing.T) {
	path := testenv.FindCorpusFile(t, "transcripts/claude-code/sidechains.jsonl.gz")
	sessions, err := agentlog.Read(path)
	if err != nil {
		t.Fatal(err)
	}
	reports := testenv.DecodeJSONLines[play.Report](t, testenv.RunSecateur(t, "play", path, "--json"))
	if len(reports) < 2 || len(reports) != len(sessions) {
		t.Fatalf("report count = %d, expected %d and at least 2", len(reports), len(sessions))
	}
	for i, playReport := range reports {
		if playReport.RequestCount != len(sessions[i].Requests) || playReport.CountByReason[wire.ReasonNoClock] == 0 {
			t.Errorf("report for %s = %+v, expected all requests played in a new session", sessions[i].Name, playReport)
		}
	}
}

func TestPlay_RealTranscriptRoundsMatchAuditEvents(t *testing.T) {
	for _, name := range []string{"refactor-two-compactions", "issue-with-image"} {
		t.Run(name, func(t *testing.T) {
			paths, _ := filepath.Glob(filepath.Join(testenv.FindCorpusFile(t, "transcripts/pi"), name+".*"))
			if len(paths) != 1 {
				t.Fatalf("matching transcripts = %q, expected exactly one", paths)
			}
			_, url := testenv.StartWorker(t, "--listen", "127.0.0.1:0", "--data-dir", t.TempDir())
			playReport := testenv.DecodeJSONLines[play.Report](t, testenv.RunSecateur(t, "play", paths[0], "--context-window", "200000", "--json", "--nats-url", url))[0]
			auditEntries := testenv.DecodeJSONLines[audit.Entry](t, testenv.RunSecateur(t, "audit", "--no-follow", "--json", "--nats-url", url))
			if len(playReport.Rounds) == 0 || len(auditEntries) != len(playReport.Rounds) {
				t.Fatalf("round count = %d, audit event count = %d, expected equal and nonzero", len(playReport.Rounds), len(auditEntries))
			}
			for i, round := range playReport.Rounds {
				if round.Event == nil || round.Event.RequestID != auditEntries[i].RequestID || round.CharsAfter >= round.CharsBefore {
					t.Errorf("round = %+v, expected a size reduction and the request id of audit entry %+v", round, auditEntries[i])
				}
				t.Logf("request %d of %d, idle %d s: %s", round.RequestNumber, playReport.RequestCount, round.IdleMs/1000, report.FormatEventHeadline(&auditEntries[i].Event))
			}
			t.Logf("verified %d occurrences of pruned messages as unchanged", checkPrunedMessagesStable(t, url, paths[0]))
		})
	}
}

// checkPrunedMessagesStable replays the log at path with a play.Player, because the command does not print views, and
// checks that each pruned message has the same bytes in every later view. It returns the number of comparisons.
func checkPrunedMessagesStable(t *testing.T, url, path string) (checkedCount int) {
	t.Helper()
	sessions, err := agentlog.Read(path)
	if err != nil {
		t.Fatal(err)
	}
	nc, err := nats.Connect(url)
	if err != nil {
		t.Fatal(err)
	}
	defer nc.Close()
	player := play.Player{Conn: nc, ContextWindow: 200_000, Config: wire.Config{Mode: "cache-ttl", TTL: "5m", Side: "client"}}
	prunedByOriginal := map[string][]byte{}
	for step, err := range player.Play(t.Context(), "again", &sessions[0]) {
		if err != nil {
			t.Fatal(err)
		}
		view := step.View.Messages()
		if step.Event != nil {
			for _, result := range step.Event.Results {
				if bytes.Equal(view[result.Index], step.History[result.Index]) {
					t.Errorf("request %d: message %d is unchanged, expected it to be pruned as the audit event states", step.Number, result.Index)
				}
				prunedByOriginal[string(step.History[result.Index])] = view[result.Index]
			}
		}
		for i, originalMessage := range step.History {
			if expected, found := prunedByOriginal[string(originalMessage)]; found {
				if checkedCount++; !bytes.Equal(view[i], expected) {
					t.Fatalf("request %d: pruned message %d differs from the earlier view, expected identical bytes", step.Number, i)
				}
			}
		}
	}
	if checkedCount <= len(prunedByOriginal) {
		t.Errorf("comparison count = %d, expected more than %d: no pruned message was sent twice", checkedCount, len(prunedByOriginal))
	}
	return checkedCount
}
