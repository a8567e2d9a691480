package proxy

import (
	"fmt"
	"net/http"
	"net/url"

	"github.com/secateur/secateur/internal/gateway/provider"
	"github.com/secateur/secateur/internal/httpauth"
	"github.com/secateur/secateur/internal/wire"
)

const (
	reasonUnauthorized wire.Reason = "unauthorized"
	reasonForbidden    wire.Reason = "forbidden"
)

var (
	failureUnauthorized = provider.Failure{Status: http.StatusUnauthorized, Code: "invalid_secateur_token"}
	failureForbidden    = provider.Failure{Status: http.StatusForbidden, Code: "another_tenant"}
)

// authorizeRequest authenticates r and removes its token header. For a tenant's token it returns a copy of r under that
// tenant's /t/NAME prefix, which later steps can trust. It returns nil after it has written a rejection.
func (p *Proxy) authorizeRequest(w http.ResponseWriter, r *http.Request) *http.Request {
	token := r.Header.Get(httpauth.TokenHeader)
	r.Header.Del(httpauth.TokenHeader)
	caller, isValid := p.options.Authenticator.Authenticate(token)
	if caller.Operator {
		return r
	}
	reject := func(reason wire.Reason, failure provider.Failure, message string) *http.Request {
		(&exchange{Proxy: p, inbound: r, target: p.resolveTarget(r)}).rejectRequest(w, reason, failure, message)
		return nil
	}
	pathTenant, remainder := wire.CutTenantPath(r.URL.EscapedPath())
	switch {
	case token == "":
		return reject(reasonUnauthorized, failureUnauthorized, "missing token: send a token from `secateur token` in the header "+httpauth.TokenHeader)
	case !isValid:
		return reject(reasonUnauthorized, failureUnauthorized, "the token in "+httpauth.TokenHeader+" is unknown or revoked")
	case pathTenant != "" && pathTenant != caller.Tenant:
		return reject(reasonForbidden, failureForbidden, fmt.Sprintf("the token is for the tenant %q; use /t/%s, or no /t/NAME", caller.Tenant, url.PathEscape(caller.Tenant)))
	}
	tenantRequest := r.Clone(r.Context())
	// The path of an absolute URL, or of OPTIONS *, may lack the leading slash.
	if len(remainder) == 0 || remainder[0] != '/' {
		remainder = "/" + remainder
	}
	tenantRequest.URL.RawPath = "/t/" + url.PathEscape(caller.Tenant) + remainder
	tenantRequest.URL.Path = unescapePath(tenantRequest.URL.RawPath)
	return tenantRequest
}
