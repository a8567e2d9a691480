// Package dashboard serves read-only web pages on a pool's savings, health and sessions.
//
// [Serve] starts a [Server] from [Options], and [ShowLevel] limits what the pages reveal of tool results. Each HTTP
// request becomes a pageRequest, poolMonitor adds the part of the ledger that the caller may see, and a pageSpec loads
// the data for one template in web/. The script web/live.js polls the open page and patches it in place.
package dashboard

import (
	"crypto/rand"
	"crypto/subtle"
	"errors"
	"log"
	"net"
	"net/http"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/rs/zerolog"

	"github.com/secateur/secateur/internal/httpauth"
)

// DefaultAddress is the default listen address of `secateur dashboard`.
const DefaultAddress = "127.0.0.1:8790"

// Options configure a dashboard.
type Options struct {
	// Conn is the connection to the pool. It need not be connected yet.
	Conn *nats.Conn
	// Authenticator provides TLS and token checks. It may be nil.
	Authenticator *httpauth.Authenticator
	// IsPrivate serves the pages under a secret path prefix, which excludes the machine's other users. A cookie would
	// not, because browsers send cookies to every port of a host.
	IsPrivate bool
	// Hosts are the allowed Host header names, in addition to localhost and IP addresses.
	Hosts     []string
	ShowLevel ShowLevel
	// FlagPrefix is prepended to the flag names that the pages mention.
	FlagPrefix string
	Log        zerolog.Logger
}

// Server is a running dashboard.
type Server struct {
	// URL is the address of the overview page. It includes the secret prefix of a private dashboard.
	URL string
	// ServeErrors receives the error that stopped the HTTP server.
	ServeErrors <-chan error

	options       Options
	hostAllowlist httpauth.HostAllowlist
	secretPrefix  string
	pool          *poolMonitor
	httpServer    http.Server
}

// Serve starts a dashboard on listener and takes ownership of listener. It neither waits for the pool nor reads from
// it.
func Serve(listener net.Listener, options Options) (*Server, error) {
	monitor, err := newPoolMonitor(options.Conn)
	if err != nil {
		return nil, errors.Join(err, listener.Close())
	}
	address, serveErrors := *listener.Addr().(*net.TCPAddr), make(chan error, 1)
	s := &Server{ServeErrors: serveErrors, options: options, pool: monitor, hostAllowlist: httpauth.HostAllowlist{AllowsAnyIP: !address.IP.IsLoopback(), Names: options.Hosts}}
	if warning := options.Authenticator.DescribeExposure(address.IP); warning != "" {
		options.Log.Warn().Msg("the dashboard is " + warning)
	}
	if address.IP.IsUnspecified() {
		address.IP = net.IPv4(127, 0, 0, 1)
	}
	if options.IsPrivate {
		s.secretPrefix = "/" + rand.Text()
	}
	s.URL = options.Authenticator.Scheme() + "://" + address.String() + s.secretPrefix + "/"
	s.httpServer = http.Server{
		Handler: s.withSecurityChecks(options.Authenticator.RequireBasicAuth(http.HandlerFunc(s.servePage))), ErrorLog: log.New(options.Log, "", 0),
		ReadHeaderTimeout: 10 * time.Second, WriteTimeout: time.Minute, IdleTimeout: time.Minute,
	}
	go func() { serveErrors <- s.httpServer.Serve(options.Authenticator.WrapListener(listener)) }()
	return s, nil
}

// Close stops the server without waiting for requests in flight.
func (s *Server) Close() error {
	s.pool.close()
	return s.httpServer.Close()
}

const contentSecurityPolicy = "default-src 'none'; style-src 'unsafe-inline'; script-src 'self'; connect-src 'self'; img-src data:; " +
	"form-action 'self'; base-uri 'none'; frame-ancestors 'none'"

// withSecurityChecks sets the security headers, and rejects a request with an unknown Host, a foreign Origin, a wrong
// secret prefix or a method other than GET and HEAD.
func (s *Server) withSecurityChecks(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		header := w.Header()
		header.Set("Content-Security-Policy", contentSecurityPolicy)
		header.Set("Cache-Control", "no-store")
		header.Set("Referrer-Policy", "no-referrer")
		header.Set("X-Content-Type-Options", "nosniff")
		path := r.URL.Path
		switch {
		case !s.hostAllowlist.AllowsHost(r.Host):
			http.Error(w, "The dashboard rejects this Host header; allow it with --"+s.options.FlagPrefix+"host.", http.StatusForbidden)
		case httpauth.IsCrossOriginRequest(r):
			http.Error(w, "The dashboard rejects cross-origin requests.", http.StatusForbidden)
		case subtle.ConstantTimeCompare([]byte(path[:min(len(path), len(s.secretPrefix))]), []byte(s.secretPrefix)) != 1: // path lacks the secret prefix
			http.Error(w, "This dashboard is private. Open the full URL that secateur printed at startup.", http.StatusForbidden)
		case r.Method != http.MethodGet && r.Method != http.MethodHead:
			header.Set("Allow", "GET, HEAD")
			http.Error(w, "The dashboard is read-only.", http.StatusMethodNotAllowed)
		case s.secretPrefix != "" && path == s.secretPrefix:
			http.Redirect(w, r, s.secretPrefix+"/", http.StatusFound)
		default:
			next.ServeHTTP(w, r)
		}
	})
}

// extractPagePath returns the path of r without the secret prefix. All pages are at the same path depth and use
// relative links, so they work under any prefix.
func (s *Server) extractPagePath(r *http.Request) string {
	return strings.TrimPrefix(r.URL.Path, s.secretPrefix+"/")
}
