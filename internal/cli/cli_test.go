package cli

import (
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/spf13/cobra"

	"github.com/secateur/secateur/internal/textfmt"
	"github.com/secateur/secateur/internal/usageerr"
)

func runTool(t *testing.T, args ...string) (exitCode int, stdout, stderr string) {
	t.Helper()
	subcommand := &cobra.Command{Use: "say WORD", Args: Args("WORD")}
	repeatCount := subcommand.Flags().Int("how-often", 1, "")
	AddLogFlags(subcommand.Flags())
	subcommand.RunE = func(cmd *cobra.Command, args []string) error {
		switch args[0] {
		case "fail":
			return errors.New("command failed\x1b[2J")
		case "misuse":
			return usageerr.Errorf("invalid usage")
		}
		return textfmt.WriteData(cmd.OutOrStdout(), []byte(strings.Repeat(args[0], *repeatCount)))
	}
	root := &cobra.Command{Use: "tool"}
	root.AddCommand(subcommand)
	var stdoutBuffer, stderrBuffer strings.Builder
	root.SetOut(&stdoutBuffer)
	root.SetErr(&stderrBuffer)
	root.SetArgs(args)
	return executeRoot(t.Context(), root), stdoutBuffer.String(), stderrBuffer.String()
}

func TestRun_FailureSetsExitCodeAndWritesStderr(t *testing.T) {
	for _, testCase := range []struct {
		args           string
		exitCode       int
		expectedStderr string
	}{
		{"say fail", exitFailed, `tool: command failed\u001b[2J`},
		{"say misuse", exitUsage, "Run 'tool say --help'"},
		{"say", exitUsage, "WORD is missing"},
		{"say a b", exitUsage, `unexpected argument "b"`},
		{"say a --loud", exitUsage, "unknown flag"},
		{"say a --log-level loud", exitUsage, "one of debug, info"},
		{"sya", exitUsage, "Did you mean"},
	} {
		exitCode, stdout, stderr := runTool(t, strings.Fields(testCase.args)...)
		if exitCode != testCase.exitCode || stdout != "" || !strings.Contains(stderr, testCase.expectedStderr) {
			t.Errorf("run(%q): exit code %d, stdout %q, stderr %q; expected exit code %d, empty stdout and stderr containing %q", testCase.args, exitCode, stdout, stderr, testCase.exitCode, testCase.expectedStderr)
		}
	}
}

func TestRun_EnvironmentSetsOmittedFlags(t *testing.T) {
	t.Setenv("SECATEUR_HOW_OFTEN", "3")
	t.Setenv("SECATEUR_HELP", "not a flag of ours")
	if _, actual, _ := runTool(t, "say", "a"); actual != "aaa" {
		t.Errorf("stdout with SECATEUR_HOW_OFTEN=3 = %q, expected \"aaa\"", actual)
	}
	if _, actual, _ := runTool(t, "say", "a", "--how-often=2"); actual != "aa" {
		t.Errorf("stdout with --how-often=2 overriding the environment = %q, expected \"aa\"", actual)
	}
	t.Setenv("SECATEUR_HOW_OFTEN", "thrice")
	if exitCode, _, stderr := runTool(t, "say", "a"); exitCode != exitUsage || !strings.Contains(stderr, "SECATEUR_HOW_OFTEN") {
		t.Errorf("invalid SECATEUR_HOW_OFTEN: exit code %d, stderr %q; expected a usage error that names the variable", exitCode, stderr)
	}
}

func TestVersion_PrintsLinkerValue(t *testing.T) {
	version = "1.2.3"
	t.Cleanup(func() { version = "" })
	if exitCode, actual, _ := runTool(t, "--version"); exitCode != exitOK || actual != "tool version 1.2.3\n" {
		t.Errorf("--version: exit code %d, stdout %q; expected exit code 0 and version 1.2.3", exitCode, actual)
	}
}

func TestTimeFlag_ParsesTimestampDateAndDuration(t *testing.T) {
	for text, expected := range map[string]time.Time{
		"2027-01-15T09:00:00+01:00": time.Date(2027, 1, 15, 8, 0, 0, 0, time.UTC),
		"2027-01-15":                time.Date(2027, 1, 15, 0, 0, 0, 0, time.UTC),
		"1d12h":                     time.Now().Add(-36 * time.Hour),
	} {
		var actual TimeFlag
		if err := actual.Set(text); err != nil || time.Time(actual).Sub(expected).Abs() > time.Minute {
			t.Errorf("Set(%q) = %s, error %v; expected %s", text, &actual, err, expected)
		}
	}
	for _, text := range []string{"", "2027", "01/02/2027", "yesterday"} {
		if new(TimeFlag).Set(text) == nil {
			t.Errorf("Set(%q) = nil, expected an error", text)
		}
	}
}

func TestByteLimit_ParsesSizesAndRejectsInvalid(t *testing.T) {
	for text, expected := range map[string]ByteLimit{"2KiB": 2048, "1.5 MB": 1_500_000, "7": 7, "unlimited": -1, "0": 0, "big": 0, "9EiB": 0} {
		var actual ByteLimit
		if err := actual.Set(text); actual != expected || (err != nil) != (expected == 0) {
			t.Errorf("Set(%q) = %d, error %v; expected %d, with an error only for 0", text, actual, err, expected)
		}
	}
}
