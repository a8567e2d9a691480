package httpauth

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/wire"
)

func TestAuthenticate_ReturnsCallerOfIssuedToken(t *testing.T) {
	path := filepath.Join(t.TempDir(), "tokens")
	callers := []Caller{{Tenant: "acme"}, {Tenant: "operator"}, {Tenant: "a b#<script>/%é"}, {Operator: true}}
	var issuedTokens []string
	for _, caller := range callers {
		issuedTokens = append(issuedTokens, check.Must(IssueToken(path, caller)))
	}
	text := string(check.Must(os.ReadFile(path)))
	check.Equal(t, "token file contains a plaintext token", strings.Contains(text, tokenPrefix), false)
	for name, fileText := range map[string]string{
		"as written": text, "BOM and CRLF": "\ufeff" + strings.ReplaceAll(text, "\n", "\r\n"), "no trailing newline": strings.TrimSpace(text),
	} {
		check.NoError(t, os.WriteFile(path, []byte(fileText), 0o600))
		appendedToken := check.Must(IssueToken(path, Caller{Tenant: "late"}))
		authenticator := check.Must((&Files{Tokens: path}).Open())
		for i, token := range append(issuedTokens, appendedToken) {
			caller, isValid := authenticator.Authenticate(token)
			check.Equal(t, name, caller, append(callers, Caller{Tenant: "late"})[i])
			check.Equal(t, name, isValid, true)
		}
		for _, invalidToken := range []string{"", issuedTokens[0][:20], fmt.Sprintf("%s%x", hashPrefix, hashToken(issuedTokens[0]))} {
			_, isValid := authenticator.Authenticate(invalidToken)
			check.Equal(t, "token is valid: "+invalidToken, isValid, false)
		}
	}
}

func TestReload_InvalidFileKeepsTokens(t *testing.T) {
	path := filepath.Join(t.TempDir(), "tokens")
	token := check.Must(IssueToken(path, Caller{Tenant: "acme"}))
	authenticator, hashField := check.Must((&Files{Tokens: path}).Open()), fmt.Sprintf("%s%x", hashPrefix, hashToken(token))
	for text, expected := range map[string]string{
		token + " tenant acme":                                "line 1: got a plaintext token",
		"\n" + hashField:                                      "line 2: invalid fields after the hash",
		hashField + " tenant a b":                             "%20 for a space",
		hashField + " tenant 100%":                            "%25",
		"sha256:12 operator":                                  "64 hex digits",
		hashField + " tenant a\n" + hashField + " operator\n": "line 2: duplicate token hash",
	} {
		check.NoError(t, os.WriteFile(path, []byte(text), 0o600))
		_, issueErr := IssueToken(path, Caller{Operator: true})
		for _, err := range []error{authenticator.Reload(), issueErr} {
			if err == nil || !strings.Contains(err.Error(), expected) || strings.Contains(err.Error(), token) {
				t.Errorf("error = %v, expected one that contains %q and not the token", err, expected)
			}
		}
		caller, _ := authenticator.Authenticate(token)
		check.Equal(t, "caller after the failed reload", caller, Caller{Tenant: "acme"})
	}
	check.NoError(t, os.WriteFile(path, nil, 0o600))
	check.NoError(t, authenticator.Reload())
	_, isValid := authenticator.Authenticate(token)
	check.Equal(t, "revoked token is valid", isValid, false)
}

func TestRequireBasicAuth_ChallengesOrSetsCaller(t *testing.T) {
	path := filepath.Join(t.TempDir(), "tokens")
	tenantToken, operatorToken := check.Must(IssueToken(path, Caller{Tenant: "acme"})), check.Must(IssueToken(path, Caller{Operator: true}))
	authenticator := check.Must((&Files{Tokens: path}).Open())
	for _, testCase := range []struct {
		authenticator  *Authenticator
		user, password string
		expected       string
	}{
		{authenticator, "", "", "401"},
		{authenticator, "acme", "guess", "401"},
		{authenticator, "other", tenantToken, "200 true false false"},
		{authenticator, "", operatorToken, "200 true true true"},
		{nil, "", "", "200 true true true"},
	} {
		var accessSummary string
		request, response := httptest.NewRequest(http.MethodGet, "/", nil), httptest.NewRecorder()
		request.SetBasicAuth(testCase.user, testCase.password)
		testCase.authenticator.RequireBasicAuth(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
			caller := CallerFromContext(r.Context())
			accessSummary = fmt.Sprint(" ", caller.CanAccess("acme"), caller.CanAccess("other"), caller.CanAccess(""))
		})).ServeHTTP(response, request)
		check.Equal(t, "status and tenant access", fmt.Sprint(response.Code)+accessSummary, testCase.expected)
		check.Equal(t, "has a WWW-Authenticate challenge", response.Header().Get("WWW-Authenticate") != "", testCase.expected == "401")
	}
	check.Equal(t, "unauthenticated caller can access data without a tenant", CallerFromContext(t.Context()).CanAccess(""), false)
}

func FuzzParseTokens(f *testing.F) {
	f.Add(hashPrefix + strings.Repeat("ab", 32) + " tenant a%20b # note\r\n")
	f.Fuzz(func(t *testing.T, text string) {
		callers, _ := parseTokens(text)
		for _, caller := range callers {
			if caller.Operator == (wire.ValidateTenant(caller.Tenant) == nil) {
				t.Errorf("parsed caller = %+v, expected either an operator or a valid tenant", caller)
			}
		}
	})
}
