package proxy

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"regexp"
	"strings"
	"testing"
	"time"
	"unicode/utf8"

	"github.com/tidwall/gjson"

	"github.com/secateur/secateur/internal/mcpserver"
	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/wire"
)

func callRecall(proxy *Proxy, url, arguments string, headers ...string) (int, string) {
	request := httptest.NewRequest(http.MethodPost, url,
		strings.NewReader(`{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"recall","arguments":`+arguments+`}}`))
	request.Header = http.Header{"Content-Type": {"application/json"}, "Accept": {"application/json, text/event-stream"}}
	for i := 0; i < len(headers); i += 2 {
		request.Header.Set(headers[i], headers[i+1])
	}
	response := httptest.NewRecorder()
	proxy.ServeHTTP(response, request)
	return response.Code, response.Body.String()
}

type roundTripFunc func(*http.Request) (*http.Response, error)

func (f roundTripFunc) RoundTrip(r *http.Request) (*http.Response, error) { return f(r) }

func TestStub_OffersRecallForEachAgentToolName(t *testing.T) {
	var sentBody string
	fixture := newProxyFixture(t, wire.Config{Mode: settings.ModeAuto}, func(options *Options) {
		options.Transport = roundTripFunc(func(outbound *http.Request) (*http.Response, error) {
			sentBody = string(check.Must(io.ReadAll(check.Must(outbound.GetBody()))))
			check.Equal(t, "upstream recall secret header", outbound.Header.Get(mcpserver.SecretHeader), "")
			return http.DefaultTransport.RoundTrip(outbound)
		})
	})
	for tool, offersRecall := range map[string]bool{
		`{"type":"function","name":"mcp__secateur__recall"}`:                                        true,
		`{"type":"function","name":"secateur_recall"}`:                                              true,
		`{"type":"function","name":"mcp_secateur_recall"}`:                                          true,
		`{"type":"namespace","name":"mcp__secateur","tools":[{"type":"function","name":"recall"}]}`: true,
		`{"type":"custom","name":"exec","description":"Has tools.mcp__secateur__recall(args)."}`:    true,
		`{"type":"function","name":"secateur__recall"}`:                                             true,
		`{"type":"function","name":"tool_call"}`:                                                    true,
		`{"type":"function","name":"recall"}`:                                                       false,
	} {
		body := strings.Replace(buildRequestBody(wire.FormatOpenAIResponses, "", buildHistory(wire.FormatOpenAIResponses, 24)), `"tools":[`, `"tools":[`+tool+",", 1)
		for range 2 {
			fixture.post("/t/acme"+responsesPath, body, "X-Secateur-Session", wire.ComputeDigest([]byte(tool)).String(), mcpserver.SecretHeader, "ours")
			fixture.proxy.Wait()
			fixture.advanceClock(48 * time.Hour)
		}
		stub := regexp.MustCompile(`\[Removed \d+ chars of old output from read(; recall\(\\"(\w+)\\"\))?\]"`).FindStringSubmatch(sentBody)
		if stub == nil || (stub[2] != "") != offersRecall {
			t.Fatalf("tool %s: stub = %q, expected a stub with offersRecall = %t", tool, stub, offersRecall)
		}
		for path, canRecall := range map[string]bool{"/mcp": offersRecall, "/t/acme/mcp": offersRecall, "/t/other/mcp": false} {
			_, responseBody := callRecall(fixture.proxy, "http://localhost"+path, fmt.Sprintf(`{"id":%q}`, stub[2]))
			check.Equal(t, path, strings.Contains(responseBody, quoteJSON(buildToolOutput(0))), canRecall)
		}
		check.Equal(t, "log lines with the handle", offersRecall && fixture.log.countOccurrences(stub[2]) > 0, false)
	}
}

