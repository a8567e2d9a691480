package proxy

import (
	"net/http"
	"strings"

	"github.com/secateur/secateur/internal/gateway/provider"
	"github.com/secateur/secateur/internal/wire"
)

const reasonWebSocket wire.Reason = "websocket"

// failureWebSocket uses the only status on which Codex immediately falls back to HTTP.
var failureWebSocket = provider.Failure{Status: http.StatusUpgradeRequired, Code: "websocket_refused"}

// isResponsesWebSocket reports whether the request opens a Responses WebSocket, whose incremental requests cannot be
// pruned.
func (x *exchange) isResponsesWebSocket() bool {
	return strings.EqualFold(x.inbound.Header.Get("Upgrade"), "websocket") && strings.HasSuffix(strings.TrimSuffix(x.target.path, "/"), "/responses")
}
