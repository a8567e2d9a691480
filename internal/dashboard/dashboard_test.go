package dashboard

import (
	"encoding/base64"
	"fmt"
	"html"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/secateur/secateur/internal/format"
	"github.com/secateur/secateur/internal/httpauth"
	"github.com/secateur/secateur/internal/ledger"
	"github.com/secateur/secateur/internal/recallid"
	"github.com/secateur/secateur/internal/rollup"
	"github.com/secateur/secateur/internal/store"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/testenv"
	"github.com/secateur/secateur/internal/textfmt"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/subjects"
)

func (f *fixture) openStore() *store.Store {
	return check.Must(store.Open(f.Context(), f.pool.Connect()))
}

func TestAuthorization_TenantSeesOnlyOwnSessions(t *testing.T) {
	t.Parallel()
	fixture, tokensPath := newFixture(t), filepath.Join(t.TempDir(), "tokens")
	buildAuthHeaders := func(caller httpauth.Caller) []string {
		return []string{"Authorization", "Basic " + base64.StdEncoding.EncodeToString([]byte("anyone:"+check.Must(httpauth.IssueToken(tokensPath, caller))))}
	}
	acmeHeaders, operatorHeaders := buildAuthHeaders(httpauth.Caller{Tenant: "acme"}), buildAuthHeaders(httpauth.Caller{Operator: true})
	baseURL := fixture.startDashboard(Options{ShowLevel: ShowContent, Authenticator: check.Must((&httpauth.Files{Tokens: tokensPath}).Open())})
	gateway, otherTenantCalls := fixture.startGateway(wire.Config{}), generateToolCalls(9, 2)
	otherTenantCalls[0].path = "rivals-ledger.go"
	gateway.runScenario(scenario{tenant: "acme", id: "s", model: sonnetModel, startAge: 3 * time.Hour, calls: generateToolCalls(9, 1)})
	gateway.runScenario(scenario{tenant: "rival", id: "s", model: "rivals-model", startAge: 3 * time.Hour, calls: otherTenantCalls})
	// A custom gateway may assign any session id to any tenant.
	poolStore := fixture.openStore()
	appendLedgerEntries(t, poolStore, "acme/lent", ledger.Entry{Tenant: "rival", RootSession: "acme/s"})
	appendLedgerEntries(t, poolStore, "nobodys", ledger.Entry{})

	for _, path := range append([]string{"live.js", "session?id=acme/s", "nothing"}, tabPaths...) {
		for _, invalidHeaders := range [][]string{nil, {httpauth.TokenHeader, "sct_unknown"}} {
			status, _ := fetchPage(baseURL+path, invalidHeaders...)
			check.Equal(t, "without a token: "+path, status, http.StatusUnauthorized)
		}
	}
	operatorPages, tenantPages := crawlPages(t, baseURL, operatorHeaders...), crawlPages(t, baseURL, acmeHeaders...)
	for _, text := range []string{"rival", "rivals-ledger.go", "in session 2", "acme/lent", "nobodys"} {
		check.Equal(t, text+" is visible to the operator, and to acme", [2]bool{countPagesContaining(operatorPages, text) > 0, countPagesContaining(tenantPages, text) > 0}, [2]bool{true, false})
	}
	tenantTotal := check.Must(rollup.NewReader(poolStore).Read(t.Context(), rollup.Filter{Tenant: "acme"})).ComputeTotal()
	var foreignPageCount int
	for path := range operatorPages {
		status, body := fetchPage(baseURL+strings.TrimPrefix(path, "./"), acmeHeaders...)
		switch {
		case strings.Contains(path, "id=") && !strings.Contains(path, "id=acme%2Fs"):
			foreignPageCount++
			check.Equal(t, path, status, http.StatusNotFound)
			assertContains(t, path, body, "No such session")
		case path == "./" || strings.HasPrefix(path, "./?tenant="):
			assertContains(t, path, body, "Billed for input<strong>"+textfmt.FormatMoney(tenantTotal.Cost), "<strong><span>"+textfmt.FormatMoney(tenantTotal.ComputeSaving()))
		case strings.Contains(path, "model=rival"):
			check.Equal(t, path+" has a session", strings.Contains(body, "session?"), false)
		}
		if _, resultID, found := strings.Cut(path, "id=rival%2Fs&result="); found {
			status, _ := fetchPage(baseURL+"result?id=acme/s&result="+resultID, acmeHeaders...)
			check.Equal(t, "status of another tenant's result under an authorized session", status, http.StatusNotFound)
		}
	}
	check.Equal(t, "foreign pages were requested", foreignPageCount > 4, true)
	for _, id := range []string{"acme/../rival/s", "*", ">", "", "rival%252Fs", "rival/s&id=acme/s", "%ff", strings.Repeat("x", 5000)} {
		status, _ := fetchPage(baseURL+"session?id="+id, acmeHeaders...)
		check.Equal(t, fmt.Sprintf("status for session id %.20s", id), status, http.StatusNotFound)
	}

	appendLedgerEntries(t, poolStore, "rival/s", ledger.Entry{Tenant: "acme"})
	sharedSessionPages := crawlPages(t, baseURL, acmeHeaders...)
	check.Equal(t, "a session of two tenants", [2]int{countPagesContaining(sharedSessionPages, "your tenant alone"), countPagesContaining(sharedSessionPages, "rivals-")}, [2]int{1, 0})
}

