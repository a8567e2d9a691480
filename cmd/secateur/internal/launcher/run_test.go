//go:build unix

package launcher_test

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/gofrs/flock"
	"github.com/nats-io/nats.go"
	"github.com/tidwall/gjson"

	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/fakeprovider"
	"github.com/secateur/secateur/internal/testkit/testenv"
)

func (f *userFixture) buildPoolFilePath(name string) string {
	return filepath.Join(f.homeDir, "secateur", "data", "run", name)
}

func (f *userFixture) isPoolAlive() bool {
	lock := flock.New(f.buildPoolFilePath("alive.lock"))
	defer lock.Close()
	return !check.Must(lock.TryRLock())
}

func (r *runningAgent) postAndReadReason(session, body string) string {
	header, _ := r.postMessages(session, body)
	return header.Get("X-Secateur-Reason")
}

func TestRun_ForwardsSignalsAndReturnsAgentExitCode(t *testing.T) {
	t.Parallel()
	fixture := newUserFixture(t)
	run := fixture.startRun("--", "other", "--flag", "a b")
	check.Equal(t, "arguments", run.Args, []string{"--flag", "a b"})
	check.Equal(t, "OpenAI's URL", run.Env["OPENAI_BASE_URL"], run.Env["ANTHROPIC_BASE_URL"]+"/v1")
	for signal, expected := range map[syscall.Signal]int{syscall.SIGTERM: 115, syscall.SIGHUP: 101} {
		signaledRun := fixture.startRun("other")
		check.NoError(t, signaledRun.process.Process.Signal(signal))
		check.Equal(t, signal.String(), signaledRun.waitForExit(), expected)
	}
	check.Equal(t, "exit code", run.exitWithCode(7), 7)
	check.Equal(t, "pool is alive after the last run", fixture.isPoolAlive(), false)
	check.Equal(t, "exit code for a missing program", testenv.StartCommand(t, fixture.buildCommand("run", "absent")).Wait(), 127)
	check.Equal(t, "exit code for an invalid flag", testenv.StartCommand(t, fixture.buildCommand("run", "--deadline=0", "other")).Wait(), 2)
}

func TestSharedPool_OutlivesIndividualRuns(t *testing.T) {
	t.Parallel()
	fixture := newUserFixture(t)
	fixture.writeFile("short.json5", `{ttl: "1ms"}`)
	args := []string{"--anthropic-url", fixture.upstreamURL, "--context-window", "40000", "--config", "short.json5", "claude"}
	firstRun, secondRun := fixture.startRun(args...), fixture.startRun(args...)
	startupOutput := secondRun.readStderr()
	firstRun.postMessages("s", buildConversation(6))
	check.NoError(t, firstRun.process.Process.Kill())
	firstRun.waitForExit()
	testenv.WaitUntil(t, "the second run starts a round", func() bool { return secondRun.postAndReadReason("s", buildConversation(7)) == "pruned" })
	check.Equal(t, "stderr while the agent runs", secondRun.readStderr(), startupOutput)

	state := string(check.Must(os.ReadFile(fixture.buildPoolFilePath("pool.json"))))
	check.Equal(t, "permissions of the state file", check.Must(os.Stat(fixture.buildPoolFilePath("pool.json"))).Mode().Perm(), 0o600)
	if _, err := nats.Connect(gjson.Get(state, "value.address").Str); err == nil {
		t.Error("nats.Connect without the password succeeded, expected an error")
	}
	secondRun.exitWithCode(0)
	check.Equal(t, "pool is alive after the last run", fixture.isPoolAlive(), false)

	resumedRun := fixture.startRun(append([]string{"--mode", "off"}, args...)...)
	if header, _ := resumedRun.postMessages("s", buildConversation(8)); header.Get("X-Secateur-Edited-Messages") == "0" {
		t.Error("X-Secateur-Edited-Messages = 0 for the resumed session, expected its earlier edits")
	}
	resumedRun.exitWithCode(0)
	if conn, err := net.Dial("tcp", "127.0.0.1:4222"); err == nil {
		conn.Close()
		t.Skip("the default NATS port is in use")
	}
	sessionsProcess := testenv.StartCommand(t, fixture.buildCommand("sessions"))
	check.Equal(t, "exit code of sessions", sessionsProcess.Wait(), 0)
	assertContains(t, sessionsProcess.Stdout(), " s@")
	assertContains(t, sessionsProcess.Stderr(), "uses the pool of `secateur run`")
	check.Equal(t, "pool is alive after the sessions command", fixture.isPoolAlive(), false)
}

