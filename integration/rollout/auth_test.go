//go:build unix

package rollout

import (
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/testenv"
)

func (f *fixture) createToken(tenantOrFlag string) string {
	return strings.TrimSpace(testenv.RunSecateur(f.t, "token", tenantOrFlag, "--tokens", filepath.Join(f.dir, "tokens")))
}

// createCertificate writes a certificate and its key to files. It returns a client that trusts the certificate, and the
// TLS flags that name the files.
func (f *fixture) createCertificate() (*http.Client, []string) {
	// The server is started only to obtain its loopback certificate.
	tlsServer := httptest.NewTLSServer(nil)
	defer tlsServer.Close()
	certPEM := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: tlsServer.Certificate().Raw})
	keyPEM := pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: check.Must(x509.MarshalPKCS8PrivateKey(tlsServer.TLS.Certificates[0].PrivateKey))})
	return tlsServer.Client(), []string{"--tls-cert", f.writeFile("cert.pem", string(certPEM)), "--tls-key", f.writeFile("key.pem", string(keyPEM))}
}

func TestProxyAuth_EnforcesTokensAndTenants(t *testing.T) {
	testFixture := newFixture(t, "")
	testFixture.startWorker()
	client, tlsFlags := testFixture.createCertificate()
	acmeToken, operatorToken := testFixture.createToken("acme"), testFixture.createToken("--operator")
	proxyProcess, baseURL := testFixture.startProxy(testFixture.appendNATSFlags("", append(tlsFlags, "--trust-tenant", "--tokens", filepath.Join(testFixture.dir, "tokens"))...)...)
	check.Equal(t, "scheme", baseURL[:6], "https:")

	sendWithToken := func(token, pathPrefix, sessionID string) string {
		actual := (&agent{name: sessionID, token: token, client: client}).sendTurn(baseURL + pathPrefix)
		return strings.TrimSpace(fmt.Sprint(actual.status, " ", actual.sessionID))
	}
	var acceptedCount int
	for _, testCase := range []struct{ token, pathPrefix, sessionID, expected string }{
		{"", "/t/acme", "s", "401"},
		{"sct_unknown", "", "s", "401"},
		{acmeToken, "/t/other", "s", "403"},
		{acmeToken, "/t/acme%2F..%2Fother", "s", "403"},
		{acmeToken, "/t/acme", "s", "200 acme/s"},
		{acmeToken, "/t/%61cme", "s", "200 acme/s"},
		{acmeToken, "", "s", "200 acme/s"},
		{acmeToken, "/t/", "s", "200 acme/s"},
		{acmeToken, "", "other/s", "200 acme/other%2Fs"},
		{operatorToken, "/t/other", "s", "200 other/s"},
	} {
		check.Equal(t, testCase.pathPrefix+" "+testCase.sessionID, sendWithToken(testCase.token, testCase.pathPrefix, testCase.sessionID), testCase.expected)
		if strings.HasPrefix(testCase.expected, "200") {
			acceptedCount++
		}
	}
	check.Equal(t, "upstream request count", len(testFixture.provider.Exchanges()), acceptedCount)
	for _, exchange := range testFixture.provider.Exchanges() {
		check.Equal(t, "token headers forwarded upstream", len(exchange.Header.Values("X-Secateur-Token")), 0)
	}
	for _, testCase := range []struct {
		token, path string
		expected    int
	}{{"", "/mcp", 401}, {"", "/v1/models", 401}, {acmeToken, "/t/other/mcp", 403}, {acmeToken, "/mcp", 200}} {
		request := check.Must(http.NewRequest(http.MethodPost, baseURL+testCase.path, strings.NewReader(`{"jsonrpc":"2.0","id":1,"method":"tools/list"}`)))
		request.Header = http.Header{"X-Secateur-Token": {testCase.token}, "Content-Type": {"application/json"}, "Accept": {"application/json, text/event-stream"}}
		response, err := client.Do(request)
		check.NoError(t, err)
		check.NoError(t, response.Body.Close())
		check.Equal(t, testCase.path, response.StatusCode, testCase.expected)
	}

	testFixture.writeFile("tokens", "")
	newToken := testFixture.createToken("acme")
	proxyProcess.Signal(syscall.SIGHUP)
	proxyProcess.WaitForLog("SIGHUP: reloaded")
	check.Equal(t, "responses for the revoked and the new token", []string{sendWithToken(acmeToken, "", "s"), sendWithToken(newToken, "", "s")}, []string{"401", "200 acme/s"})
	check.Equal(t, "the log contains a token", strings.Contains(proxyProcess.Stderr(), "sct_"), false)
}

func TestRecall_HandleIsRestrictedToItsTenant(t *testing.T) {
	testFixture := newFixture(t, "")
	testFixture.startWorker()
	acmeToken, otherTenantToken, operatorToken := testFixture.createToken("acme"), testFixture.createToken("other"), testFixture.createToken("--operator")
	_, baseURL := testFixture.startProxy(testFixture.appendNATSFlags("", "--tokens", filepath.Join(testFixture.dir, "tokens"), "--context-window", "2000",
		"--config", testFixture.writeFile("proxy.json5", `{mode: "auto", guard: false, keepLastAssistants: 1}`))...)
	testFixture.waitForReason(&agent{name: "walrus", token: acmeToken}, baseURL, "pruned")
	exchanges := testFixture.provider.Exchanges()
	handleMatch := regexp.MustCompile(`recall\(\\"([^\\]+)`).FindSubmatch(exchanges[len(exchanges)-1].RawBody)
	if handleMatch == nil {
		t.Fatal("the last request contains no stub with a recall handle, expected one")
	}
	for _, testCase := range []struct{ token, path, expected string }{
		{acmeToken, "/mcp", "walrus 1 walrus"},
		{operatorToken, "/mcp", "walrus 1 walrus"},
		{otherTenantToken, "/mcp", "Unknown id"},
		{otherTenantToken, "/t//mcp", "Unknown id"},
		{otherTenantToken, "/t/acme/mcp", "another_tenant|the token is for"},
	} {
		callBody := fmt.Sprintf(`{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"recall","arguments":{"id":%q}}}`, handleMatch[1])
		request := check.Must(http.NewRequest(http.MethodPost, baseURL+testCase.path, strings.NewReader(callBody)))
		request.Header = http.Header{"X-Secateur-Token": {testCase.token}, "Content-Type": {"application/json"}, "Accept": {"application/json, text/event-stream"}}
		response, err := http.DefaultClient.Do(request)
		check.NoError(t, err)
		responseBody := check.Must(io.ReadAll(response.Body))
		check.NoError(t, response.Body.Close())
		if !regexp.MustCompile(testCase.expected).Match(responseBody) {
			t.Errorf("POST %s: body = %.300s, expected a match for %q", testCase.path, responseBody, testCase.expected)
		}
	}
}
