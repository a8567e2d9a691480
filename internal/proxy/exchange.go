package proxy

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"slices"
	"time"

	"github.com/secateur/secateur/client"
	"github.com/secateur/secateur/internal/descriptor"
	"github.com/secateur/secateur/internal/format"
	"github.com/secateur/secateur/internal/gateway/body"
	"github.com/secateur/secateur/internal/gateway/sessionid"
	"github.com/secateur/secateur/internal/mcpserver"
	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/wire"
)

// Reasons that the proxy reports itself, in addition to the pool's.
const (
	reasonOtherPath       wire.Reason = "other-path"
	reasonUnreadable      wire.Reason = "unreadable"
	reasonNoHistory       wire.Reason = "no-history"
	reasonNoTools         wire.Reason = "no-tools"
	reasonNoResults       wire.Reason = "no-results"
	reasonTooLarge        wire.Reason = "too-large"
	reasonMisdirected     wire.Reason = "misdirected"
	reasonBodyNotReceived wire.Reason = "refused"
)

// An exchange holds the state of one proxied request. For a model request the steps are: prepareRequest parses the body
// and gets a view from the pool; forwardRequest sends the resulting attempt through RoundTrip, which retries after a
// rejection; and observeResponse reports the outcome to the pool.
type exchange struct {
	*Proxy
	inbound *http.Request
	target  target
	reason  wire.Reason

	// payload is nil for a body that is streamed through.
	payload *payload
	// body is nil unless the payload was parsed.
	body *body.Body
	// breakpointStyle is nil unless cache breakpoints can be added to body.
	breakpointStyle *format.BreakpointStyle

	// view is the pool's response to request. It is nil if the pool was not queried.
	request client.Request
	view    *client.View
	// isSubAgent is set if the session may have inherited a history without its edits.
	isSubAgent bool
	// lastAttempt is the first attempt, or the retry that the provider accepted. recovery identifies that retry, and is
	// "" without one.
	lastAttempt attempt
	recovery    recoveryStrategy
}

// prepareRequest parses the body and, if it has a history, gets a view from the pool and builds the first attempt.
func (x *exchange) prepareRequest(receivedPayload *payload) {
	defer x.metrics.observeDelay(time.Now())
	x.payload = receivedPayload
	var requestBody *body.Body
	err := receivedPayload.decodeErr
	if err == nil {
		requestBody, err = x.scanner.Scan(receivedPayload.text, x.target.Format, x.target.Envelope...)
	}
	if err != nil {
		x.reason = reasonUnreadable
		x.eventLog.logUnreadableBody(err)
		return
	}
	x.body = requestBody
	tools := requestBody.ListToolNames()
	isSideRequest := len(tools) == 0 && !x.target.IsPeek
	if !requestBody.HasFullHistory() || x.target.RequiredMember != "" && !requestBody.HasMember(x.target.RequiredMember) {
		x.reason = reasonNoHistory
		return
	}
	if isSideRequest {
		// A side request that repeats a conversation gets that conversation's edits, because the client sized the
		// request by the pruned usage.
		if _, hasResult := requestBody.FindFirstToolUse(); !hasResult {
			x.reason = reasonNoTools
			return
		}
	}
	session := x.buildPoolRequest(tools)
	// A provisional session is only peeked, because `forget` could never find data stored under its ID.
	x.request.Peek = x.target.IsPeek || isSideRequest || session.IsProvisional
	x.applyView(x.projectView(*x.request.Branches))
	switch {
	case x.view.Degraded != nil, x.target.IsPeek:
	case isSideRequest:
		x.reason = reasonNoTools
	case session.IsProvisional:
		x.reason = reasonNoResults
	}
}

