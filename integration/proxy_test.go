package integration

import (
	"io"
	"io/fs"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/secateur/secateur/internal/bootstrap"
	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/testkit/testenv"
	"github.com/secateur/secateur/internal/testkit/testpool"
	"github.com/secateur/secateur/internal/wire"
)

func buildProxyArgs(upstreamURL string, extraArgs ...string) []string {
	return append([]string{
		"proxy", "--listen", "127.0.0.1:0", "--nats-listen", "127.0.0.1:0", "--anthropic-url", upstreamURL, "--openai-url", upstreamURL,
		"--context-window", "40000", "--deadline", "20s",
	}, extraArgs...)
}

func startProxy(t *testing.T, upstreamURL string, args ...string) (*testenv.Process, string) {
	t.Helper()
	process := testenv.Start(t, "secateur", buildProxyArgs(upstreamURL, args...)...)
	return process, process.WaitForLog(`proxy listening on (http://[\d.:]+)`)[1]
}

func mustFetchPage(t *testing.T, url string) string {
	t.Helper()
	response, err := http.Get(url)
	if err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close()
	page, err := io.ReadAll(response.Body)
	if err != nil || response.StatusCode != http.StatusOK {
		t.Fatalf("GET %s: status = %d, read error = %v; expected 200", url, response.StatusCode, err)
	}
	return string(page)
}

func TestProxy_EmbeddedPoolServesAndStoresNoAPIKey(t *testing.T) {
	const apiKey = "sk-never-to-be-kept"
	fixture, dir := newCaptureFixture(t), t.TempDir()
	process, url := startProxy(t, fixture.proxiedURL, "--data-dir", dir, "--metrics-listen", "127.0.0.1:0", "--log-level", "debug")
	request := fixture.newReplay(t, "openclaw-chat").requests[3]
	request.Headers["authorization"] = "Bearer " + apiKey
	for _, expectedReason := range []string{"no-clock", "warm"} {
		if reason, exchange := fixture.sendRequest(t, url, fixture.proxiedProvider, request); reason != expectedReason || exchange.Header.Get("Authorization") != "Bearer "+apiKey {
			t.Errorf("reason = %s, expected %s and a forwarded Authorization header; headers = %v", reason, expectedReason, exchange.Header)
		}
	}

	natsURL := process.WaitForLog(`nats://[\d.:]+`)[0]
	if _, stderr, exitCode := testenv.Run(t, "secateur", "session", "--nats-url", natsURL, "ec8d6716-58be-4ee0-9164-98149397ac1a"); exitCode != 0 {
		t.Errorf("secateur session failed on the proxy's embedded pool: %s", stderr)
	}
	metricsURL := process.WaitForLog(`serving metrics on (http://[\d.:]+)`)[1]
	mustFetchPage(t, metricsURL+"/readyz")
	page := mustFetchPage(t, metricsURL+"/metrics")
	if !strings.Contains(page, `secateur_proxy_requests_total{reason="warm"} 1`) || strings.Contains(page, "proxy_cache_read_tokens_total 0") {
		t.Errorf("expected one warm request and nonzero cache read tokens in the metrics:\n%s", page)
	}

	if exitCode := process.Stop(); exitCode != 0 || strings.Contains(process.Stderr(), apiKey) {
		t.Errorf("proxy exit code = %d, expected 0 and no API key in the log:\n%s", exitCode, process.Stderr())
	}
	if expectedStdout := "export ANTHROPIC_BASE_URL=" + url + "\nexport OPENAI_BASE_URL=" + url + "/v1\n"; process.Stdout() != expectedStdout {
		t.Errorf("proxy stdout = %q, expected %q", process.Stdout(), expectedStdout)
	}
	err := filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		fileContent, err := os.ReadFile(path)
		if strings.Contains(string(fileContent), apiKey) {
			t.Errorf("file %s contains the API key", path)
		}
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
}

func TestProxy_RemotePoolDeterminesReason(t *testing.T) {
	fixture := newCaptureFixture(t)
	remotePool := testpool.Start(t, bootstrap.Options{Defaults: settings.Defaults{Config: wire.Config{Mode: settings.ModeOff}}})
	configPath := filepath.Join(t.TempDir(), "config.json5")
	if err := os.WriteFile(configPath, []byte(`{mode: "cache-ttl"}`), 0o600); err != nil {
		t.Fatal(err)
	}
	closedListener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	_ = closedListener.Close()
	request := fixture.newReplay(t, "pi-anthropic").requests[3]
	for _, testCase := range []struct{ natsURL, configPath, expectedReason string }{
		{remotePool.URL(), configPath, "no-clock"}, {remotePool.URL(), "", "off"}, {closedListener.Addr().String(), "", "degraded"},
	} {
		process, url := startProxy(t, fixture.proxiedURL, "--nats-url", testCase.natsURL, "--config", testCase.configPath, "--store-bodies=false")
		process.WaitForLog("--store-bodies has no effect with --nats-url")
		if reason, _ := fixture.sendRequest(t, url, fixture.proxiedProvider, request); reason != testCase.expectedReason {
			t.Errorf("reason = %s, expected %s", reason, testCase.expectedReason)
		}
		process.Stop()
	}
}

func TestProxy_RejectsInvalidFlags(t *testing.T) {
	fixture := newCaptureFixture(t)
	for flag, value := range map[string]string{
		"--openai-url": "localhost", "--anthropic-url": strings.Replace(fixture.proxiedURL, "//", "//me:hunter2@", 1), "--context-window": "-1",
		"--body-budget": "0", "--body-timeout": "0s", "--drain-delay": "-1s", "--drain-timeout": "-1s",
	} {
		_, stderr, exitCode := testenv.Run(t, "secateur", buildProxyArgs(fixture.proxiedURL, "--data-dir", t.TempDir(), flag, value)...)
		if exitCode != 2 || !strings.Contains(stderr, flag) || strings.Contains(stderr, "hunter2") {
			t.Errorf("%s: exit code = %d, expected 2 and an error with the flag name and no password: %s", flag, exitCode, stderr)
		}
	}
}
