package httpauth

import (
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strings"
)

// HostAllowlist lists the Host values that a server accepts. The zero value accepts only loopback hosts, so that a web
// page cannot reach the server through DNS rebinding.
type HostAllowlist struct {
	// AllowsAnyIP accepts any IP address as the Host. DNS rebinding requires a host name.
	AllowsAnyIP bool
	// Names are additional host names of the server, without a port.
	Names []string
}

// AllowsHost reports whether host, a request's Host value, is allowed.
func (h HostAllowlist) AllowsHost(host string) bool {
	name := (&url.URL{Host: host}).Hostname()
	if address, err := netip.ParseAddr(name); err == nil && (h.AllowsAnyIP || address.IsLoopback()) {
		return true
	}
	matchesName := func(allowedName string) bool { return strings.EqualFold(allowedName, name) }
	return matchesName("localhost") || slices.ContainsFunc(h.Names, matchesName)
}

// IsCrossOriginRequest reports whether a web page of another origin made the request. Navigation by link is exempt,
// because the linking page cannot read the response.
func IsCrossOriginRequest(r *http.Request) bool {
	fetchSite := r.Header.Get("Sec-Fetch-Site")
	isNavigation := r.Method == http.MethodGet && r.Header.Get("Sec-Fetch-Dest") == "document"
	isFromOtherSite := fetchSite == "cross-site" || fetchSite == "same-site"
	return isFromOtherSite && !isNavigation ||
		slices.ContainsFunc(r.Header.Values("Origin"), func(origin string) bool { return origin != "http://"+r.Host && origin != "https://"+r.Host })
}
