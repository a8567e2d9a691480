package proxy

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"strconv"
	"time"

	"github.com/secateur/secateur/client"
	"github.com/secateur/secateur/internal/gateway/provider"
	"github.com/secateur/secateur/internal/wire"
)

// drainTimeout bounds the reading of the remainder of a rejected body. A client that is still sending when the
// connection closes gets a TCP reset instead of the response.
const drainTimeout = 5 * time.Second

// retryAfterSeconds is short because a body releases its budget as soon as its response begins.
const retryAfterSeconds = "1"

const reasonOverloaded wire.Reason = "overloaded"

var (
	// The Anthropic and OpenAI SDKs retry these two statuses. Agents would attribute a 429 or 529 to the account or the
	// model.
	failureOverloaded  = provider.Failure{Status: http.StatusServiceUnavailable, Code: "proxy_overloaded"}
	failureBodyTimeout = provider.Failure{Status: http.StatusRequestTimeout, Code: "body_timeout"}

	failureMisdirected    = provider.Failure{Status: http.StatusBadRequest, Code: "misdirected_request"}
	failureIncompleteBody = provider.Failure{Status: http.StatusBadRequest, Code: "incomplete_body"}
	failureUnreachable    = provider.Failure{Status: http.StatusBadGateway, Code: "provider_unreachable"}
)

// rejectUnroutable rejects a request that must not be forwarded to its target, and reports whether it did.
func (x *exchange) rejectUnroutable(w http.ResponseWriter) bool {
	switch err := x.target.checkRouting(x.inbound); {
	case x.target.isUnknownUpstream:
		x.rejectRequest(w, reasonMisdirected, failureUnknownUpstream, x.newUnknownUpstreamError().Error())
	case x.options.RejectWebSockets && x.isResponsesWebSocket():
		x.rejectRequest(w, reasonWebSocket, failureWebSocket, "WebSockets are disabled: send Responses over HTTP, with the full history")
	case err != nil:
		x.eventLog.logMisdirected(err)
		x.rejectRequest(w, reasonMisdirected, failureMisdirected, err.Error())
	default:
		return false
	}
	return true
}

// rejectRequest writes an error response without forwarding the request.
func (x *exchange) rejectRequest(w http.ResponseWriter, reason wire.Reason, failure provider.Failure, message string) {
	x.reason = reason
	x.metrics.countRequest(x.reason, nil)
	respondAndDrain(w, x.inbound, func() { x.writeError(w, failure, message) })
}

// rejectUnreceivedBody rejects a request whose body could not be received.
func (x *exchange) rejectUnreceivedBody(w http.ResponseWriter, cause error) {
	switch {
	case errors.Is(cause, errOverBudget):
		x.eventLog.logOverload()
		w.Header().Set("Retry-After", retryAfterSeconds)
		x.rejectRequest(w, reasonOverloaded, failureOverloaded, cause.Error())
	case errors.Is(cause, os.ErrDeadlineExceeded):
		x.rejectRequest(w, reasonBodyNotReceived, failureBodyTimeout, "read request body: the upload stalled or was too slow for --body-timeout")
	default:
		x.rejectRequest(w, reasonBodyNotReceived, failureIncompleteBody, "read request body: "+cause.Error())
	}
}

// respondAndDrain calls respond, which may finish before the request body has arrived, and then discards the remainder
// of the body.
func respondAndDrain(w http.ResponseWriter, r *http.Request, respond func()) {
	// If any of these steps fails, the connection is only closed earlier.
	controller := http.NewResponseController(w)
	_ = controller.EnableFullDuplex()
	w.Header().Set("Connection", "close")
	respond()
	_ = controller.Flush()
	_ = controller.SetReadDeadline(time.Now().Add(drainTimeout))
	_, _ = io.Copy(io.Discard, r.Body)
}

// handleUpstreamError responds with a 502 to a request for which the provider returned no response.
func (x *exchange) handleUpstreamError(w http.ResponseWriter, cause error) {
	x.metrics.countRequest(x.reason, nil)
	x.reportOutcome(client.Outcome{})
	if x.inbound.Context().Err() == nil {
		x.options.Log.Warn().Err(cause).Str("host", x.target.baseURL.Host).Msg("no response from the provider")
	}
	x.writeError(w, failureUnreachable, fmt.Sprintf("no response from %s: %v", x.target.baseURL.Host, cause))
}

func (x *exchange) writeError(w http.ResponseWriter, failure provider.Failure, message string) {
	errorBody := x.target.provider.FormatErrorBody(failure, "secateur proxy: "+message)
	x.setResponseHeaders(w.Header())
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("Content-Length", strconv.Itoa(len(errorBody)))
	w.WriteHeader(failure.Status)
	_, _ = io.WriteString(w, errorBody) // The write fails only if the client has disconnected.
}
