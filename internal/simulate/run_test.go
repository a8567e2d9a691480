package simulate

import (
	"bytes"
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"github.com/secateur/secateur/internal/agentlog"
	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/settings/configfile"
	"github.com/secateur/secateur/internal/testkit/testenv"
	"github.com/secateur/secateur/internal/wire"
)

func mustRun(t testing.TB, options Options, paths ...string) *Result {
	t.Helper()
	result, err := Run(t.Context(), paths, options)
	if err != nil || result.Errors != nil {
		t.Fatalf("Run() error = %v, result = %+v, expected no errors", err, result)
	}
	return result
}

func writeFile(t *testing.T, path string, data []byte) string {
	t.Helper()
	if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, data, 0o644)); err != nil {
		t.Fatal(err)
	}
	return path
}

func readGzipFile(t *testing.T, path string) []byte {
	t.Helper()
	compressedData, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	reader, err := gzip.NewReader(bytes.NewReader(compressedData))
	if err != nil {
		t.Fatal(err)
	}
	data, err := io.ReadAll(reader)
	if err != nil {
		t.Fatal(err)
	}
	return data
}

func TestRun_ReferenceCorpusMeetsMinimumSavings(t *testing.T) {
	var paths []string
	for _, pattern := range []string{"pi/refactor*", "pi/issue*", "claude-code/fix-history*", "claude-code/review-tui*", "claude-code/go-*"} {
		matches, _ := filepath.Glob(filepath.Join(testenv.FindCorpusFile(t, "transcripts"), pattern))
		paths = append(paths, matches...)
	}
	// referenceSaving comes from an independently implemented estimate of the same rule.
	for _, test := range []struct {
		ttl                        wire.Duration
		keepCount                  int
		minSaving, referenceSaving float64
	}{{"5m", 10, 0.24, 0.270}, {"1h", 10, 0.16, 0.195}, {"5m", 3, 0.28, 0.320}, {"1h", 3, 0.20, 0.236}} {
		name := fmt.Sprintf("%s, keep %d", test.ttl, test.keepCount)
		result := mustRun(t, Options{CacheTTL: test.ttl, KeepLastAssistants: &test.keepCount, ReadPrice: new(0.1)}, paths...)
		if saving := result.Total.Payback.Saving; len(result.Sessions) != 9 || saving < test.minSaving {
			t.Errorf("%s: session count = %d, saving = %.3f, expected 9 and at least %v", name, len(result.Sessions), saving, test.minSaving)
		}
		checkNear(t, name, result.Total.Payback.Saving, test.referenceSaving, 0.03/test.referenceSaving)
		for _, session := range result.Sessions {
			if session.Payback.Saving < -0.05 {
				t.Errorf("%s: saving of %s = %.3f, expected at least -0.05", name, session.Name, session.Payback.Saving)
			}
		}
	}
}

func TestRun_BOMAndCRLFDoNotChangeTotals(t *testing.T) {
	checkDirectory := func(t *testing.T, dir string, expectedCount int) {
		files, _ := agentlog.Find(dir)
		if len(files) != expectedCount {
			t.Fatalf("log count = %d, expected %d", len(files), expectedCount)
		}
		for _, file := range files {
			convertedLog := append([]byte("\ufeff\r\n"), bytes.ReplaceAll(readGzipFile(t, file), []byte("\n"), []byte("\r\n\r\n"))...)
			actual, expected := mustRun(t, Options{}, writeFile(t, filepath.Join(t.TempDir(), "log"), convertedLog)), mustRun(t, Options{}, file)
			if actual.Total != expected.Total || expected.Total.Baseline.Cost <= 0 {
				t.Errorf("%s: Total = %+v, expected %+v", file, actual.Total, expected.Total)
			}
		}
	}
	t.Run("captures", func(t *testing.T) { checkDirectory(t, testenv.FindTestdata(t, "captures/transcripts"), 9) })
	t.Run("real", func(t *testing.T) { checkDirectory(t, testenv.FindCorpusFile(t, "transcripts"), 17) })
}

func buildClaudeLog(isSidechain bool, inputTokens int) []byte {
	return fmt.Appendf(nil, `{"type":"user","uuid":"u","parentUuid":null,"isSidechain":%[1]v,"sessionId":"main","message":{"role":"user","content":"Go."}}
{"type":"assistant","uuid":"a","parentUuid":"u","isSidechain":%[1]v,"message":{"id":"m","model":"claude-sonnet-4-6","content":[],"usage":{"input_tokens":%d}}}
`, isSidechain, inputTokens)
}

