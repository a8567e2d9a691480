//go:build unix

package rollout

import (
	"io"
	"net"
	"net/http"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/rs/zerolog"

	"github.com/secateur/secateur/internal/natsserver"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/testenv"
)

const dashboardLogPattern = `dashboard listening on (https?://[\d.:]+/)`

// waitForPage polls pageURL until the response has expectedStatus and contains expectedText, and returns the body.
func waitForPage(t *testing.T, client *http.Client, pageURL, token string, expectedStatus int, expectedText string) (page string) {
	t.Helper()
	testenv.WaitUntil(t, pageURL+" shows "+expectedText, func() bool {
		request := check.Must(http.NewRequest(http.MethodGet, pageURL, nil))
		request.SetBasicAuth("anyone", token)
		response, err := client.Do(request)
		check.NoError(t, err)
		defer response.Body.Close()
		page = string(check.Must(io.ReadAll(response.Body)))
		return response.StatusCode == expectedStatus && strings.Contains(page, expectedText)
	})
	return page
}

func TestSupportRole_CanRunDashboardAndSavings(t *testing.T) {
	testFixture := newFixture(t, "deploy/roles.conf")
	testFixture.startWorker()
	proxyProcess, baseURL := testFixture.startProxy(testFixture.appendNATSFlags("gateway", "--trust-tenant", "--dashboard-listen", "127.0.0.1:0", "--config", testFixture.writeFile("eager.json5", `{mode: "cache-ttl", side: "client", `+eagerSettings+`}`))...)
	testFixture.waitForReason(&agent{name: "first"}, baseURL+"/t/acme", "pruned")
	testFixture.waitForReason(&agent{name: "second"}, baseURL+"/t/other", "pruned")
	testFixture.runCommand("support", 0, `"key":"acme","requests":[1-9]`, "savings", "--json")

	client, flags := testFixture.createCertificate()
	acmeToken, operatorToken := testFixture.createToken("acme"), testFixture.createToken("--operator")
	flags = append([]string{"dashboard", "--listen", "127.0.0.1:0", "--show", "content", "--tokens", filepath.Join(testFixture.dir, "tokens")}, flags...)
	dashboardProcess := testenv.Start(t, "secateur", testFixture.appendNATSFlags("support", flags...)...)
	dashboardURL := dashboardProcess.WaitForLog(dashboardLogPattern)[1]
	check.Equal(t, "scheme", dashboardURL[:6], "https:")
	waitForPage(t, client, dashboardURL, "", 401, "Log in")
	waitForPage(t, client, dashboardURL+"health", operatorToken, 200, "Workers, now<strong>1<")
	waitForPage(t, client, dashboardURL+"sessions", operatorToken, 200, "other/second")
	waitForPage(t, client, dashboardURL+"session?id=other/second", acmeToken, 404, "No such session")
	_, resultID, _ := strings.Cut(waitForPage(t, client, dashboardURL+"session?id=acme/first", acmeToken, 200, "Round 1"), "&amp;result=")
	resultID, _, _ = strings.Cut(resultID, `"`)
	waitForPage(t, client, dashboardURL+"result?id=acme/first&result="+resultID, acmeToken, 200, "first 1 first 1")
	testFixture.runCommand("admin", 0, "", "restore", "acme/first")
	waitForPage(t, client, dashboardURL+"session?id=acme/first", acmeToken, 200, "Rolled back round 1: the session was restored.")
	waitForPage(t, client, dashboardURL+"result?id=acme/first&result="+resultID, acmeToken, 200, "The model sees all of this result again.")

	testFixture.writeFile("tokens", "")
	dashboardProcess.Signal(syscall.SIGHUP)
	waitForPage(t, client, dashboardURL, acmeToken, 401, "Log in")
	check.Equal(t, "exit code", dashboardProcess.Stop(), 0)
	check.Equal(t, "the dashboard logged a permission violation", strings.Contains(dashboardProcess.Stderr(), "Violation"), false)

	waitForPage(t, http.DefaultClient, proxyProcess.WaitForLog(dashboardLogPattern)[1], "", 503, "This NATS user may not read the pool")
}

func TestProxyDashboard_SharesProxyAuthenticator(t *testing.T) {
	testFixture := newFixture(t, "")
	acmeToken := testFixture.createToken("acme")
	proxyProcess, baseURL := testFixture.startProxy("--data-dir", t.TempDir(), "--nats-listen", "127.0.0.1:0", "--dashboard-listen", "127.0.0.1:0", "--tokens", filepath.Join(testFixture.dir, "tokens"))
	dashboardURL := proxyProcess.WaitForLog(dashboardLogPattern)[1]
	waitForPage(t, http.DefaultClient, dashboardURL, "", 401, "Log in")
	sessionID := (&agent{name: "first", token: acmeToken}).sendTurn(baseURL).sessionID
	waitForPage(t, http.DefaultClient, dashboardURL, acmeToken, 200, sessionID)
	waitForPage(t, http.DefaultClient, dashboardURL+"health", acmeToken, 200, "Workers, now<strong>up<")
	testFixture.runCommand("", 2, "sizes, paths or content", "dashboard", "--show", "all")
	testFixture.runCommand("", 1, "set --listen to an unused address", "dashboard", "--listen", strings.TrimPrefix(baseURL, "http://"))
}

func TestDashboard_StartsBeforePoolIsAvailable(t *testing.T) {
	t.Parallel()
	listener := check.Must(net.Listen("tcp", "127.0.0.1:0"))
	check.NoError(t, listener.Close())
	natsURL := "nats://" + listener.Addr().String()
	dashboardURL := testenv.Start(t, "secateur", "dashboard", "--listen", "127.0.0.1:0", "--nats-url", natsURL).WaitForLog(dashboardLogPattern)[1]
	waitForPage(t, http.DefaultClient, dashboardURL, "", 503, "The pool cannot be reached")
	server := check.Must(natsserver.Start(natsserver.Options{Listen: listener.Addr().String(), DataDir: t.TempDir(), Log: zerolog.Nop()}))
	defer server.Close()
	waitForPage(t, http.DefaultClient, dashboardURL, "", 503, "has not been set up")
	testenv.RunSecateur(t, "init", "--nats-url", natsURL)
	waitForPage(t, http.DefaultClient, dashboardURL, "", 200, "No requests yet")
}