func TestMCP_PageBytesSplitsAResultWithoutLoss(t *testing.T) {
	fixture := newProxyFixture(t, wire.Config{Mode: settings.ModeAuto})
	body := strings.Replace(buildRequestBody(wire.FormatOpenAIResponses, "", buildHistory(wire.FormatOpenAIResponses, 1)), `"arguments":"{}"`, `"arguments":"{\"path\":\"a.log\"}"`, 1)
	fixture.post(responsesPath, body, "X-Secateur-Session", "paged", mcpserver.SecretHeader, "ours")
	fixture.proxy.Wait()
	const pageBytes = 1001
	var recalledText string
	for len(recalledText) < len(buildToolOutput(0)) {
		arguments := fmt.Sprintf(`{"query":"a.log","offset":%d}`, utf8.RuneCountInString(recalledText))
		_, responseBody := callRecall(fixture.proxy, fmt.Sprint("http://localhost/mcp?pageBytes=", pageBytes), arguments, mcpserver.SecretHeader, "ours")
		page := gjson.Get(responseBody, "result.content.0.text").Str
		if recalledText += page; page == "" || len(page) > pageBytes || !strings.HasPrefix(buildToolOutput(0), recalledText) {
			t.Fatalf("expected the next page of at most %d bytes, got %.300s", pageBytes, responseBody)
		}
		if hasMorePages := len(recalledText) < len(buildToolOutput(0)); hasMorePages != strings.Contains(responseBody, fmt.Sprintf(`offset\": %d.`, utf8.RuneCountInString(recalledText))) {
			t.Fatalf("after %d bytes: response = %s, expected the next offset only if more pages remain", len(recalledText), responseBody)
		}
	}
	status, _ := callRecall(fixture.proxy, "http://localhost/mcp?pageBytes=12k", `{"query":"a.log"}`)
	check.Equal(t, "status for an invalid pageBytes", status, http.StatusBadRequest)
}

func TestRecall_SearchExcludesWebPageRequests(t *testing.T) {
	fixture := newProxyFixture(t, wire.Config{Mode: settings.ModeAuto}, func(options *Options) { options.RecallSecret = "ours" })
	const body = `{"model":"claude-sonnet-4-6","max_tokens":9,"tools":[{"name":"read","input_schema":{"type":"object"}}],"messages":[{"role":"user","content":"Go."},` +
		`{"role":"assistant","content":[{"type":"tool_use","id":"c","name":"read","input":{"path":"notes.md"}}]},` +
		`{"role":"user","content":[{"type":"tool_result","tool_use_id":"c","content":"the notes"}]}]}`
	for _, headers := range [][]string{{"Origin", "https://page.example"}, nil} {
		fixture.post("/v1/messages", body, headers...)
		fixture.proxy.Wait()
		_, responseBody := callRecall(fixture.proxy, "http://localhost/mcp", `{"query":"notes.md"}`, mcpserver.SecretHeader, "ours")
		check.Equal(t, fmt.Sprint("found after a request with ", headers), strings.Contains(responseBody, "the notes"), headers == nil)
	}
}

func TestMCP_RejectsUntrustedHostsAndOrigins(t *testing.T) {
	remoteAccess := mcpserver.Access{AllowsAnyIP: true, Hosts: []string{"proxy.example"}}
	for _, testCase := range []struct {
		access       mcpserver.Access
		host, origin string
		status       int
	}{
		{host: "127.0.0.1:8787", status: 200},
		{host: "[::1]:8787", origin: "http://[::1]:8787", status: 200},
		{host: "page.example:8787", status: 403},
		{host: "192.0.2.1", status: 403},
		{host: "localhost:8787", origin: "http://localhost:3000", status: 403},
		{host: "localhost:8787", origin: "null", status: 403},
		{access: mcpserver.Access{IsDisabled: true}, host: "localhost", status: 404},
		{access: remoteAccess, host: "192.0.2.1", status: 200},
		{access: remoteAccess, host: "proxy.example:443", status: 200},
		{access: remoteAccess, host: "page.example", status: 403},
	} {
		var headers []string
		if testCase.origin != "" {
			headers = []string{"Origin", testCase.origin}
		}
		status, _ := callRecall(check.Must(New(Options{MCP: testCase.access})), "http://"+testCase.host+"/mcp", `{"id":"x"}`, headers...)
		check.Equal(t, fmt.Sprint(testCase), status, testCase.status)
	}
}
