package dashboard

import (
	"encoding/json"
	"fmt"
	"html"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/secateur/secateur/internal/bootstrap"
	"github.com/secateur/secateur/internal/descriptor"
	"github.com/secateur/secateur/internal/proxy"
	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/fakeprovider"
	"github.com/secateur/secateur/internal/testkit/testpool"
	"github.com/secateur/secateur/internal/wire"
)

const (
	sonnetModel  = "claude-sonnet-4-6"
	scriptMarkup = `<script>alert("x")</script>`
)

// fixture is a worker pool and a fake provider, which shares a simulated clock with the proxies in front of it.
type fixture struct {
	testing.TB
	pool        *testpool.Pool
	provider    *fakeprovider.Provider
	upstreamURL string
	clockMs     atomic.Int64
}

func newFixture(t testing.TB) *fixture {
	fixture := &fixture{TB: t, pool: testpool.Start(t, bootstrap.Options{})}
	fixture.provider = &fakeprovider.Provider{Now: fixture.readClock}
	server := httptest.NewServer(fixture.provider)
	t.Cleanup(server.Close)
	fixture.upstreamURL = server.URL
	return fixture
}

func (f *fixture) readClock() time.Time { return time.UnixMilli(f.clockMs.Load()) }

func (f *fixture) startDashboard(options Options) string {
	options.Conn = f.pool.Connect()
	server := check.Must(Serve(check.Must(net.Listen("tcp", "127.0.0.1:0")), options))
	f.Cleanup(func() { server.Close() })
	return server.URL
}

type gateway struct {
	*fixture
	proxy *proxy.Proxy
	url   string
}

func (f *fixture) startGateway(config wire.Config) *gateway {
	config.Mode = settings.ModeAuto
	handler := check.Must(proxy.New(proxy.Options{
		Conn: f.pool.Connect(), AnthropicURL: f.upstreamURL, Settings: settings.Defaults{Config: config}, Deadline: time.Minute, Now: f.readClock, TrustTenant: true,
	}))
	server := httptest.NewServer(handler)
	f.Cleanup(server.Close)
	return &gateway{f, handler, server.URL}
}

type toolCall struct{ tool, path, output string }

// scenario describes a session that sends one request before its tool calls and one after each call. It pauses for 70
// minutes before every eighth call.
type scenario struct {
	tenant, id, model string
	startAge          time.Duration
	calls             []toolCall
	// shouldFork adds a request that forks from the middle of the history, before the final request.
	shouldFork bool
}

func generateToolCalls(count int, seed uint64) (calls []toolCall) {
	random := rand.New(rand.NewPCG(seed, 1))
	for callIndex := range count {
		call := toolCall{"Read", fmt.Sprintf("internal/%s/%s.go", []string{"cart", "index", "auth"}[random.IntN(3)], []string{"handler", "store", "retry", "query"}[callIndex%4]), ""}
		if callIndex%3 == 2 {
			call.tool, call.path = "Bash", fmt.Sprint("go test ./internal/... -run Case", callIndex)
		}
		call.output = strings.Repeat(fmt.Sprintf("line of output %d in session %d\n", callIndex, seed), 300+random.IntN(700))
		calls = append(calls, call)
	}
	return calls
}

func quoteJSON(text string) []byte { return check.Must(json.Marshal(text)) }

func (g *gateway) runScenario(scenario scenario) {
	g.clockMs.Store(time.Now().Add(-scenario.startAge).UnixMilli())
	// Each message omits the closing brackets of its last block, so that sendRequest can append a cache breakpoint.
	history := []string{`{"role":"user","content":[{"type":"text","text":"Mend the build."`}
	g.sendRequest(&scenario, history)
	for callIndex, call := range scenario.calls {
		argumentName := map[bool]string{true: "command", false: "file_path"}[call.tool == "Bash"]
		history = append(history,
			fmt.Sprintf(`{"role":"assistant","content":[{"type":"tool_use","id":"toolu_%d","name":%s,"input":{%q:%s}`, callIndex, quoteJSON(call.tool), argumentName, quoteJSON(call.path)),
			fmt.Sprintf(`{"role":"user","content":[{"type":"tool_result","tool_use_id":"toolu_%d","content":%s`, callIndex, quoteJSON(call.output)))
		if g.clockMs.Add(20_000); callIndex%8 == 7 {
			g.clockMs.Add((70 * time.Minute).Milliseconds())
		}
		if scenario.shouldFork && callIndex == len(scenario.calls)-1 {
			g.sendRequest(&scenario, append(history[:6:6], strings.Replace(history[6], `"content":"`, `"content":"again `, 1)))
		}
		g.sendRequest(&scenario, history)
	}
}

