package dashboard

import (
	"cmp"
	"html/template"
	"strings"

	"github.com/secateur/secateur/internal/wire"
)

// advice explains a reason or a disabled capability to the operator. In both fields, backticks delimit code; see
// renderProse.
type advice struct{ Meaning, Remedy string }

var adviceByReason = map[wire.Reason]advice{
	wire.ReasonPruned: {"A round was committed.", "Nothing."},
	wire.ReasonOff:    {"The mode is off.", "Set `mode` to `auto`, for the pool or the tenant. `secateur settings get` shows the pool's settings."},
	wire.ReasonServerRoute: {"The provider clears results itself, and the ledger does not count that saving.",
		"Nothing. To have Secateur prune and measure, set `mode` to `auto` or `side` to `client`."},
	wire.ReasonIneligibleRoute: {"Neither Secateur nor the provider prunes on this provider and API.", "Set `side` to `client`, if the provider has a prompt cache."},
	wire.ReasonNoClock: {"No request has been reported as a success, so the cache's age is unknown.",
		"Nothing, after a first request. If it persists, check that requests succeed and that the gateway sends outcomes."},
	wire.ReasonTTLZero: {"The `ttl` is 0, which turns rounds off.", "Set `ttl` to the TTL of the provider's cache, such as `5m`."},
	wire.ReasonWarm: {"A round would invalidate a warm cache, and has not reached its break-even point.",
		"Nothing. Under `cache-ttl` a session that never pauses is never pruned; `auto` prunes it at the break-even point."},
	wire.ReasonFewAssistants: {"The history has fewer than `keepLastAssistants` assistant messages.", "Nothing: the session is short."},
	wire.ReasonNoUser:        {"The history has no user message, and every message before the first user message is protected.", "Check that the gateway sends the whole history."},
	wire.ReasonBelowRatio: {"The history fills less than `softTrimRatio` of the context window.",
		"Lower `softTrimRatio`, check the model's window in `modelTable`, or use `auto`, which decides by cost."},
	wire.ReasonNothingToPrune: {"No result qualifies: each is recent, small or protected.", "If large results stay, check `tools.allow`, `tools.deny` and `keepLastAssistants`."},
	wire.ReasonBoundThinking: {"An edit would invalidate the model's thinking.",
		"Use `auto` through the proxy, which has Anthropic clear the results, or see `boundThinking` in the settings."},
	wire.ReasonBelowMinimum: {"A round would remove fewer tokens than the minimum.", "Nothing: a round runs when enough old output has accumulated."},
	wire.ReasonEditsRejected: {"The provider rejected an edited request, so this model gets no further round in the session.",
		"Look for the rejection in the proxy's log. If the model binds its thinking, declare that in `modelTable`."},
	wire.ReasonCostLimit: {"A round would raise the cost to more than 2% over the baseline cost.",
		"Nothing: the round runs when the cache is cold or savings cover it. The cost limit (`guard`) needs usage, so check that none is missing."},
	wire.ReasonServerClearingFailed: {"The model binds its thinking, and server-side clearing did not work as requested.",
		"Check that the upstream forwards `context_management` and its beta header. New sessions try again."},
	wire.ReasonObserved: {"The session is only observed: its requests are forwarded unchanged.", "If the predicted saving is sufficient, replace `observe` by a `holdout`. That applies to new sessions."},
	wire.ReasonControl:  {"The session is in the control group, and is never pruned.", "Nothing. Lower `holdout` when the experiment has a result."},
	wire.ReasonRestored: {"An operator restored the session's results.", "Nothing. The session is not pruned until it is reset or forgotten."},
	wire.ReasonBackfill: {"The session's requests were sent without the pool, which was slow or unavailable.", "Check the workers, and the proxy's `--deadline`."},
	wire.ReasonPeek:     {"The request only read the view, as a token count does.", "Nothing."},
	wire.ReasonPage:     {"The request was one page of a long history.", "Nothing, unless the last page never arrives; then check the gateway."},
}

var adviceByCapability = map[wire.Capability]advice{
	wire.CapabilityBreakpoints: {"The provider did not read its cache up to Secateur's cache breakpoint, so each round rewrites more.",
		"Check that nothing between the proxy and the provider drops cache breakpoints. If the upstream supports none, set `frontierMark` to false."},
	wire.CapabilityTTLs: {"The provider did not keep or bill the cache for the requested TTL.",
		"Check that the upstream offers the one-hour cache. If not, set `chooseLifetimes` to false."},
	wire.CapabilityServerClearing: {"The provider cleared other results than those requested, or missed its cache.",
		"Check that the upstream forwards `context_management` and its beta header. If it cannot, set `boundThinking` to `skip`."},
}

var unknownValueAdvice = advice{"A newer version of Secateur recorded this value.", "Upgrade the dashboard."}

func lookupReasonAdvice(reason wire.Reason) advice {
	return cmp.Or(adviceByReason[reason], unknownValueAdvice)
}
func lookupCapabilityAdvice(capability wire.Capability) advice {
	return cmp.Or(adviceByCapability[capability], unknownValueAdvice)
}

var labelByAction = map[string]string{
	"soft":     "trimmed",
	"hard":     "cleared",
	"stub":     "replaced by a stub",
	"aged":     "media removed",
	"restored": "restored",
}

func describeAction(action string) string { return cmp.Or(labelByAction[action], action) }

// renderProse escapes text as HTML and wraps each backtick-delimited span in a code element.
func renderProse(text string) template.HTML {
	var markup strings.Builder
	for i, part := range strings.Split(text, "`") {
		if part = template.HTMLEscapeString(part); i%2 == 1 {
			part = "<code>" + part + "</code>"
		}
		markup.WriteString(part)
	}
	return template.HTML(markup.String())
}