func (x *exchange) buildPoolRequest(tools []string) sessionid.Session {
	requestBody, model := x.body, x.target.resolveModel(x.body)
	session := sessionid.Identify(sessionid.Request{
		Tenant: x.target.tenant, TrustTenant: x.options.TrustTenant, Header: x.inbound.Header, Body: requestBody, Tools: tools,
		Model: model, Upstream: x.target.name, QueryKey: x.inbound.URL.Query().Get("key"),
	})
	x.isSubAgent = session.IsSubAgent()
	x.request = client.Request{
		Session:      session.ID,
		Tenant:       wire.NormalizeTenant(x.target.tenant),
		Format:       x.target.Format,
		At:           x.options.Now(),
		Route:        x.target.buildRoute(model, x.inbound.Header),
		Config:       &x.target.settings.Config,
		ModelTable:   x.target.settings.Models.FilterByModel(model),
		CacheTTL:     cmp.Or(requestBody.ResolveCacheTTL(), x.target.findDefaultCacheTTL(model)),
		Tools:        tools,
		RecallSecret: x.selectRecallSecret(),
		Branches:     &client.Branches{Cache: session.CacheKey, Formerly: session.LegacyID, Parent: session.ParentID},
	}
	// OpenClaw's Tool Search omits MCP tools from a request, so the secret header is what indicates that recall is configured.
	if x.inbound.Header.Get(mcpserver.SecretHeader) != "" && slices.Contains(tools, descriptor.DispatchTool) {
		x.request.Tools = append(slices.Clip(tools), descriptor.RecallTool)
	}
	x.request.Messages, x.request.Hashes = requestBody.ExtractHistory()
	gatewayDefaults := client.Presumed{Mode: x.target.settings.defaultMode, CacheTTL: requestBody.ResolveCacheTTL() == ""}
	x.request.ContextWindow, gatewayDefaults.ContextWindow = x.resolveContextWindow(model)
	if gatewayDefaults != (client.Presumed{}) {
		x.request.Presumed = &gatewayDefaults
	}
	x.request.Branches.Can = x.detectCapabilities(model)
	if x.target.provider.SupportedFields.ContextManagement {
		x.request.CallerEdits = requestBody.ParseCallerEdits()
	}
	if _, isMoved := x.movedSessions.Get(session.LegacyID); isMoved {
		x.useLegacySession()
	}
	return session
}

// isFromWebPage checks the Origin header, which browsers send with every POST.
func (x *exchange) isFromWebPage() bool { return x.inbound.Header.Get("Origin") != "" }

// selectRecallSecret returns the request's recall secret, or else Options.RecallSecret. Requests from web pages never
// get the latter, because a page could inject results for the agent to recall.
func (x *exchange) selectRecallSecret() string {
	if headerSecret := x.inbound.Header.Get(mcpserver.SecretHeader); headerSecret != "" || x.isFromWebPage() {
		return headerSecret
	}
	return x.options.RecallSecret
}

// useLegacySession addresses the request to the session in which a proxy of format version 1 stored the conversation.
func (x *exchange) useLegacySession() {
	x.request.Session, x.request.Branches.Formerly = x.request.Branches.Formerly, ""
}

func (x *exchange) projectView(branches client.Branches) *client.View {
	request := x.request
	request.Branches, request.Peek = &branches, request.Peek || branches.Accepted
	// Ignore cancellation: if the client disconnected, a round could be committed without the proxy receiving it.
	view := x.client.Project(context.WithoutCancel(x.inbound.Context()), request)
	if rejection, ok := errors.AsType[*client.Error](view.Degraded); ok && rejection.Code == client.CodeMoved && branches.Formerly != "" {
		x.useLegacySession()
		x.movedSessions.Put(x.request.Session, struct{}{}, entryOverheadBytes+len(x.request.Session))

		branches.Formerly = ""
		return x.projectView(branches)
	}
	return view
}

// applyView makes view the current view and builds its attempt.
func (x *exchange) applyView(view *client.View) {
	x.view, x.reason = view, view.Reason
	x.eventLog.logView(x.request.Session, view)
	x.recordDisabledCapabilities(view.GivenUp)
	// A degraded request may lack the edits on which its thinking blocks were generated.
	needsDropBlock := view.Degraded != nil && x.shouldDropThinking() && x.target.models.Lookup(x.request.Route.Model).BindsThinking
	x.lastAttempt = x.buildAttempt(view, needsDropBlock)
}

// shouldDropThinking reports whether boundThinking is "drop". It is false in observe mode, which guarantees that the
// caller's bytes are unchanged.
func (x *exchange) shouldDropThinking() bool {
	config := &x.target.settings.Config
	return config.BoundThinking == settings.ThinkingDrop && (config.Observe == nil || !*config.Observe)
}
