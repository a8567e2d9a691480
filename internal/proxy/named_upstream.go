package proxy

import (
	"errors"
	"fmt"
	"maps"
	"net/http"
	"regexp"
	"slices"
	"strings"

	"github.com/secateur/secateur/internal/gateway/provider"
)

const upstreamPrefix = "/u/"

var (
	upstreamNamePattern = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$`)
	// swappedPrefixPattern matches a path whose upstream prefix precedes its tenant prefix.
	swappedPrefixPattern = regexp.MustCompile(`^(/u/[^/]+)(/t/[^/]+)`)

	failureUnknownUpstream = provider.Failure{Status: http.StatusNotFound, Code: "unknown_upstream"}
)

// AddUpstream parses and adds a NAME=URL setting. Its errors never quote the URL, which may contain a password.
func (o *Options) AddUpstream(setting string) error {
	name, baseURL, found := strings.Cut(setting, "=")
	if !found || !upstreamNamePattern.MatchString(name) {
		return errors.New("must be NAME=URL, with a name of up to 64 letters, digits, dots, dashes and underscores")
	}
	if _, isDuplicate := o.Upstreams[name]; isDuplicate {
		return fmt.Errorf("%s is given twice", name)
	}
	if _, err := ParseUpstream(baseURL); err != nil {
		return fmt.Errorf("%s: the URL %w", name, err)
	}
	if o.Upstreams == nil {
		o.Upstreams = map[string]string{}
	}
	o.Upstreams[name] = baseURL
	return nil
}

// normalizePrefixOrder rewrites /u/NAME/t/NAME to /t/NAME/u/NAME, so that later steps, including authorization, handle
// only one order.
func normalizePrefixOrder(r *http.Request) *http.Request {
	path := r.URL.EscapedPath()
	if !strings.HasPrefix(path, upstreamPrefix) {
		return r
	}
	normalizedRequest := r.Clone(r.Context())
	normalizedRequest.URL.RawPath = swappedPrefixPattern.ReplaceAllString(path, "$2$1")
	normalizedRequest.URL.Path = unescapePath(normalizedRequest.URL.RawPath)
	return normalizedRequest
}

// cutUpstream splits /u/NAME from an escaped path.
func cutUpstream(path string) (name, remainder string, found bool) {
	afterPrefix, found := strings.CutPrefix(path, upstreamPrefix)
	if !found {
		return "", path, false
	}
	name, remainder, _ = strings.Cut(afterPrefix, "/")
	return name, "/" + remainder, true
}

func (p *Proxy) newUnknownUpstreamError() error {
	if len(p.options.Upstreams) == 0 {
		return errors.New("unknown upstream under /u/: none is configured; start the proxy with --upstream NAME=URL")
	}
	return fmt.Errorf("unknown upstream under /u/; the configured names are %s", strings.Join(slices.Sorted(maps.Keys(p.options.Upstreams)), ", "))
}

// hasDotDotSegment reports whether a server could interpret escapedPath as a traversal out of its base path.
func hasDotDotSegment(escapedPath string) bool {
	return slices.Contains(strings.FieldsFunc(unescapePath(escapedPath), func(char rune) bool { return char == '/' || char == '\\' || char == ';' }), "..")
}
