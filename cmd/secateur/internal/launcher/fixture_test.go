//go:build unix

package launcher_test

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/fakeprovider"
	"github.com/secateur/secateur/internal/testkit/testenv"
)

// An invocation holds the arguments and environment that the fake agent received.
type invocation struct {
	Args []string
	Env  map[string]string
}

// TestMain also acts as the fake agent. The fake agent prints its invocation, then exits with the code that it reads
// from stdin, or with 100 plus the number of a received signal.
func TestMain(m *testing.M) {
	if os.Getenv("STAND_IN") == "" {
		testenv.Main(m)
		return
	}
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGTERM, syscall.SIGHUP)
	go func() { os.Exit(100 + int((<-signals).(syscall.Signal))) }()
	agentInvocation := invocation{os.Args[1:], map[string]string{}}
	for _, entry := range os.Environ() {
		name, value, _ := strings.Cut(entry, "=")
		agentInvocation.Env[name] = value
	}
	fmt.Println(string(check.Must(json.Marshal(agentInvocation))))
	var exitCode int
	_, _ = fmt.Scan(&exitCode)
	os.Exit(exitCode)
}

// A userFixture has an isolated home directory, the fake agent under each agent's name, and a fake provider.
type userFixture struct {
	t           testing.TB
	homeDir     string
	env         []string
	provider    *fakeprovider.Provider
	upstreamURL string
}

func newUserFixture(t testing.TB) *userFixture {
	fixture := &userFixture{t: t, homeDir: t.TempDir(), provider: &fakeprovider.Provider{}}
	server := httptest.NewServer(fixture.provider)
	t.Cleanup(server.Close)
	fixture.upstreamURL = server.URL
	for _, name := range []string{"claude", "codex", "gemini", "opencode", "pi", "other"} {
		check.NoError(t, os.Symlink(check.Must(os.Executable()), filepath.Join(fixture.homeDir, name)))
	}
	fixture.writeFile(".git", "")
	fixture.env = []string{"HOME=" + fixture.homeDir, "XDG_DATA_HOME=" + fixture.homeDir, "PATH=" + fixture.homeDir, "STAND_IN=1"}
	return fixture
}

func (f *userFixture) writeFile(name, text string) {
	path := filepath.Join(f.homeDir, name)
	check.NoError(f.t, os.MkdirAll(filepath.Dir(path), 0o700))
	check.NoError(f.t, os.WriteFile(path, []byte(text), 0o600))
}

func (f *userFixture) buildCommand(args ...string) *exec.Cmd {
	command := exec.Command(testenv.BuildProgram(f.t, "secateur"), args...)
	command.Dir, command.Env = f.homeDir, f.env
	return command
}

type runningAgent struct {
	invocation
	*userFixture
	process    *exec.Cmd
	stdin      io.WriteCloser
	stderrPath string
}

func (f *userFixture) startRun(args ...string) *runningAgent {
	return f.startCommand(f.buildCommand(append([]string{"run", "--deadline", "20s"}, args...)...))
}

// startCommand starts command and returns when the fake agent has printed its invocation.
func (f *userFixture) startCommand(command *exec.Cmd) *runningAgent {
	f.t.Helper()
	stderr := check.Must(os.CreateTemp(f.homeDir, "stderr"))
	defer stderr.Close()
	command.Stderr = stderr
	run := &runningAgent{userFixture: f, process: command, stdin: check.Must(command.StdinPipe()), stderrPath: stderr.Name()}
	stdout := check.Must(command.StdoutPipe())
	check.NoError(f.t, command.Start())
	f.t.Cleanup(func() { run.exitWithCode(0) })
	line, _ := bufio.NewReader(stdout).ReadBytes('\n')
	if err := json.Unmarshal(line, &run.invocation); err != nil {
		f.t.Fatalf("decode the agent's invocation: %v\n%s", err, run.readStderr())
	}
	return run
}

func (r *runningAgent) readStderr() string { return string(check.Must(os.ReadFile(r.stderrPath))) }

func (r *runningAgent) exitWithCode(exitCode int) int {
	fmt.Fprintln(r.stdin, exitCode)
	return r.waitForExit()
}

func (r *runningAgent) waitForExit() int {
	_ = r.process.Wait()
	return r.process.ProcessState.ExitCode()
}

// postMessages sends a request to the agent's base URL, and fails the test unless the status is 200.
func (r *runningAgent) postMessages(session, body string) (http.Header, string) {
	r.t.Helper()
	return postMessages(r.t, r.Env["ANTHROPIC_BASE_URL"], session, body)
}

func postMessages(t testing.TB, baseURL, session, body string) (http.Header, string) {
	t.Helper()
	request := check.Must(http.NewRequest(http.MethodPost, baseURL+"/v1/messages", strings.NewReader(body)))
	request.Header = http.Header{"X-Api-Key": {apiKey}, "Anthropic-Version": {"2023-06-01"}, "X-Secateur-Session": {session}}
	response, err := http.DefaultClient.Do(request)
	check.NoError(t, err)
	defer response.Body.Close()
	responseBody := string(check.Must(io.ReadAll(response.Body)))
	if response.StatusCode != http.StatusOK {
		t.Fatalf("status = %d, expected 200: %s", response.StatusCode, responseBody)
	}
	return response.Header, responseBody
}

const apiKey = "sk-ant-api-dummy"

// buildConversation returns a request body with a user message followed by callCount tool calls with long results.
func buildConversation(callCount int) string {
	messages := `{"role":"user","content":"Go."}`
	for i := range callCount {
		messages += fmt.Sprintf(`,{"role":"assistant","content":[{"type":"tool_use","id":"c%d","name":"read","input":{"path":"%[1]d.log"}}]},`+
			`{"role":"user","content":[{"type":"tool_result","tool_use_id":"c%[1]d","content":"%s"}]}`, i, strings.Repeat(fmt.Sprint("log ", i, ". "), 2000))
	}
	return `{"model":"claude-sonnet-4-6","max_tokens":9,"tools":[{"name":"read","input_schema":{"type":"object"}}],"messages":[` + messages + `]}`
}

func assertContains(t testing.TB, text string, substrings ...string) {
	t.Helper()
	for _, substring := range substrings {
		if !strings.Contains(text, substring) {
			t.Errorf("expected substring %q in:\n%.2000s", substring, text)
		}
	}
}
