package proxy

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"time"

	"github.com/secateur/secateur/internal/gateway/provider"
	"github.com/secateur/secateur/internal/wire"
)

// DefaultAddress is the default listen address of `secateur proxy`.
const DefaultAddress = "127.0.0.1:8787"

// Agent startup blocks on the probe, so the timeout for a remote server is short. A local server is slow only when the
// whole machine is.
const remoteProbeTimeout, localProbeTimeout = 200 * time.Millisecond, 2 * time.Second

const reasonHeader = "X-Secateur-Reason"

// probedNameHeader selects the upstream under /u/NAME that a probe queries.
const probedNameHeader = "X-Secateur-Upstream-Name"

func formatUpstreamHeader(api *provider.Provider) string { return "X-Secateur-" + api.URLFlag() }

// Probe reports whether base is the URL of a Secateur proxy, without sending a credential. A local proxy also reports
// its configured upstream for api, which is "" for the provider's default host. Probe fails if the proxy does not
// report a named upstream, because requests under that name are not intended for the default host.
func Probe(ctx context.Context, base *url.URL, api *provider.Provider) (upstream string, isProxy bool, err error) {
	_, path := wire.CutTenantPath(base.EscapedPath())
	name, _, isNamed := cutUpstream(path)
	if upstream, isProxy = sendProbe(ctx, base, api, name); isProxy && isNamed && upstream == "" {
		err = fmt.Errorf("points to a Secateur proxy that does not report the upstream URL of %s%s; set --%s", upstreamPrefix, name, api.URLFlag())
	}
	return upstream, isProxy, err
}

func sendProbe(ctx context.Context, base *url.URL, api *provider.Provider, name string) (upstream string, isProxy bool) {
	request, timeout := &http.Request{Method: http.MethodOptions, URL: base, Header: http.Header{}}, remoteProbeTimeout
	if name != "" {
		request.Header.Set(probedNameHeader, name)
	}
	isLocal := isLoopback(base.Hostname())
	if isLocal {
		// OPTIONS * addresses the server itself and reaches no application. A reverse proxy would not forward it.
		request.URL, timeout = &url.URL{Scheme: base.Scheme, Host: base.Host, Opaque: "*"}, localProbeTimeout
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	request.Close = true
	response, err := http.DefaultTransport.RoundTrip(request.WithContext(ctx))
	if err != nil {
		// An environment variable may still point to a stopped proxy, so a dial error on the default local port counts
		// as a proxy.
		_, defaultPort, _ := net.SplitHostPort(DefaultAddress)
		opErr, isOpError := errors.AsType[*net.OpError](err)
		return "", isOpError && opErr.Op == "dial" && isLocal && base.Port() == defaultPort
	}
	defer response.Body.Close()
	if isLocal {
		upstream = response.Header.Get(formatUpstreamHeader(api))
	}
	return upstream, response.Header.Get(reasonHeader) != ""
}

// serveProbe responds to OPTIONS *, which requires a server with DisableGeneralOptionsHandler. It reveals configured
// upstream URLs only to a loopback peer, and only if tokens are not in use.
func (p *Proxy) serveProbe(w http.ResponseWriter, r *http.Request) {
	w.Header().Set(reasonHeader, string(reasonOtherPath))
	peerHost, _, _ := net.SplitHostPort(r.RemoteAddr)
	canRevealURLs := isLoopback(peerHost) && !p.options.Authenticator.HasTokens()
	for _, api := range provider.ListHosts() {
		if candidate := p.upstreams[upstreamKey{r.Header.Get(probedNameHeader), api}]; candidate != nil && !candidate.isDefault && canRevealURLs {
			w.Header().Set(formatUpstreamHeader(api), candidate.baseURL.String())
		}
	}
}

func isLoopback(host string) bool { return host == "localhost" || net.ParseIP(host).IsLoopback() }