func TestRunSummary_CountsSessionWithoutIDOnce(t *testing.T) {
	t.Parallel()
	fixture := newUserFixture(t)
	run := fixture.startRun("--anthropic-url", fixture.upstreamURL, "--deadline", "1m", "claude")
	for callCount := range 3 {
		run.postMessages("", buildConversation(callCount))
	}
	run.exitWithCode(0)
	assertContains(t, run.readStderr(), "served 1 session and saved ", "over 2 requests")
}

func TestSharedPool_RestartsAfterKill(t *testing.T) {
	t.Parallel()
	fixture := newUserFixture(t)
	run := fixture.startRun("--anthropic-url", fixture.upstreamURL, "other")
	run.postMessages("s", buildConversation(1))
	logText := check.Must(os.ReadFile(filepath.Join(fixture.homeDir, "secateur", "run.log")))
	pid := check.Must(strconv.Atoi(string(regexp.MustCompile(`"pid":(\d+).*"storing `).FindSubmatch(logText)[1])))
	check.NoError(t, syscall.Kill(pid, syscall.SIGKILL))
	testenv.WaitUntil(t, "the pool process has exited", func() bool { return syscall.Kill(pid, 0) != nil })
	testenv.WaitUntil(t, "a restarted pool responds", func() bool { return run.postAndReadReason("s", buildConversation(2)) != "degraded" })
}

func TestRun_ProxyFailureRunsAgentDirectly(t *testing.T) {
	t.Parallel()
	fixture := newUserFixture(t)
	fixture.env = append(fixture.env, "ANTHROPIC_BASE_URL="+fixture.upstreamURL)
	fixture.startRun("other")
	for flag, cause := range map[string]string{
		"--store-bodies=false": "does not join", "--retention=1d": "does not join", "--data-dir=.git": "not a directory",
		"--listen=" + strings.TrimPrefix(fixture.upstreamURL, "http://"): "in use", "--config=absent.json5": "absent.json5",
	} {
		run := fixture.startRun(flag, "claude")
		assertContains(t, run.readStderr(), "directly", cause)
		assertContains(t, strings.Join(run.Args, " "), "--mcp-config=", "mcp__secateur__recall")
		check.Equal(t, flag, run.Env["ANTHROPIC_BASE_URL"], fixture.upstreamURL)
	}
	assertContains(t, fixture.startRun("--store-bodies=false", "--nats-url", fixture.upstreamURL, "other").readStderr(), "directly", "does not join")
	separateRun := fixture.startRun("--store-bodies=false", "--data-dir=apart", "other")
	assertContains(t, separateRun.readStderr(), "does not join", "kept in "+filepath.Join(fixture.homeDir, "apart"))
}

func TestRun_UserBaseURLBecomesUpstream(t *testing.T) {
	t.Parallel()
	fixture := newUserFixture(t)
	fixture.writeFile(".claude/settings.json", "\ufeff{\r\n\"env\": {\"ANTHROPIC_BASE_URL\": \""+fixture.upstreamURL+"\"}}\r\n")
	fixture.writeFile(".codex/config.toml", "model_provider = 'work'\n[model_providers.work]\nbase_url = '"+fixture.upstreamURL+"/openai'\n")
	fixture.writeFile(".config/opencode/opencode.jsonc", `{"provider": {"anthropic": {"options": {"baseURL": "{env:GATEWAY}/v1"},}}} // mine`)
	fixture.writeFile(".pi/agent/models.json", `{"providers": {"work": {"api": "anthropic-messages", "baseUrl": "`+fixture.upstreamURL+`"}}}`)
	fixture.env = append(fixture.env, "GATEWAY="+fixture.upstreamURL, "HTTPS_PROXY="+fixture.upstreamURL, `OPENCODE_CONFIG_CONTENT={"permission":"ask"}`)

	claudeRun := fixture.startRun("claude", "--settings", `{"model":"m"}`, "-p", "hi")
	baseURL := claudeRun.Env["ANTHROPIC_BASE_URL"]
	check.Equal(t, "Claude Code", claudeRun.Args[2:], []string{`--settings={"model":"m","env":{"ANTHROPIC_BASE_URL":"` + baseURL + `"}}`, "-p", "hi"})
	check.Equal(t, "NO_PROXY", claudeRun.Env["NO_PROXY"], "127.0.0.1")
	claudeRun.postMessages("s", buildConversation(1))

	codexRun := fixture.startRun("codex", "exec", "-c", "model=m", "hi")
	codexArgs := strings.Join(codexRun.Args, " ")
	assertContains(t, codexArgs, "exec -c model=m -c mcp_servers.secateur=", `env_vars=["SECATEUR_RECALL_SECRET"]`)
	if !regexp.MustCompile(`model_providers.work.base_url="http://127.0.0.1:\d+" `).MatchString(codexArgs) || strings.Contains(codexArgs, codexRun.Env["SECATEUR_RECALL_SECRET"]) {
		t.Errorf("Codex arguments = %s, expected the proxy's base URL and no recall secret", codexArgs)
	}

	config := gjson.Parse(fixture.startRun("opencode").Env["OPENCODE_CONFIG_CONTENT"])
	check.Equal(t, "permissions", config.Get("permission").Raw, `{"*":"ask","secateur_recall":"allow"}`)
	check.Equal(t, "unused provider is enabled", config.Get("provider.openai").Exists(), false)
	postMessages(t, strings.TrimSuffix(config.Get("provider.anthropic.options.baseURL").Str, "/v1"), "s", buildConversation(1))

	extension := check.Must(os.ReadFile(fixture.startRun("pi", "--provider", "work").Args[1]))
	postMessages(t, string(regexp.MustCompile(`"work", \{ baseUrl: "([^"]+)"`).FindSubmatch(extension)[1]), "s", buildConversation(1))

	fixture.env = append(fixture.env, "ANTHROPIC_BASE_URL="+baseURL)
	nestedRun := fixture.startRun("other")
	assertContains(t, nestedRun.readStderr(), "points to a Secateur proxy")
	claudeRun.exitWithCode(0)
	nestedRun.postMessages("s", buildConversation(1))
	check.Equal(t, "upstream request count", len(fixture.provider.Exchanges()), 4)
}

