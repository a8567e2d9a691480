package simulate

import (
	"cmp"
	"fmt"

	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/wire"
)

// Options configures a simulation. The zero value uses the TTLs and prices of the recorded models.
type Options struct {
	// Defaults holds the contents of a settings file. Its Mode and Side are ignored.
	Defaults settings.Defaults
	// CacheTTL, if set, is the cache TTL that the agent requests, and the `ttl` setting of cache-ttl and payback.
	CacheTTL wire.Duration
	// ReadPrice, if set, overrides the cache read price of every model, both for billing and for the policy's
	// decisions.
	ReadPrice *float64
	// KeepLastAssistants, if set, overrides `keepLastAssistants` for every policy.
	KeepLastAssistants *int
	// IsSubscription simulates a subscription login, with which auto does not choose cache TTLs.
	IsSubscription bool
	// IncludePoints enables Session.Points, the chart data.
	IncludePoints bool
	// OnProgress, if set, is called before the first log and after each log, never concurrently.
	OnProgress func(completedCount, totalCount int)
}

// buildSettings returns the settings with which mode is simulated.
func (o *Options) buildSettings(mode string) settings.Defaults {
	if mode == settings.ModeOff {
		return settings.Defaults{Mode: mode, ImageCleanup: settings.ImagesOff}
	}
	config := o.Defaults.Config
	// Observe and Holdout are cleared because they would exempt sessions from pruning.
	config.Mode, config.Side, config.Observe, config.Holdout = mode, "", nil, nil
	config.KeepLastAssistants = cmp.Or(o.KeepLastAssistants, config.KeepLastAssistants)
	// Auto chooses its own cache TTLs, which config.TTL would override, and can prune without dropping thinking.
	if mode != settings.ModeAuto {
		config.TTL = cmp.Or(o.CacheTTL, config.TTL)
		config.BoundThinking = cmp.Or(config.BoundThinking, settings.ThinkingDrop)
	}
	if mode == settings.ModeCacheTTL {
		// The other modes use both settings by default. Ageing images on every turn would invalidate the cache for a
		// reason unrelated to the policy.
		config.Side = settings.SideClient
		config.ImageCleanup = cmp.Or(config.ImageCleanup, settings.ImagesWithRounds)
	}
	return settings.Defaults{Config: config, Models: o.buildModelTable()}
}

func (o *Options) buildModelTable() settings.Table {
	if o.ReadPrice == nil {
		return o.Defaults.Models
	}
	table := settings.Table{"*": {ReadPrice: o.ReadPrice}}
	for id, row := range o.Defaults.Models {
		row.ReadPrice = o.ReadPrice
		table[id] = row
	}
	return table
}

func (o *Options) listAssumptions() []string {
	ttlDescription, priceDescription := "as recorded, else the model's default", "the model's own price"
	if o.CacheTTL != "" {
		ttlDescription = string(o.CacheTTL)
	}
	if o.ReadPrice != nil {
		priceDescription = fmt.Sprintf("%g of the input price", *o.ReadPrice)
	}
	assumptions := []string{
		"Costs are for input only, cache writes included. Gross assumes that the agent behaves the same when pruned.",
		"A miss is a reply that uses a name, or edits a line, that occurred only in removed content. Net charges each miss one more request and that content.",
		fmt.Sprintf("The cache TTL is %s. A cache read costs %s.", ttlDescription, priceDescription),
		fmt.Sprintf("A token is assumed to be %g characters. The agent sets cache breakpoints on its last message, and on a static prefix of the first request's size, at most %dk tokens.",
			charsPerToken, maxStaticPrefixTokens/1000),
	}
	if o.IsSubscription {
		assumptions = append(assumptions, "The login is a subscription, so auto chooses no cache TTLs. Dollars are list prices, which a subscription does not pay.")
	}
	return assumptions
}