func TestRun_SubAgentAddsToParentWithSeparateCache(t *testing.T) {
	dir := t.TempDir()
	subAgentPath := writeFile(t, filepath.Join(dir, "main", "subagents", "agent-1.jsonl"), buildClaudeLog(true, 500))
	writeFile(t, filepath.Join(dir, "main.jsonl"), buildClaudeLog(false, 1000))
	result := mustRun(t, Options{}, dir)
	if len(result.Sessions) != 1 || len(result.Sessions[0].SubAgents) != 1 || result.Sessions[0].Totals != result.Total || result.Total.Baseline.WriteTokens != 1500 {
		t.Errorf("Run() = %+v, expected one session with one sub-agent and 1500 write tokens", result)
	}
	checkNote(t, mustRun(t, Options{}, subAgentPath).Sessions[0], "main session is not among the logs")
}

func TestRun_InvalidFilesAreReportedAndSkipped(t *testing.T) {
	dir := t.TempDir()
	writeFile(t, filepath.Join(dir, "growing.jsonl"), append(buildClaudeLog(false, 1000), `{"type":"user","mess`...))
	invalidPath, missingPath := writeFile(t, filepath.Join(dir, "bad.jsonl"), []byte(`{"level":"info"}`)), filepath.Join(dir, "missing")
	var progress []int
	result, err := Run(t.Context(), []string{missingPath, dir}, Options{OnProgress: func(completedCount, totalCount int) { progress = append(progress, completedCount, totalCount) }})
	if err != nil || len(result.Sessions) != 1 || len(result.Errors) != 2 {
		t.Fatalf("Run() error = %v, result = %+v, expected 1 session and 2 errors", err, result)
	}
	if !strings.HasPrefix(result.Errors[0], missingPath+": ") || result.Errors[1] != invalidPath+": "+agentlog.ErrUnknownFormat.Error() {
		t.Errorf("Errors = %q, expected the missing path and then the invalid file", result.Errors)
	}
	if !reflect.DeepEqual(progress, []int{0, 2, 1, 2, 2, 2}) {
		t.Errorf("progress = %v, expected [0 2 1 2 2 2]", progress)
	}
}

func TestRun_CancellationReturnsError(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	_, err := Run(ctx, []string{testenv.FindTestdata(t, "captures/transcripts")}, Options{OnProgress: func(completedCount, _ int) {
		if completedCount == 2 {
			cancel()
		}
	}})
	if !errors.Is(err, context.Canceled) {
		t.Errorf("Run() error = %v, expected context.Canceled", err)
	}
}

func TestRecommendSettings_ProducesLoadableFile(t *testing.T) {
	tools := &wire.ToolPolicy{Deny: []string{"browser"}}
	options := Options{CacheTTL: "1h", KeepLastAssistants: new(4), ReadPrice: new(0.05), Defaults: settings.Defaults{Config: wire.Config{Mode: "off", Tools: tools}}}
	table := settings.Table{"*": {ReadPrice: options.ReadPrice}}
	for _, test := range []struct {
		cacheTTLCost, paybackCost float64
		bindsThinking             bool
		expected                  settings.Defaults
	}{
		{9, 8, true, settings.Defaults{Models: table, Mode: "payback", TTL: "1h", KeepLastAssistants: options.KeepLastAssistants, Tools: tools, BoundThinking: "drop"}},
		{8, 9, false, settings.Defaults{Models: table, Mode: "cache-ttl", TTL: "1h", KeepLastAssistants: options.KeepLastAssistants, Tools: tools, Side: "client", ImageCleanup: "with-rounds"}},
		{10, 11, false, settings.Defaults{Mode: "off", ImageCleanup: "off"}},
	} {
		result := Result{Sessions: []Session{{BindsThinking: test.bindsThinking}}}
		result.Total = Totals{Baseline: CostTotals{Cost: 10}, CacheTTL: CostTotals{NetCost: test.cacheTTLCost}, Payback: CostTotals{NetCost: test.paybackCost}, Auto: CostTotals{Cost: 1, NetCost: 10}}
		if err := result.recommendSettings(&options); err != nil {
			t.Fatal(err)
		}
		actual, err := configfile.Load(writeFile(t, filepath.Join(t.TempDir(), "secateur.json"), result.Settings))
		if err != nil || !reflect.DeepEqual(actual, test.expected) {
			t.Errorf("Load(%s) = %+v, %v, expected %+v", result.Settings, actual, err, test.expected)
		}
	}
}

func BenchmarkSample(b *testing.B) {
	dir := testenv.FindCorpusFile(b, "sample")
	b.ReportAllocs()
	for b.Loop() {
		mustRun(b, Options{}, dir)
	}
}