// Codex splits a key at every dot, and merges an override into the table from its config file, in which command and url
// are mutually exclusive.
func TestCodex_OverridesAreCompatibleWithUserSettings(t *testing.T) {
	t.Parallel()
	fixture := newUserFixture(t)
	fixture.writeFile(".codex/config.toml", "model_provider = 'llama.cpp'\n[model_providers.'llama.cpp']\nbase_url = '"+fixture.upstreamURL+"/v1'\n"+
		"[mcp_servers.secateur]\nurl = '"+fixture.upstreamURL+"/mcp'\n")
	run := fixture.startRun("codex")
	proxyURL := regexp.MustCompile(`through (\S+);`).FindStringSubmatch(run.readStderr())[1]
	assertContains(t, strings.Join(run.Args, " "), `-c model_providers={"llama.cpp"={base_url="`+proxyURL+`/v1",`,
		`-c mcp_servers.secateur={url="`+proxyURL+`/mcp",env_http_headers={X-Secateur-Recall-Secret="SECATEUR_RECALL_SECRET"},`)
	check.Equal(t, "argument count without a proxy", len(fixture.startRun("--data-dir=.git", "codex").Args), 0)
}

func TestRun_DirectFallbackUsesUpstreamFlags(t *testing.T) {
	t.Parallel()
	fixture := newUserFixture(t)
	for _, version := range []string{"", "/v1"} {
		run := fixture.startRun("--data-dir=.git", "--anthropic-url", fixture.upstreamURL+version, "--openai-url", fixture.upstreamURL+version, "other")
		assertContains(t, run.readStderr(), "directly")
		check.Equal(t, "base URLs", []string{run.Env["ANTHROPIC_BASE_URL"], run.Env["OPENAI_BASE_URL"]}, []string{fixture.upstreamURL, fixture.upstreamURL + "/v1"})
	}
}

func TestRun_PreservesNamedUpstreamOfOuterProxy(t *testing.T) {
	t.Parallel()
	fixture, otherFixture := newUserFixture(t), newUserFixture(t)
	outerProxyURL := fixture.startRun("--anthropic-url", otherFixture.upstreamURL, "--upstream", "work="+fixture.upstreamURL, "other").Env["ANTHROPIC_BASE_URL"]
	fixture.env = append(fixture.env, "ANTHROPIC_BASE_URL="+outerProxyURL+"/t/acme/u/work")
	fixture.startRun("other").postMessages("s", buildConversation(1))
	check.Equal(t, "request counts of the named upstream and the default upstream", []int{len(fixture.provider.Exchanges()), len(otherFixture.provider.Exchanges())}, []int{1, 0})

	fixture.env = append(fixture.env, "ANTHROPIC_BASE_URL="+outerProxyURL+"/u/untold")
	run := fixture.startRun("other")
	assertContains(t, run.readStderr(), "directly", "/u/untold")
	check.Equal(t, "base URL", run.Env["ANTHROPIC_BASE_URL"], outerProxyURL+"/u/untold")
}