func (g *gateway) sendRequest(scenario *scenario, history []string) {
	const breakpoint = `,"cache_control":{"type":"ephemeral"}`
	body := fmt.Sprintf(`{"model":%s,"max_tokens":9,"tools":[{"name":"Read","input_schema":{"type":"object"}},{"name":%q,"input_schema":{"type":"object"}}],`+
		`"system":[{"type":"text","text":%s%s}],"messages":[%s%s}]}]}`,
		quoteJSON(scenario.model), descriptor.RecallTool, quoteJSON(scenario.id+strings.Repeat(" Be brief and exact.", 2000)), breakpoint, strings.Join(history, "}]},"), breakpoint)
	request := check.Must(http.NewRequest(http.MethodPost, g.url+"/t/"+url.PathEscape(scenario.tenant)+"/v1/messages", strings.NewReader(body)))
	request.Header = http.Header{"X-Api-Key": {"sk-ant-api-test"}, "Anthropic-Version": {"2023-06-01"}, "X-Secateur-Session": {scenario.id}}
	if status, responseBody := doRequest(request); status != http.StatusOK {
		g.Fatalf("request status = %d, expected 200: %s", status, responseBody)
	}
	g.proxy.Wait()
}

func doRequest(request *http.Request) (int, string) {
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		panic(err)
	}
	defer response.Body.Close()
	return response.StatusCode, string(check.Must(io.ReadAll(response.Body)))
}

// fetchPage sends a GET request and returns the status and the body. headers alternates names and values.
func fetchPage(address string, headers ...string) (int, string) {
	request := check.Must(http.NewRequest(http.MethodGet, address, nil))
	for i := 0; i < len(headers); i += 2 {
		request.Header.Set(headers[i], headers[i+1])
	}
	request.Host = request.Header.Get("Host")
	return doRequest(request)
}

var hrefPattern = regexp.MustCompile(`<a [^>]*href="([^"#]+)`)

// crawlPages returns the body of every page reachable by links, by relative URL. It fails the test on a broken link.
func crawlPages(t testing.TB, baseURL string, headers ...string) map[string]string {
	bodyByPath := map[string]string{}
	for queue := []string{"./"}; len(queue) > 0; queue = queue[1:] {
		// Skips combinations of filters: they multiply the URLs and cover nothing that each single filter does not.
		if _, isVisited := bodyByPath[queue[0]]; isVisited || strings.Contains(queue[0], "&") && !strings.Contains(queue[0], "id=") {
			continue
		}
		status, body := fetchPage(baseURL+strings.TrimPrefix(queue[0], "./"), headers...)
		if bodyByPath[queue[0]] = html.UnescapeString(body); status != http.StatusOK {
			t.Errorf("GET %s: status = %d, expected 200", queue[0], status)
		}
		for _, match := range hrefPattern.FindAllStringSubmatch(body, -1) {
			queue = append(queue, html.UnescapeString(match[1]))
		}
	}
	return bodyByPath
}

func countPagesContaining(bodyByPath map[string]string, text string) (count int) {
	for _, body := range bodyByPath {
		if strings.Contains(body, text) {
			count++
		}
	}
	return count
}

func assertContains(t testing.TB, label, text string, substrings ...string) {
	t.Helper()
	for _, substring := range substrings {
		if !strings.Contains(text, substring) {
			_, content, _ := strings.Cut(text, "Experiment")
			t.Errorf("%s does not contain %q:\n%.3000s", label, substring, content)
		}
	}
}