func TestShowLevel_LimitsContentAndRedactsHandles(t *testing.T) {
	t.Parallel()
	fixture, calls := newFixture(t), generateToolCalls(9, 1)
	// An agent may quote a handle anywhere.
	quotedHandle := new(recallid.Generator).GenerateHandle(7)
	calls[0].path, calls[0].output = "secret/ledger.go", "secret words "+quotedHandle+"\n"+calls[0].output
	calls[2].path = "grep " + quotedHandle + " log"
	for length := 2; length < 200; length++ { // finds the padding at which the shortened command ends with a handle fragment
		if command := "echo " + strings.Repeat("-", length) + quotedHandle + " and more"; strings.HasSuffix(format.TruncateTarget(command), quotedHandle[:20]+"...") {
			calls[3].tool, calls[3].path = "Bash", command
		}
	}
	assertContains(t, "the long command", calls[3].path, "echo")
	fixture.startGateway(wire.Config{}).runScenario(scenario{tenant: "acme", id: "s", model: sonnetModel, startAge: 3 * time.Hour, calls: calls})
	exchanges := fixture.provider.Exchanges()
	handleMatches := regexp.MustCompile(`recall\(\\"(\w+)`).FindAllStringSubmatch(string(exchanges[len(exchanges)-1].RawBody), -1)
	check.Equal(t, "handles were issued", len(handleMatches) > 2, true)

	for _, showLevel := range []ShowLevel{ShowSizes, ShowPaths, ShowContent} {
		baseURL := fixture.startDashboard(Options{ShowLevel: showLevel})
		bodyByPath := crawlPages(t, baseURL)
		_, searchBody := fetchPage(baseURL + buildSessionLink("acme/s", "q", "LEDGER.g"))
		check.Equal(t, showLevel.String()+": path, command, a search for a path, content",
			[...]bool{countPagesContaining(bodyByPath, "ledger.go") > 0, countPagesContaining(bodyByPath, "[handle] and more") > 0, strings.Contains(searchBody, "Round 1"), countPagesContaining(bodyByPath, "secret words") > 0},
			[...]bool{showLevel >= ShowPaths, showLevel >= ShowPaths, showLevel >= ShowPaths, showLevel == ShowContent})
		const dollarsPerToken = 3e-6
		assertContains(t, "the round", bodyByPath[buildSessionLink("acme/s")], "Its request was billed<dd>"+textfmt.FormatMoney(exchanges[8].Cost*dollarsPerToken)+",")
		for _, match := range append(handleMatches, []string{"", quotedHandle}) {
			check.Equal(t, showLevel.String()+": pages with a handle", countPagesContaining(bodyByPath, match[1][4:16]), 0)
		}
	}

	check.Must(fixture.openStore().Forget(t.Context(), check.Must(subjects.Encode("acme/s"))))
	pagesAfterForget := crawlPages(t, fixture.startDashboard(Options{ShowLevel: ShowContent}))
	assertContains(t, "a forgotten session", pagesAfterForget[buildSessionLink("acme/s")], "no longer holds", "Round 1", "Saved, estimated")
	check.Equal(t, "content after forget", countPagesContaining(pagesAfterForget, "secret"), 0)
}

