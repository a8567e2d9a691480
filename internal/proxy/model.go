package proxy

import (
	"cmp"
	"maps"
	"strings"

	"github.com/secateur/secateur/internal/gateway/body"
	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/wire"
)

// resolveModel returns the model ID that the pool uses for lookups. Aliases are resolved here, so that only that
// model's table rows need to be sent to the pool.
func (t target) resolveModel(requestBody *body.Body) string {
	id, deployment := t.provider.ParseModel(t.url.Path, requestBody)
	return cmp.Or(t.models.ResolveAlias(cmp.Or(deployment, id)), t.models.ResolveAlias(id), id, deployment)
}

// findDefaultCacheTTL returns the cache TTL for a request that specifies none.
func (t target) findDefaultCacheTTL(model string) wire.Duration {
	return t.models.Lookup(model).CacheTTL
}

// codexWindowTokens is the size at which Codex compacts, even if the model's context window is larger.
const codexWindowTokens = 272_000

// resolveContextWindow returns a context window that the pool cannot derive itself, or 0. The first case that applies
// wins:
//   - Options.ContextWindow;
//   - a window from the configured model table;
//   - Codex's compaction limit;
//   - a window that the request's betas enable.
//
// isDefault is true in the last two cases, in which the window is only inferred.
func (x *exchange) resolveContextWindow(model string) (windowTokens int64, isDefault bool) {
	configuredWindow, builtinWindow := x.target.models.Lookup(model).ContextWindow, (settings.Table{}).Lookup(model).ContextWindow
	switch {
	case x.options.ContextWindow != 0:
		return x.options.ContextWindow, false
	case configuredWindow != builtinWindow:
		return configuredWindow, false
	case builtinWindow > codexWindowTokens && strings.HasPrefix(strings.ToLower(x.inbound.Header.Get("Originator")), "codex"):
		return codexWindowTokens, true
	}
	windowTokens = x.target.provider.ParseRequestedWindow(x.inbound.Header, x.body)
	return windowTokens, windowTokens != 0
}

// inheritCacheTTL returns models with a wildcard row that gives the cache TTL of family to every model without its own
// TTL.
func inheritCacheTTL(family string, models settings.Table) settings.Table {
	if family == "" {
		return models
	}
	const wildcard = "*"
	row := models[wildcard]
	row.CacheTTL = models.Lookup(family).CacheTTL
	table := settings.Table{}
	maps.Copy(table, models)
	table[wildcard] = row
	return table
}
