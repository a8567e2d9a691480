package simulate

import (
	"cmp"
	"strings"

	"github.com/secateur/secateur/internal/agentlog"
	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/wire"
)

// model holds the prices, cache TTLs and context window of one model in a session.
type model struct {
	id string
	// properties holds the simulated prices. listedProperties holds the prices without the Options.ReadPrice override.
	properties, listedProperties settings.Model
	cacheTTL                     wire.Duration
	ttlMs, longTTLMs             int64
	windowTokens                 int64
	isAnthropic                  bool
	// capabilities lists the capabilities that the proxy supports on the model's API.
	capabilities []wire.Capability
}

// modelKey identifies a model as recorded in a log. windowTokens is 0 if the log records no context window.
type modelKey struct {
	id           string
	windowTokens int64
}

func newModel(key modelKey, format wire.Format, cacheTTL wire.Duration, options *Options) *model {
	id := key.id
	sessionModel := &model{id: id, properties: options.buildModelTable().Lookup(id), listedProperties: options.Defaults.Models.Lookup(id)}
	sessionModel.cacheTTL = cmp.Or(cacheTTL, sessionModel.properties.CacheTTL)
	sessionModel.ttlMs, _ = settings.ParseDuration(sessionModel.cacheTTL)
	sessionModel.longTTLMs, _ = settings.ParseDuration(sessionModel.properties.LongCacheTTL)
	sessionModel.windowTokens = cmp.Or(key.windowTokens, options.Defaults.Resolve(nil, &wire.Request{Route: &wire.Route{Model: id}}).WindowTokens)

	name := strings.ToLower(cmp.Or(options.Defaults.Models.ResolveAlias(id), id))
	sessionModel.isAnthropic = format == wire.FormatAnthropic || strings.Contains(name, "claude")
	if sessionModel.isAnthropic || sessionModel.properties.SupportsBreakpoints {
		sessionModel.capabilities = append(sessionModel.capabilities, wire.CapabilityBreakpoints)
	}
	if sessionModel.isAnthropic && !options.IsSubscription {
		sessionModel.capabilities = append(sessionModel.capabilities, wire.CapabilityTTLs)
	}
	// pi and OpenClaw write logs in their own format, but send requests in Anthropic's format.
	if sessionModel.isAnthropic && (format == wire.FormatAnthropic || format == wire.FormatOpenClaw) {
		sessionModel.capabilities = append(sessionModel.capabilities, wire.CapabilityServerClearing)
	}
	return sessionModel
}

// convertToDollars converts tokenUnits, a cost in uncached input tokens, to US dollars at the price tier of
// promptTokens.
func (m *model) convertToDollars(tokenUnits float64, promptTokens int64) float64 {
	return tokenUnits * m.properties.ComputeInputPrice(promptTokens) / 1e6
}

// computeRecordedCost returns the input cost of usage in US dollars: the recorded cost if present, otherwise the token
// counts at listed prices.
func (m *model) computeRecordedCost(usage agentlog.Usage) float64 {
	uncachedTokens := max(usage.PromptTokens-usage.CacheReadTokens-usage.CacheWriteTokens, 0)
	tokenUnits := float64(uncachedTokens) + float64(usage.CacheReadTokens)*m.listedProperties.ReadPrice +
		float64(usage.CacheWriteTokens-usage.CacheWrite1hTokens)*m.listedProperties.WritePrice + float64(usage.CacheWrite1hTokens)*m.listedProperties.LongWritePrice
	return cmp.Or(usage.InputCost, tokenUnits*m.listedProperties.ComputeInputPrice(int64(usage.PromptTokens))/1e6)
}
