package proxy

import (
	"slices"

	"github.com/secateur/secateur/client"
	"github.com/secateur/secateur/internal/gateway/body"
	"github.com/secateur/secateur/internal/wire"
)

// detectCapabilities returns the capabilities that the proxy can apply to this request, and sets x.breakpointStyle.
func (x *exchange) detectCapabilities(model string) (capabilities []client.Lever) {
	api := x.target.provider
	if api.SelectBreakpointStyle != nil {
		x.breakpointStyle = api.SelectBreakpointStyle(x.body, model, x.target.models.Lookup(model))
	}
	if x.breakpointStyle != nil {
		if capabilities = append(capabilities, client.LeverMarks); api.SupportedFields.CacheTTLs {
			capabilities = append(capabilities, client.LeverLifetimes)
		}
	}
	if api.SupportedFields.ContextManagement && x.body.AcceptsContextEdit(wire.EditClearToolUses) {
		capabilities = append(capabilities, client.LeverSteering)
	}
	return capabilities
}

// applyBreakpoints must run after the message edits, because a breakpoint may be placed in an edited message.
func (x *exchange) applyBreakpoints(rewrite *body.Rewrite, breakpoints *client.Marks) {
	if breakpoints == nil || x.breakpointStyle == nil {
		return
	}
	plan := *breakpoints
	if !x.target.provider.SupportedFields.CacheTTLs {
		plan.Settled, plan.Rest = "", ""
	}
	rewrite.SetBreakpoints(x.breakpointStyle, plan)
}

// listContextEdits returns the server-side clearing edits that view requests from the provider.
func listContextEdits(view *client.View) []client.ClearToolUses {
	var edits []client.ClearToolUses
	if serverClearingEdit := view.SteeringEdit(); serverClearingEdit != nil {
		edits = append(edits, *serverClearingEdit)
	}
	if view.ContextManagement != nil {
		return slices.Concat(edits, view.ContextManagement.Edits)
	}
	return edits
}

// recordDisabledCapabilities counts and logs each disabled capability once per session.
func (x *exchange) recordDisabledCapabilities(capabilities []client.Lever) {
	for _, capability := range capabilities {
		if x.eventLog.recordIncrease(logKey{x.request.Session, "disabled " + string(capability)}, 1) {
			x.metrics.disabledCapabilities.WithLabelValues(string(capability)).Inc()
			x.options.Log.Warn().Str("session", x.request.Session).Str("lever", string(capability)).Msg("a capability is disabled for this session; `secateur session` shows the reason")
		}
	}
}
