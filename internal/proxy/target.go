package proxy

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"

	"github.com/secateur/secateur/internal/gateway/provider"
	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/wire"
)

// An upstream is a provider together with the base URL that this proxy uses for it.
type upstream struct {
	provider *provider.Provider
	// name is the NAME in /u/NAME, or "".
	name string
	// baseURL is nil if no URL is configured and the provider has no default.
	baseURL *url.URL
	// isDefault is set if the user did not configure baseURL, and so may not know that credentials are sent there.
	isDefault bool
}

// A target is the resolved destination of a request.
type target struct {
	*upstream
	// Endpoint is zero for a pass-through request.
	provider.Endpoint
	// path is the client's escaped path without the /t/NAME and /u/NAME prefixes.
	tenant, path string
	// isUnknownUpstream is set if the path names an upstream that is not configured.
	isUnknownUpstream bool
	url               *url.URL
	// settings is the tenant's configuration, and models is its model table for this provider.
	settings *tenantConfig
	models   settings.Table
}

// An upstreamKey identifies a provider at a named upstream, or at its own URL if name is "".
type upstreamKey struct {
	name string
	api  *provider.Provider
}

// FindURLOption returns a pointer to the option that holds the base URL of api.
func (o *Options) FindURLOption(api *provider.Provider) *string {
	switch api {
	case provider.Anthropic:
		return &o.AnthropicURL
	case provider.OpenAI:
		return &o.OpenAIURL
	}
	if o.otherURLs == nil {
		o.otherURLs = map[string]*string{}
	}
	o.otherURLs[api.Name] = cmp.Or(o.otherURLs[api.Name], new(string))
	return o.otherURLs[api.Name]
}

func newUpstreams(options *Options) (map[upstreamKey]*upstream, error) {
	options.otherURLs = maps.Clone(options.otherURLs)
	upstreams := map[upstreamKey]*upstream{}
	for _, api := range provider.All {
		urlsByName := map[string]string{"": *options.FindURLOption(api)}
		maps.Copy(urlsByName, options.Upstreams)
		for name, configuredURL := range urlsByName {
			entry := &upstream{provider: api, name: name, isDefault: configuredURL == ""}
			upstreams[upstreamKey{name, api}] = entry
			if entry.isDefault && api.DefaultURL == "" {
				continue
			}
			var err error
			if entry.baseURL, err = ParseUpstream(cmp.Or(configuredURL, api.DefaultURL)); err != nil {
				return nil, fmt.Errorf("the %s URL %w", cmp.Or(name, api.Title), err)
			}
			if api.MapHost != nil {
				entry.baseURL.Host = api.MapHost(entry.baseURL.Host)
			}
		}
	}
	return upstreams, nil
}

// ParseUpstream parses a provider's base URL. Its errors never quote the URL, which may contain a password.
func ParseUpstream(text string) (*url.URL, error) {
	baseURL, err := url.Parse(text)
	switch {
	case err != nil, baseURL.Scheme != "http" && baseURL.Scheme != "https", baseURL.Hostname() == "":
		return nil, errors.New("must have the form https://HOST[:PORT][/PATH]")
	case baseURL.User != nil, baseURL.RawQuery != "":
		return nil, errors.New("must not contain a user name or a query: each client sends its own")
	}
	return baseURL, nil
}

func (p *Proxy) resolveTarget(r *http.Request) target {
	var result target
	result.tenant, result.path = wire.CutTenantPath(r.URL.EscapedPath())
	name, remainder, isNamed := cutUpstream(result.path)
	if _, found := p.options.Upstreams[name]; isNamed && !found {
		result.isUnknownUpstream, name = true, ""
	}
	result.path = remainder
	api, endpoint := provider.All.FindProvider(r.Method, unescapePath(result.path), r.Header)
	result.upstream, result.Endpoint = p.upstreams[upstreamKey{name, api}], endpoint
	if result.isDefault && !slices.Contains(provider.GatewayAPIs, api) {
		// A configured Anthropic or OpenAI gateway also gets the paths of providers that have no configured URL.
		api, endpoint = provider.GatewayAPIs.FindProvider(r.Method, unescapePath(result.path), r.Header)
		if gatewayUpstream := p.upstreams[upstreamKey{name, api}]; !gatewayUpstream.isDefault {
			result.upstream, result.Endpoint = gatewayUpstream, endpoint
		}
	}
	result.settings = p.findTenantConfig(result.tenant)
	result.models = result.settings.modelsByProvider[result.provider]
	if result.baseURL == nil {
		return result
	}
	path := result.path
	if baseURL, relativePath := result.provider.ResolveLoginHost(path, r.Header); baseURL != nil && result.isDefault {
		loginUpstream := *result.upstream
		loginUpstream.baseURL = baseURL
		result.upstream, path = &loginUpstream, relativePath
	}
	path = joinPaths(result.baseURL.EscapedPath(), path)
	result.url = &url.URL{Scheme: result.baseURL.Scheme, Host: result.baseURL.Host, Path: unescapePath(path), RawPath: path, RawQuery: r.URL.RawQuery}
	return result
}

// checkRouting returns an error if r must not be sent to the target.
func (t target) checkRouting(r *http.Request) error {
	switch {
	case t.baseURL == nil:
		return fmt.Errorf("this request is for %s, which has a host in each region; start the proxy with --%s, such as %s",
			t.provider.Title, t.provider.URLFlag(), t.provider.ExampleURL)
	case t.name != "" && hasDotDotSegment(t.path):
		return errors.New(`a path under /u/ must not contain ".."`)
	case !t.isDefault:
		return nil
	}
	mismatch := t.provider.DescribeVendorMismatch(t.path, r.URL.Query(), r.Header)
	if mismatch == "" {
		return nil
	}
	return fmt.Errorf("this request has %s, so it was not forwarded to %s; start the proxy with --%s set to the base URL of the request's provider",
		mismatch, t.baseURL.Host, t.provider.URLFlag())
}

var versionSuffixPattern = regexp.MustCompile(`/v\d+((alpha|beta)\d*)?$`)

func joinPaths(root, path string) string {
	root = strings.TrimSuffix(root, "/")
	if version := versionSuffixPattern.FindString(root); version != "" {
		// The client's version segment comes from the proxy's base URL, which replaces all of root, including its
		// version.
		for _, versionPrefix := range [...]string{"/v1/", version + "/"} {
			if remainder, found := strings.CutPrefix(path, versionPrefix); found {
				return root + "/" + remainder
			}
		}
	}
	return root + path
}

// BuildDirectURL returns the base URL at which a client reaches the same server as through a proxy with this upstream.
// root is the path suffix of the proxy's base URL for that client.
func BuildDirectURL(upstream, root string) string {
	if root == "" { // The client adds the version.
		return strings.TrimSuffix(strings.TrimSuffix(upstream, "/"), "/v1")
	}
	return strings.TrimSuffix(joinPaths(upstream, root+"/"), "/")
}

func unescapePath(escapedPath string) string {
	path, _ := url.PathUnescape(escapedPath) // URL.EscapedPath returns only valid escapes.
	return path
}

func (t target) buildRoute(model string, header http.Header) *wire.Route {
	return &wire.Route{Provider: cmp.Or(t.provider.RouteName, t.provider.Name), API: t.API, Model: model, BaseURL: t.baseURL.String(), Auth: provider.ClassifyAuth(header)}
}