func TestRun_LibraryLogsDoNotReachTerminal(t *testing.T) {
	t.Parallel()
	fixture := newUserFixture(t)
	connClosed := make(chan struct{})
	// net/http logs the bytes that follow a response.
	upstream := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		defer close(connClosed)
		_, _ = io.Copy(io.Discard, r.Body)
		conn, _, _ := http.NewResponseController(w).Hijack()
		defer conn.Close()
		fmt.Fprint(conn, "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n{}surplus")
		_, _ = io.Copy(io.Discard, conn)
	}))
	defer upstream.Close()
	run := fixture.startRun("--anthropic-url", upstream.URL, "other")
	startupOutput := run.readStderr()
	run.postMessages("s", buildConversation(1))
	<-connClosed
	check.Equal(t, "stderr while the agent runs", run.readStderr(), startupOutput)
	if logText := string(check.Must(os.ReadFile(filepath.Join(fixture.homeDir, "secateur", "run.log")))); strings.Contains(logText, "surplus") {
		t.Errorf("run.log contains response bytes, expected none:\n%s", logText)
	}
}

func TestRun_FailedCopyKeepsAndReportsAgentFiles(t *testing.T) {
	t.Parallel()
	fixture := newUserFixture(t)
	fixture.env = append(fixture.env, "GEMINI_API_KEY=dummy", "GOOGLE_GEMINI_BASE_URL="+fixture.upstreamURL, "TMPDIR="+t.TempDir())
	run := fixture.startRun("gemini")
	memoryPath := filepath.Join(run.Env["GEMINI_CLI_HOME"], ".gemini", "GEMINI.md")
	check.NoError(t, os.WriteFile(memoryPath, []byte("a memory"), 0o600))
	fixture.writeFile(".gemini/GEMINI.md/in the way", "")
	check.Equal(t, "exit code", run.exitWithCode(3), 3)
	assertContains(t, run.readStderr(), "GEMINI.md")
	check.Equal(t, "content of the agent's file", string(check.Must(os.ReadFile(memoryPath))), "a memory")
}

func TestRun_RecoversSessionStartedWithoutProxy(t *testing.T) {
	t.Parallel()
	fixture := newUserFixture(t)
	fixture.provider.Script = func(fakeprovider.Request) fakeprovider.Reply {
		return fakeprovider.Reply{Thinking: "Hm.", Text: "Yes."}
	}
	buildRequest := func(tool, extraMessages string) string {
		return fmt.Sprintf(`{"model":"claude-opus-5-6","max_tokens":9,"thinking":{"type":"adaptive"},"tools":[{"name":%q,"input_schema":{"type":"object"}}],`+
			`"messages":[{"role":"user","content":"Go."}%s]}`, tool, extraMessages)
	}
	_, responseBody := postMessages(t, fixture.upstreamURL, "s", buildRequest("read", ""))
	resumedBody := buildRequest("mcp__secateur__recall", `,{"role":"assistant","content":`+gjson.Get(responseBody, "content").Raw+`},{"role":"user","content":"On."}`)
	run := fixture.startRun("--anthropic-url", fixture.upstreamURL, "claude")
	header, _ := run.postMessages("s", resumedBody)
	check.Equal(t, "recovery", header.Get("X-Secateur-Recovery"), "drop-block")
	if reason := run.postAndReadReason("s", resumedBody); reason == "edits-refused" {
		t.Error("reason = edits-refused, expected rounds to remain enabled")
	}
	check.Equal(t, "upstream request count, including one rejection", len(fixture.provider.Exchanges()), 4)
}

// BenchmarkStart reports the startup latency that a run adds when it must start the pool, and the time from the start
// of the command to the first response.
func BenchmarkStart(b *testing.B) {
	fixture := newUserFixture(b)
	fixture.provider.DisableRecording = true
	setupRun := fixture.startRun("--anthropic-url", fixture.upstreamURL, "claude")
	for i := range 1000 {
		setupRun.postMessages(fmt.Sprint("s", i), buildConversation(3))
	}
	setupRun.exitWithCode(0)
	var addedLatency, responseLatency time.Duration
	for b.Loop() {
		directCommand, startTime := exec.Command(filepath.Join(fixture.homeDir, "claude")), time.Now()
		directCommand.Env = fixture.env
		directRun := fixture.startCommand(directCommand)
		addedLatency -= time.Since(startTime)
		directRun.exitWithCode(0)

		startTime = time.Now()
		run := fixture.startRun("--anthropic-url", fixture.upstreamURL, "claude")
		addedLatency += time.Since(startTime)
		if run.postAndReadReason("s0", buildConversation(3)) == "degraded" {
			b.Fatal("reason = degraded, expected the first request to wait for the pool")
		}
		responseLatency += time.Since(startTime)
		run.exitWithCode(0)
	}
	b.ReportMetric(addedLatency.Seconds()*1000/float64(b.N), "ms-added")
	b.ReportMetric(responseLatency.Seconds()*1000/float64(b.N), "ms-to-answer")
}
