package launcher

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/url"
	"slices"
	"strings"

	"github.com/secateur/secateur/internal/gateway/provider"
	"github.com/secateur/secateur/internal/proxy"
)

// A Route is one base URL of an agent.
type Route struct {
	API *provider.Provider
	// name is the environment variable or provider name under which the agent's settings store the URL.
	name string
	// pathSuffix is the path that the agent expects at the end of the provider's base URL.
	pathSuffix string
	// userBaseURL is the base URL that the user has configured, if any.
	userBaseURL setting
	// regionalURL is the provider's endpoint, for a provider whose endpoint depends on the agent's region.
	regionalURL string
	// isSigned is true if the agent signs its requests with AWS SigV4.
	isSigned bool
	// agentBaseURL is the URL that the launcher passes to the agent.
	agentBaseURL string
}

// ResolveRoutes selects the routes that go through the proxy. It sets each empty upstream in options to the user's
// configured base URL, and reports that through printNotice. signsBedrock is true if the proxy will sign Bedrock
// requests.
func (a *Agent) ResolveRoutes(ctx context.Context, options *proxy.Options, signsBedrock bool, printNotice func(string)) ([]Route, error) {
	candidates, err := a.launchConfig.listRoutes(a)
	if err != nil {
		return nil, err
	}
	routes, isResolvedByAPI := dropConflictingRoutes(candidates), map[*provider.Provider]bool{}
	for i, route := range routes {
		upstream := options.FindURLOption(route.API)
		if route.isSigned && !signsBedrock {
			return nil, errors.New("the agent signs its requests with SigV4, which prevents edits; set AWS_BEARER_TOKEN_BEDROCK or pass --bedrock-sign")
		}
		if !isResolvedByAPI[route.API] && *upstream == "" {
			if *upstream, err = route.resolveUpstream(ctx, printNotice); err != nil {
				return nil, err
			}
		}
		isResolvedByAPI[route.API] = true
		// Upstream request paths must equal those that the user's base URL would produce.
		usesUserBaseURL := *upstream == route.userBaseURL.value && route.userBaseURL.value != ""
		if usesUserBaseURL && !strings.HasSuffix(strings.TrimRight(route.userBaseURL.value, "/"), "/v1") {
			routes[i].pathSuffix = ""
		}
	}
	return routes, nil
}

// ResolveDirectRoutes returns the routes for a run without a proxy. They point the agent at the upstreams set by flags,
// because its API key and requests must not reach any other host.
func (a *Agent) ResolveDirectRoutes(lookupURLFlag func(*provider.Provider) string) (routes []Route) {
	candidates, _ := a.launchConfig.listRoutes(a) // ResolveRoutes has already reported any error.
	for _, route := range dropConflictingRoutes(candidates) {
		if upstream := lookupURLFlag(route.API); upstream != "" && upstream != route.userBaseURL.value {
			route.agentBaseURL = proxy.BuildDirectURL(upstream, route.pathSuffix)
			routes = append(routes, route)
		}
	}
	return routes
}

// dropConflictingRoutes keeps the routes whose user base URL equals that of the first route of the same API, because a
// proxy has one upstream per API.
func dropConflictingRoutes(candidates []Route) (routes []Route) {
	for _, route := range candidates {
		if !slices.ContainsFunc(routes, func(keptRoute Route) bool {
			return keptRoute.API == route.API && keptRoute.userBaseURL.value != route.userBaseURL.value
		}) {
			routes = append(routes, route)
		}
	}
	return routes
}

// resolveUpstream returns the URL to which the proxy forwards this route, or "" for the provider's default host. If the
// user's base URL is another Secateur proxy, the result is that proxy's upstream.
func (r Route) resolveUpstream(ctx context.Context, printNotice func(string)) (string, error) {
	if r.userBaseURL.value == "" {
		if r.regionalURL == "" && r.API.DefaultURL == "" {
			return "", fmt.Errorf("the agent's settings specify no region for %s; set --%s", r.API.Title, r.API.URLFlag())
		}
		return r.regionalURL, nil
	}
	baseURL, err := proxy.ParseUpstream(r.userBaseURL.value)
	if err != nil {
		return "", fmt.Errorf("the base URL in %s %w", r.userBaseURL.source, err)
	}
	if baseURL.Hostname() != parseHostname(cmp.Or(r.regionalURL, r.API.DefaultURL)) {
		switch proxyUpstream, isSecateur, err := proxy.Probe(ctx, baseURL, r.API); {
		case err != nil:
			return "", fmt.Errorf("the base URL in %s %w", r.userBaseURL.source, err)
		case isSecateur:
			printNotice(fmt.Sprintf("the base URL in %s points to a Secateur proxy, which this run replaces", r.userBaseURL.source))
			return proxyUpstream, nil
		}
	}
	printNotice(fmt.Sprintf("forwarding to %s, from %s", baseURL.Host, r.userBaseURL.source))
	return r.userBaseURL.value, nil
}

func parseHostname(validURL string) string {
	parsedURL, _ := url.Parse(validURL)
	return parsedURL.Hostname()
}