func TestServer_RejectsInvalidRequests(t *testing.T) {
	t.Parallel()
	baseURL := newFixture(t).startDashboard(Options{IsPrivate: true, Hosts: []string{"pages.test"}})
	origin := baseURL[:strings.LastIndex(baseURL[:len(baseURL)-1], "/")]
	for _, testCase := range []struct {
		address        string
		headers        []string
		expectedStatus int
	}{
		{baseURL, nil, 200},
		{baseURL[:len(baseURL)-1], nil, 200},
		{baseURL, []string{"Host", "localhost:1"}, 200},
		{baseURL, []string{"Host", "PAGES.test"}, 200},
		{baseURL, []string{"Origin", origin}, 200},
		{baseURL, []string{"Sec-Fetch-Site", "cross-site", "Sec-Fetch-Dest", "document"}, 200},
		{baseURL, []string{"Host", "foreign.test"}, 403},
		{baseURL + "live.js", []string{"Host", "localhost.foreign.test"}, 403},
		{baseURL, []string{"Origin", "http://foreign.test"}, 403},
		{baseURL, []string{"Origin", "null"}, 403},
		{baseURL, []string{"Sec-Fetch-Site", "same-site", "Sec-Fetch-Dest", "iframe"}, 403},
		{origin + "/", nil, 403},
		{origin + "/sessions", nil, 403},
		{baseURL[:len(baseURL)-2] + "0/", nil, 403},
		{baseURL + "nothing", nil, 404},
		{baseURL + "?period=week", nil, 400},
		{baseURL + "sessions?page=0", nil, 400},
		{baseURL + "sessions?sort=name", nil, 400},
		{baseURL + "sessions?page=9223372036854775807", nil, 200},
	} {
		status, _ := fetchPage(testCase.address, testCase.headers...)
		check.Equal(t, fmt.Sprint(testCase.address, testCase.headers), status, testCase.expectedStatus)
	}
	status, _ := doRequest(check.Must(http.NewRequest(http.MethodPost, baseURL, nil)))
	check.Equal(t, "POST", status, http.StatusMethodNotAllowed)
}

func TestHealthPage_HasAdviceForEveryReasonAndCapability(t *testing.T) {
	t.Parallel()
	fixture := newFixture(t)
	poolStore, baseURL := fixture.openStore(), fixture.startDashboard(Options{})
	var expectedPaths []string
	for _, file := range []string{"answer.go", "capabilities.go"} {
		sourceText := string(check.Must(os.ReadFile(filepath.Join(testenv.ModuleRoot(), "internal/wire", file))))
		for _, match := range regexp.MustCompile(`(Reason|Capability) = "(.+)"`).FindAllStringSubmatch(sourceText, -1) {
			entry := ledger.Entry{Reason: wire.Reason(match[2]), DegradedCount: 100, RecoveredCount: 200, MissingUsageCount: 1, BaselineCost: 0.5}
			queryParameter := "reason"
			if match[1] == "Capability" {
				queryParameter = "lever"
				entry.Reason, entry.RoundCount, entry.DisabledCapabilities = wire.ReasonPruned, 1, []string{match[2]}
			}
			appendLedgerEntries(t, poolStore, match[2], entry)
			expectedPaths = append(expectedPaths, "sessions?"+queryParameter+"="+match[2])
		}
	}
	_, body := fetchPage(baseURL + "health")
	assertContains(t, "health", html.UnescapeString(body), append(expectedPaths, "Degraded requests<strong>2,500", "Rejections recovered<strong>5,000", "Usage missing<br>25 requests")...)
	check.Equal(t, "a reason or capability lacks advice", strings.Contains(body, unknownValueAdvice.Meaning), false)
	for _, path := range expectedPaths {
		_, listBody := fetchPage(baseURL + path)
		assertContains(t, path, listBody, ">1 session,")
	}
	_, body = fetchPage(baseURL)
	assertContains(t, "overview with a negative saving", body, `<span class="loss">-$12.50`)

	fixture.pool.RestartWorkers(2)
	testenv.WaitUntil(t, "the health page shows two workers", func() bool { _, body := fetchPage(baseURL + "health"); return strings.Contains(body, "now<strong>2<") })
	fixture.pool.RestartWorkers(0)
	testenv.WaitUntil(t, "the overview reports no workers", func() bool { _, body := fetchPage(baseURL); return strings.Contains(body, "No live worker found") })
}

func TestBuildTimeline_CoversEverySumWithBoundedBarCount(t *testing.T) {
	nowMs := time.Now().UnixMilli()
	for _, timestampMs := range []int64{nowMs, nowMs - maxHourlySpanMs, nowMs - 3*dayMs, nowMs - 60*dayMs, nowMs - 61*dayMs, 0, wire.MaxSafeInteger} {
		timeline := buildTimeline(&rollup.Ledger{Sums: []*ledger.Entry{{FirstRequestMs: timestampMs, Cost: 1}, {FirstRequestMs: nowMs, Cost: 2}}}, 0, nowMs)
		var cost float64
		for _, bucket := range timeline.Buckets {
			cost += bucket.Cost
		}
		if barCount := len(timeline.BuildSavingsBars().Columns); cost != 3 || barCount < minBars || barCount > maxBars+1 {
			t.Errorf("request at %d: got %d bars (step %s) with a total of $%g, expected %d to %d bars and $3", timestampMs, barCount, timeline.StepLabel, cost, minBars, maxBars+1)
		}
	}
}
