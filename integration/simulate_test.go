package integration

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/testenv"
)

func writeTempFile(t *testing.T, name string, data []byte) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), name)
	if err := os.WriteFile(path, data, 0o644); err != nil {
		t.Fatal(err)
	}
	return path
}

func TestSimulate_DiscoversLocalAgentLogs(t *testing.T) {
	homeDir := t.TempDir()
	runSimulate := func() (stdout, stderr string, exitCode int) {
		var stdoutBuilder, stderrBuilder strings.Builder
		command := exec.CommandContext(t.Context(), testenv.BuildProgram(t, "secateur"), "simulate")
		command.Env, command.Stdout, command.Stderr = []string{"HOME=" + homeDir, "USERPROFILE=" + homeDir}, &stdoutBuilder, &stderrBuilder
		_ = command.Run() // The caller checks the exit code instead of the error.
		return stdoutBuilder.String(), stderrBuilder.String(), command.ProcessState.ExitCode()
	}
	if _, stderr, exitCode := runSimulate(); exitCode != 2 || !strings.Contains(stderr, "name a log") {
		t.Errorf("simulate without logs: exit code = %d, expected 2 and a request for a log path\n%s", exitCode, stderr)
	}
	check.NoError(t, os.CopyFS(filepath.Join(homeDir, ".gemini/tmp/project/chats"), os.DirFS(testenv.FindTestdata(t, "logs"))))
	if stdout, stderr, exitCode := runSimulate(); exitCode != 0 || !strings.Contains(stdout, "gemini-cli.jsonl.gz") || !strings.Contains(stderr, "of Gemini CLI in "+homeDir) {
		t.Errorf("simulate with Gemini CLI logs: exit code = %d, expected 0 and a report on those logs\n%s\n%s", exitCode, stdout, stderr)
	}
}

func TestSimulate_WritesReportAndRejectsInvalidArguments(t *testing.T) {
	logDir, htmlPath := testenv.FindTestdata(t, "captures/transcripts"), filepath.Join(t.TempDir(), "savings.html")
	invalidLogPath := writeTempFile(t, "notes.jsonl", []byte("plain text\n"))
	stdout, stderr, exitCode := testenv.Run(t, "secateur", "simulate", logDir, invalidLogPath, "--html", htmlPath)
	htmlReport, _ := os.ReadFile(htmlPath)
	if exitCode != 0 || !strings.Contains(stdout, "pi-chat.jsonl.gz") || bytes.Count(htmlReport, []byte("<svg")) != 9 ||
		!strings.Contains(stderr, "log 1 of 10") || !strings.Contains(stderr, invalidLogPath+": not a pi") {
		t.Errorf("simulate --html: exit code = %d, expected 0, 9 charts and a warning about the invalid log\n%s\n%s", exitCode, stdout, stderr)
	}
	for _, testCase := range []struct {
		args             []string
		expectedExitCode int
		expectedMessage  string
	}{
		{[]string{invalidLogPath}, 1, "no session could be simulated"},
		{[]string{logDir, "--cache-ttl", "2h"}, 2, `"5m", "1h"`},
		{[]string{logDir, "--read-price", "NaN"}, 2, "from 0 to 1"},
		{[]string{logDir, "--keep", "0"}, 2, "--keep is 0"},
		{[]string{logDir, "--config", invalidLogPath}, 1, invalidLogPath},
		{[]string{"--html", invalidLogPath, logDir}, 2, "would overwrite"},
	} {
		if stdout, stderr, exitCode := testenv.Run(t, "secateur", append([]string{"simulate"}, testCase.args...)...); exitCode != testCase.expectedExitCode || stdout != "" || !strings.Contains(stderr, testCase.expectedMessage) {
			t.Errorf("simulate %q: exit code = %d, expected %d and %q\n%s\n%s", testCase.args, exitCode, testCase.expectedExitCode, testCase.expectedMessage, stdout, stderr)
		}
	}
}
