package proxy

import (
	"log"
	"net/http"
	"net/http/httputil"
	"strconv"

	"github.com/secateur/secateur/internal/gateway/sessionid"
	"github.com/secateur/secateur/internal/mcpserver"
)

const betaHeader = "Anthropic-Beta"

func (x *exchange) forwardRequest(w http.ResponseWriter) {
	if x.payload == nil {
		// Without full duplex, the HTTP/1 server stops reading the request body once the response starts.
		_ = http.NewResponseController(w).EnableFullDuplex()
	}
	reverseProxy := httputil.ReverseProxy{
		Transport:     x,
		FlushInterval: -1,
		Rewrite:       func(r *httputil.ProxyRequest) { x.rewriteRequest(r.Out) },
		ModifyResponse: func(response *http.Response) error {
			x.metrics.countRequest(x.reason, x.lastAttempt.view)
			x.setResponseHeaders(response.Header)
			x.observeResponse(response)
			x.releaseBody()
			return nil
		},
		ErrorHandler: func(w http.ResponseWriter, _ *http.Request, err error) { x.handleUpstreamError(w, err) },
		ErrorLog:     log.New(x.eventLog, "", 0),
	}
	reverseProxy.ServeHTTP(w, x.inbound)
}

// releaseBody drops all references to the request body. No retry can follow once a response is relayed to the client.
func (x *exchange) releaseBody() {
	if x.payload == nil {
		return
	}
	x.client.Release(x.view)
	x.client.Release(x.lastAttempt.view)
	x.body, x.request.Messages, x.request.Hashes, x.lastAttempt.segments = nil, nil, nil, nil
	x.payload.finalize()
}

// rewriteRequest converts outbound, a copy of the client's request, into the upstream request.
func (x *exchange) rewriteRequest(outbound *http.Request) {
	outbound.URL, outbound.Host = x.target.url, ""
	if !x.keepsCallerSignature() { // The caller's signature may cover the header.
		outbound.Header.Del(sessionid.SessionHeader)
	}
	outbound.Header.Del(mcpserver.SecretHeader)
	if x.payload == nil {
		return
	}
	// The body is already buffered, and the response must be plain HTTP that the proxy can parse.
	for _, name := range [...]string{"Expect", "Upgrade", "Connection"} {
		outbound.Header.Del(name)
	}
}

// setResponseHeaders adds the X-Secateur headers, which report the reason, the session and the edits.
func (x *exchange) setResponseHeaders(header http.Header) {
	header.Set(reasonHeader, string(x.reason))
	if x.view == nil {
		return
	}
	header.Set(sessionid.SessionHeader, x.request.Session)
	header.Set("X-Secateur-Edited-Messages", strconv.Itoa(x.lastAttempt.editedMessageCount))
	for _, capability := range x.view.GivenUp {
		header.Add("X-Secateur-Given-Up", string(capability))
	}
	if x.recovery != "" {
		header.Set("X-Secateur-Recovery", string(x.recovery))
	}
	if sentView := x.lastAttempt.view; sentView != nil && sentView.Degraded == nil {
		header.Set("X-Secateur-Chars-Before", strconv.FormatInt(sentView.CharsBefore, 10))
		header.Set("X-Secateur-Chars-After", strconv.FormatInt(sentView.CharsAfter, 10))
	}
}
