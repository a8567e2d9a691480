// Package httpauth provides TLS, token authentication and Host checks for the proxy and the dashboard. An
// Authenticator, opened from Files, maps a token to a Caller. A HostAllowlist prevents DNS rebinding.
package httpauth

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"strings"
	"sync/atomic"

	"github.com/secateur/secateur/internal/usageerr"
)

// TokenHeader carries a caller's token.
const TokenHeader = "X-Secateur-Token"

// Caller is the identity that a token authenticates. The zero value has no access.
type Caller struct {
	// Tenant is empty for an operator.
	Tenant   string
	Operator bool
}

// CanAccess reports whether the caller may access the sessions, results and statistics of tenant. Only operators may
// access data without a tenant.
func (c Caller) CanAccess(tenant string) bool {
	return c.Operator || tenant != "" && tenant == c.Tenant
}

// Files holds the paths of the TLS certificate, its key and the token file.
type Files struct {
	Cert, Key, Tokens string
}

// Authenticator holds the TLS certificate and the token hashes, which Reload replaces atomically. It is safe for
// concurrent use. An Authenticator that is nil or has no token file treats every caller as an operator.
type Authenticator struct {
	files         Files
	certificate   atomic.Pointer[tls.Certificate]
	callersByHash atomic.Pointer[tokenTable]
}

// Open returns an Authenticator that has loaded the files.
func (f *Files) Open() (*Authenticator, error) {
	if (f.Cert == "") != (f.Key == "") {
		return nil, usageerr.Errorf("--tls-cert and --tls-key must be set together")
	}
	authenticator := &Authenticator{files: *f}
	if err := authenticator.Reload(); err != nil {
		return nil, err
	}
	return authenticator, nil
}

// Reload reads the files again. The certificate and the tokens load independently, so that an invalid certificate does
// not delay a revocation. A file that fails to load leaves its previous value in effect.
func (a *Authenticator) Reload() error {
	var errs []error
	if a.hasTLS() {
		if certificate, err := tls.LoadX509KeyPair(a.files.Cert, a.files.Key); err != nil {
			errs = append(errs, fmt.Errorf("load --tls-cert %s with --tls-key %s: %w", a.files.Cert, a.files.Key, err))
		} else {
			a.certificate.Store(&certificate)
		}
	}
	if a.HasTokens() {
		if tokens, err := readTokens(a.files.Tokens); err != nil {
			errs = append(errs, err)
		} else {
			a.callersByHash.Store(&tokens)
		}
	}
	return errors.Join(errs...)
}

func (a *Authenticator) hasTLS() bool { return a != nil && a.files.Cert != "" }

// HasTokens reports whether callers need a token.
func (a *Authenticator) HasTokens() bool { return a != nil && a.files.Tokens != "" }

// Scheme returns "https" if a certificate is configured, and "http" otherwise.
func (a *Authenticator) Scheme() string {
	if a.hasTLS() {
		return "https"
	}
	return "http"
}

// WrapListener adds TLS to listener if a certificate is configured. It negotiates only HTTP/1.1.
func (a *Authenticator) WrapListener(listener net.Listener) net.Listener {
	if !a.hasTLS() {
		return listener
	}
	return tls.NewListener(listener, &tls.Config{
		MinVersion: tls.VersionTLS12, NextProtos: []string{"http/1.1"},
		GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return a.certificate.Load(), nil },
	})
}

// DescribeExposure returns a warning if address is not loopback and tokens or TLS are missing, and "" otherwise.
func (a *Authenticator) DescribeExposure(address net.IP) string {
	switch {
	case address.IsLoopback():
	case !a.HasTokens():
		return "listening on a non-loopback address without authentication; set --tokens, or use an authenticating reverse proxy"
	case !a.hasTLS():
		return "listening on a non-loopback address without TLS, so tokens are sent in plaintext; set --tls-cert and --tls-key, or use a reverse proxy that terminates TLS"
	}
	return ""
}

// Authenticate returns the caller that token identifies.
func (a *Authenticator) Authenticate(token string) (caller Caller, isValid bool) {
	if !a.HasTokens() {
		return Caller{Operator: true}, true
	}
	if token = strings.TrimSpace(token); token == "" {
		return Caller{}, false
	}
	// The lookup need not be constant-time: its timing reveals only information about the hash, not the token.
	caller, isValid = (*a.callersByHash.Load())[hashToken(token)]
	return caller, isValid
}

type callerKey struct{}

// CallerFromContext returns the caller that RequireBasicAuth stored in ctx, or else the zero Caller, which has no
// access.
func CallerFromContext(ctx context.Context) Caller {
	caller, _ := ctx.Value(callerKey{}).(Caller)
	return caller
}

// RequireBasicAuth is middleware that authenticates browser requests. It takes the token from TokenHeader, the Basic
// auth password or the Basic auth user name. next retrieves the caller with CallerFromContext.
func (a *Authenticator) RequireBasicAuth(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		user, password, _ := r.BasicAuth()
		for _, token := range [...]string{r.Header.Get(TokenHeader), password, user} {
			if caller, isValid := a.Authenticate(token); isValid {
				next.ServeHTTP(w, r.WithContext(context.WithValue(r.Context(), callerKey{}, caller)))
				return
			}
		}
		w.Header().Set("WWW-Authenticate", `Basic realm="Secateur", charset="UTF-8"`)
		http.Error(w, "Log in with any user name, and a token from `secateur token` as the password.", http.StatusUnauthorized)
	})
}
