//go:build unix

// Package rollout tests pool settings, proxy authentication and the dashboard on real processes. A fixture holds the
// NATS server and the fake provider, and an agent sends requests through a proxy.
package rollout

import (
	"cmp"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/rs/zerolog"

	"github.com/secateur/secateur/internal/natsserver"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/fakeprovider"
	"github.com/secateur/secateur/internal/testkit/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// eagerSettings opens a round whenever there is a result to trim.
const eagerSettings = `ttl: "1ms", softTrimRatio: 0, keepLastAssistants: 1, softTrim: {maxChars: 200, headChars: 20, tailChars: 20}`

// fixture is a NATS server, optionally with the users of a roles file, and a fake provider.
type fixture struct {
	t                         *testing.T
	natsURL, upstreamURL, dir string
	hasRoles                  bool
	provider                  *fakeprovider.Provider
}

func newFixture(t *testing.T, rolesPath string) *fixture {
	t.Parallel()
	testFixture := &fixture{t: t, dir: t.TempDir(), hasRoles: rolesPath != "", provider: new(fakeprovider.Provider)}
	options := natsserver.Options{Listen: "127.0.0.1:0", DataDir: t.TempDir(), Log: zerolog.Nop()}
	if testFixture.hasRoles {
		rolesConfig := string(check.Must(os.ReadFile(filepath.Join(testenv.ModuleRoot(), rolesPath))))
		options.ConfigFile = testFixture.writeFile("roles.conf", regexp.MustCompile(`\$NATS_\w+_PASSWORD`).ReplaceAllString(rolesConfig, "trial"))
	}
	server, upstream := check.Must(natsserver.Start(options)), httptest.NewServer(testFixture.provider)
	t.Cleanup(func() { upstream.Close(); check.NoError(t, server.Close()) })
	testFixture.natsURL, testFixture.upstreamURL = server.URL(), upstream.URL
	testFixture.runCommand("admin", 0, "", "init")
	return testFixture
}

func (f *fixture) writeFile(name, content string) string {
	path := filepath.Join(f.dir, name)
	check.NoError(f.t, os.WriteFile(path, []byte(content), 0o600))
	return path
}

func (f *fixture) appendNATSFlags(role string, args ...string) []string {
	if args = append(args, "--nats-url", f.natsURL); f.hasRoles {
		args = append(args, "--nats-user", role, "--nats-password", "trial", "--nats-inbox-prefix", "_INBOX_"+role)
	}
	return args
}

// runCommand runs secateur as role, and checks that it exits with expectedCode and that its stdout and stderr match
// pattern. It returns stdout.
func (f *fixture) runCommand(role string, expectedCode int, pattern string, args ...string) string {
	f.t.Helper()
	stdout, stderr, exitCode := testenv.Run(f.t, "secateur", f.appendNATSFlags(role, args...)...)
	if exitCode != expectedCode || !regexp.MustCompile("(?s)"+pattern).MatchString(stdout+stderr) {
		f.t.Errorf("role %q: secateur %v: exit code %d, expected %d and output that matches %q:\n%s%s", role, args, exitCode, expectedCode, pattern, stdout, stderr)
	}
	return stdout
}

func (f *fixture) setPoolSettings(settingsText, pattern string) {
	f.t.Helper()
	f.runCommand("admin", 0, pattern, "settings", "set", f.writeFile("pool.json5", settingsText))
}

func (f *fixture) startWorker(args ...string) *testenv.Process {
	process, _ := testenv.StartWorker(f.t, f.appendNATSFlags("worker", args...)...)
	return process
}

func (f *fixture) startProxy(args ...string) (*testenv.Process, string) {
	process := testenv.Start(f.t, "secateur", append([]string{"proxy", "--listen", "127.0.0.1:0", "--anthropic-url", f.upstreamURL, "--deadline", "20s"}, args...)...)
	return process, process.WaitForLog(`proxy listening on (https?://[\d.:]+)`)[1]
}

// agent adds one tool call per turn. name is also its API key, which identifies its requests among the provider's
// exchanges.
type agent struct {
	name, token string
	client      *http.Client
	messages    []string
}

type proxyResponse struct {
	status            int
	reason, sessionID string
}

func (a *agent) sendTurn(baseURL string) proxyResponse {
	if len(a.messages) == 0 {
		a.messages = []string{fmt.Sprintf(`{"role":"user","content":"I am %s."}`, a.name)}
	}
	callNumber := len(a.messages)
	a.messages = append(a.messages,
		fmt.Sprintf(`{"role":"assistant","content":[{"type":"tool_use","id":"call_%d","name":"read","input":{}}]}`, callNumber),
		fmt.Sprintf(`{"role":"user","content":[{"type":"tool_result","tool_use_id":"call_%d","content":"%s"}]}`, callNumber, strings.Repeat(fmt.Sprint(a.name, " ", callNumber, " "), 150)))
	body := `{"model":"claude-sonnet-4-6","max_tokens":9,"tools":[{"name":"read","input_schema":{"type":"object"}},` +
		`{"name":"mcp__secateur__recall","input_schema":{"type":"object"}}],"messages":[` + strings.Join(a.messages, ",") + `]}`
	request := check.Must(http.NewRequest(http.MethodPost, baseURL+"/v1/messages", strings.NewReader(body)))
	request.Header = http.Header{"X-Api-Key": {a.name}, "X-Secateur-Session": {a.name}, "X-Secateur-Token": {a.token}}
	response, err := cmp.Or(a.client, http.DefaultClient).Do(request)
	if err != nil {
		return proxyResponse{reason: err.Error()}
	}
	defer response.Body.Close()
	_, _ = io.Copy(io.Discard, response.Body)
	return proxyResponse{response.StatusCode, response.Header.Get("X-Secateur-Reason"), response.Header.Get("X-Secateur-Session")}
}

func (f *fixture) waitForReason(testAgent *agent, baseURL, expectedReason string) {
	f.t.Helper()
	testenv.WaitUntil(f.t, testAgent.name+" gets the reason "+expectedReason, func() bool { return testAgent.sendTurn(baseURL).reason == expectedReason })
}
