package integration

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/tidwall/gjson"

	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/testenv"
)

// docShell runs the commands of a documentation page, with a free port in place of 4222.
type docShell struct {
	t           *testing.T
	directory   string
	environment []string
	natsURL     string
}

func newDocShell(t *testing.T) *docShell {
	t.Helper()
	natsDirectory, directory := filepath.Dir(testenv.FindTool(t, "nats")), t.TempDir()
	for _, name := range []string{"nats.conf", "examples"} {
		check.NoError(t, os.Symlink(filepath.Join(testenv.ModuleRoot(), name), filepath.Join(directory, name)))
	}
	var programDirectory string
	for _, name := range []string{"secateur", "worker", "replayer"} {
		programDirectory = filepath.Dir(testenv.BuildProgram(t, name))
	}
	searchPath := strings.Join([]string{programDirectory, natsDirectory, os.Getenv("PATH")}, string(os.PathListSeparator))
	return &docShell{t: t, directory: directory, environment: []string{"PATH=" + searchPath, "HOME=" + directory}}
}

func (s *docShell) startCommand(line string) *testenv.Process {
	s.t.Helper()
	command := exec.Command("sh", "-c", "exec "+strings.ReplaceAll(line, "nats://127.0.0.1:4222", s.natsURL))
	command.Dir, command.Env = s.directory, append(s.environment, "SECATEUR_LISTEN=127.0.0.1:0", "SECATEUR_NATS_URL="+s.natsURL, "NATS_URL="+s.natsURL)
	return testenv.StartCommand(s.t, command)
}

// startWorker returns when the worker is ready. Later commands use its server.
func (s *docShell) startWorker(line string) {
	s.t.Helper()
	s.natsURL = s.startCommand(line).WaitForLog(`ready on ([^\s"]+)`)[1]
}

// runCommand returns the standard output of a command that must succeed.
func (s *docShell) runCommand(line string) string {
	s.t.Helper()
	process := s.startCommand(line)
	if exitCode := process.Wait(); exitCode != 0 {
		s.t.Fatalf("%s: exit code %d\n%s", line, exitCode, process.Stderr())
	}
	return process.Stdout()
}

// readCodeBlocks returns the fenced blocks of a page in docs whose language matches a regular expression.
func readCodeBlocks(t *testing.T, page, languagePattern string) (blocks []string) {
	t.Helper()
	text := string(check.Must(os.ReadFile(filepath.Join(testenv.ModuleRoot(), "docs", page))))
	for _, match := range regexp.MustCompile("(?s)```(?:"+languagePattern+")\n(.*?)\n```").FindAllStringSubmatch(text, -1) {
		blocks = append(blocks, match[1])
	}
	return blocks
}

// matchesExcerpt reports whether output contains excerpt, in which "…" is any text. White space is ignored.
func matchesExcerpt(output, excerpt string) bool {
	pattern := strings.ReplaceAll(regexp.QuoteMeta(strings.Join(strings.Fields(excerpt), "")), "…", ".*")
	return regexp.MustCompile(pattern).MatchString(strings.Join(strings.Fields(output), ""))
}

func TestQuickStart_OutputMatchesDocumentation(t *testing.T) {
	shell := newDocShell(t)
	var subscriber *testenv.Process
	var answers, snapshots []gjson.Result
	var output string
	workerCount := 0
	for line := range strings.SplitSeq(strings.Join(readCodeBlocks(t, "quickstart.md", "sh"), "\n"), "\n") {
		switch {
		case strings.HasPrefix(line, "go install "):
		case strings.HasPrefix(line, "worker "):
			shell.startWorker(line)
			workerCount++
		case strings.HasPrefix(line, "nats sub "):
			subscriber = shell.startCommand(line)
			// The CLI logs before the server has the subscriptions, so a probe confirms the last one.
			probeConn := connectNATS(t, shell.natsURL)
			testenv.WaitUntil(t, "the subscriber receives a probe", func() bool {
				check.NoError(t, probeConn.Publish("pruning.cleared", []byte("probe")))
				return strings.Contains(subscriber.Stdout(), "probe")
			})
		case strings.HasPrefix(line, "secateur snapshot "):
			// A worker writes the snapshot asynchronously, after its answer.
			(&rawSession{t: t, nc: connectNATS(t, shell.natsURL), token: "demo"}).waitForSnapshot()
			snapshots = append(snapshots, gjson.Parse(shell.runCommand(line)))
			output += snapshots[len(snapshots)-1].Raw
		case strings.Contains(line, ".pre-request "):
			answers = append(answers, gjson.Parse(shell.runCommand(line)))
		case strings.HasPrefix(line, "nats kv del "):
			shell.runCommand(line)
			expectSecateurFailure(t, 1, "replayer", "snapshot", "demo", "--nats-url", shell.natsURL)
		default:
			output += shell.runCommand(line)
		}
	}
	if workerCount != 2 || len(answers) != 3 || len(snapshots) != 2 {
		t.Fatalf("the page has %d workers, %d pre-requests and %d snapshots; expected 2, 3 and 2", workerCount, len(answers), len(snapshots))
	}
	check.Equal(t, "reason of the second request", answers[1].Get("reason").Str, "pruned")
	check.Equal(t, "edits after the replay", answers[2].Get("edits").Raw, answers[1].Get("edits").Raw)
	check.Equal(t, "state after the replay", snapshots[1].Get("state").Raw, snapshots[0].Get("state").Raw)

	// The answers are not part of output, so their excerpts can match only the projected events.
	testenv.WaitUntil(t, "every answer is published", func() bool { return strings.Count(subscriber.Stdout(), `"digest"`) == len(answers) })
	for _, excerpt := range readCodeBlocks(t, "quickstart.md", "json|text") {
		if !matchesExcerpt(output+subscriber.Stdout(), excerpt) {
			t.Errorf("no command printed\n%s\noutput:\n%s", excerpt, output+subscriber.Stdout())
		}
	}
}

func TestProtocolPage_ExampleOpensARound(t *testing.T) {
	shell := newDocShell(t)
	shell.startWorker("worker")
	var lastOutput string
	for _, block := range readCodeBlocks(t, "protocol.md", "sh") {
		if strings.HasPrefix(block, "nats req ") {
			for line := range strings.SplitSeq(block, "\n") {
				lastOutput = shell.runCommand(line)
			}
		}
	}
	check.Equal(t, "reason of the last request", gjson.Get(lastOutput, "reason").Str, "pruned")
}
