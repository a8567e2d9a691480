package mcpserver

import (
	"cmp"
	"context"
	"net/http"
	"strconv"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/secateur/secateur/internal/httpauth"
	"github.com/secateur/secateur/internal/wire"
)

// SecretHeader carries the caller's recall secret, on model requests and MCP requests.
const SecretHeader = "X-Secateur-Recall-Secret"

// maxRequestBytes fits the longest query with every byte JSON-escaped (6 bytes each), plus the JSON-RPC envelope.
const maxRequestBytes = 8 * wire.MaxQueryBytes

// Access configures who may reach the server over HTTP. The zero value allows programs that use a loopback Host.
type Access struct {
	IsDisabled bool
	// AllowsAnyIP accepts any IP address as the Host. DNS rebinding requires a host name.
	AllowsAnyIP bool
	// Hosts are additional host names of the server, without a port.
	Hosts []string
}

// HTTPHandler serves MCP's streamable HTTP transport. It is stateless, so any proxy can serve any request.
type HTTPHandler struct {
	access  Access
	handler http.Handler
}

type callerKey struct{}

type callerOptions struct {
	tenant, secret string
	pageBytes      int
}

// NewHTTPHandler returns a handler that sets the tenant, secret and page size of each request before it calls recall.
func NewHTTPHandler(version string, access Access, recall RecallFunc) *HTTPHandler {
	server := newServer(version, func(ctx context.Context, request wire.RecallRequest) (*wire.RecallReply, error) {
		caller := ctx.Value(callerKey{}).(callerOptions)
		request.Tenant, request.Secret, request.PageBytes = caller.tenant, caller.secret, caller.pageBytes
		return recall(ctx, request)
	})
	return &HTTPHandler{access, mcp.NewStreamableHTTPHandler(func(*http.Request) *mcp.Server { return server }, &mcp.StreamableHTTPOptions{
		Stateless: true, JSONResponse: true, MaxRequestBodyBytes: maxRequestBytes,
		DisableLocalhostProtection: true, // The SDK's check would reject Access.Hosts behind a local reverse proxy.
	})}
}

// Serve handles one MCP request. A non-empty tenant can recall only its own results.
func (h *HTTPHandler) Serve(w http.ResponseWriter, r *http.Request, tenant string) {
	pageBytes, err := strconv.ParseUint(cmp.Or(r.URL.Query().Get("pageBytes"), "0"), 10, 31)
	switch {
	case h.access.IsDisabled:
		http.Error(w, "/mcp is disabled; start the proxy with --mcp", http.StatusNotFound)
	case !(httpauth.HostAllowlist{AllowsAnyIP: h.access.AllowsAnyIP, Names: h.access.Hosts}).AllowsHost(r.Host):
		http.Error(w, "/mcp does not allow this Host header; add the host name with the proxy's --mcp-host", http.StatusForbidden)
	case httpauth.IsCrossOriginRequest(r):
		http.Error(w, "/mcp does not allow requests from web pages of another Origin", http.StatusForbidden)
	case err != nil:
		http.Error(w, "the query parameter pageBytes must be a non-negative integer, such as 12000", http.StatusBadRequest)
	default:
		w.Header().Set("Cache-Control", "no-store")
		h.handler.ServeHTTP(w, r.WithContext(context.WithValue(r.Context(), callerKey{}, callerOptions{tenant, r.Header.Get(SecretHeader), int(pageBytes)})))
	}
}
