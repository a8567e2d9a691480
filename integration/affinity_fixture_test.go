//go:build unix

package integration

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/rs/zerolog"

	"github.com/secateur/secateur/internal/natsserver"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/fakeprovider"
	"github.com/secateur/secateur/internal/testkit/testenv"
)

// affinityFixture runs a NATS server, worker processes, two proxies, and agents that alternate between the proxies.
type affinityFixture struct {
	t         *testing.T
	url       string
	hasRoles  bool
	workers   []*testenv.Process
	proxyURLs []string
	agents    []*affinityAgent
}

type affinityAgent struct {
	messages             []string
	degradedCountByProxy [2]int
}

// startAffinityFixture starts a server and workerCount workers. If rolesConfig is not empty, the server uses it as the
// configuration of its users and permissions.
func startAffinityFixture(t *testing.T, rolesConfig string, workerCount int) *affinityFixture {
	t.Helper()
	options := natsserver.Options{Listen: "127.0.0.1:0", DataDir: t.TempDir(), Log: zerolog.Nop()}
	if rolesConfig != "" {
		options.ConfigFile = filepath.Join(t.TempDir(), "roles.conf")
		rolesConfig = regexp.MustCompile(`\$NATS_\w+_PASSWORD`).ReplaceAllString(rolesConfig, "trial")
		check.NoError(t, os.WriteFile(options.ConfigFile, []byte(rolesConfig), 0o600))
	}
	server, err := natsserver.Start(options)
	check.NoError(t, err)
	t.Cleanup(func() { check.NoError(t, server.Close()) })
	fixture := &affinityFixture{t: t, url: server.URL(), hasRoles: rolesConfig != ""}
	if fixture.hasRoles {
		testenv.RunSecateur(t, append([]string{"init"}, fixture.buildConnectionArgs("admin")...)...)
	}
	for range workerCount {
		fixture.addWorker()
	}
	return fixture
}

func (f *affinityFixture) buildConnectionArgs(role string) []string {
	if !f.hasRoles {
		return []string{"--nats-url", f.url}
	}
	return []string{"--nats-url", f.url, "--nats-user", role, "--nats-password", "trial", "--nats-inbox-prefix", "_INBOX_" + role}
}

func (f *affinityFixture) addWorker() {
	worker, _ := testenv.StartWorker(f.t, append(f.buildConnectionArgs("worker"), "--metrics-listen", "127.0.0.1:0")...)
	f.workers = append(f.workers, worker)
}

// detachWorker removes the oldest worker from the fixture and returns that worker, which keeps running.
func (f *affinityFixture) detachWorker() *testenv.Process {
	worker := f.workers[0]
	f.workers = f.workers[1:]
	return worker
}

func (f *affinityFixture) startProxiesAndAgents(sessionCount int, deadline string) {
	provider := httptest.NewServer(new(fakeprovider.Provider))
	f.t.Cleanup(provider.Close)
	for range 2 {
		proxy, url := startProxy(f.t, provider.URL, append(f.buildConnectionArgs("gateway"), "--deadline", deadline)...)
		f.t.Cleanup(func() {
			if logOutput := proxy.Stderr(); f.t.Failed() {
				f.t.Logf("tail of the proxy log:\n%s", logOutput[max(0, len(logOutput)-2000):])
			}
		})
		f.proxyURLs = append(f.proxyURLs, url)
	}
	for range sessionCount {
		f.agents = append(f.agents, &affinityAgent{})
	}
}

// sendTurn sends one model request for the agent at sessionIndex and counts a degraded response.
func (f *affinityFixture) sendTurn(sessionIndex int) error {
	agent := f.agents[sessionIndex]
	proxyIndex := (sessionIndex + len(agent.messages)/2) % len(f.proxyURLs)
	agent.messages = append(agent.messages, fmt.Sprintf(`{"role":"user","content":"step %d of task %d"}`, len(agent.messages), sessionIndex))
	body := fmt.Sprintf(`{"model":"claude-sonnet-4-6","max_tokens":64,"tools":[{"name":"read","input_schema":{"type":"object"}}],"messages":[%s]}`, strings.Join(agent.messages, ","))
	agent.messages = append(agent.messages, `{"role":"assistant","content":"Done."}`)
	request := check.Must(http.NewRequest(http.MethodPost, f.proxyURLs[proxyIndex]+string(fakeprovider.Messages), strings.NewReader(body)))
	request.Header = http.Header{
		"Content-Type": {"application/json"}, "Anthropic-Version": {"2023-06-01"}, "X-Api-Key": {"trial"}, "X-Secateur-Session": {fmt.Sprint("agent-", sessionIndex)},
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if responseBody, err := io.ReadAll(response.Body); err != nil || response.StatusCode != http.StatusOK {
		return fmt.Errorf("model request: status = %d, expected 200; read error = %w; body = %s", response.StatusCode, err, responseBody)
	}
	if response.Header.Get("X-Secateur-Reason") == "degraded" {
		agent.degradedCountByProxy[proxyIndex]++
	}
	return nil
}

func (f *affinityFixture) countDegraded() (totalCount, maxPerSessionAndProxy int) {
	for _, agent := range f.agents {
		totalCount += agent.degradedCountByProxy[0] + agent.degradedCountByProxy[1]
		maxPerSessionAndProxy = max(maxPerSessionAndProxy, agent.degradedCountByProxy[0], agent.degradedCountByProxy[1])
	}
	return totalCount, maxPerSessionAndProxy
}

// sumMetric returns the sum of the worker metric series that start with seriesPrefix. Without a workers argument, the
// sum covers all of the fixture's workers.
func (f *affinityFixture) sumMetric(seriesPrefix string, workers ...*testenv.Process) (total int) {
	f.t.Helper()
	if workers == nil {
		workers = f.workers
	}
	for _, worker := range workers {
		page := mustFetchPage(f.t, worker.WaitForLog(`metrics on (http://[^\s"]+)`)[1])
		for line := range bytes.Lines([]byte(page)) {
			if fields := strings.Fields(string(line)); strings.HasPrefix(fields[0], "secateur_worker_"+seriesPrefix) {
				total += int(check.Must(strconv.ParseFloat(fields[len(fields)-1], 64)))
			}
		}
	}
	return total
}

func (f *affinityFixture) waitForMemberList() {
	f.t.Helper()
	testenv.WaitUntil(f.t, "every worker has the complete member list", func() bool { return f.sumMetric("pool_workers") == len(f.workers)*len(f.workers) })
}

func (f *affinityFixture) waitUntilCachedOnce() {
	f.t.Helper()
	testenv.WaitUntil(f.t, "each session is cached once", func() bool { return f.sumMetric("cached_sessions") == len(f.agents) })
}
