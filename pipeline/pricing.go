package pipeline

import (
	"cmp"
	"slices"

	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/wire"
)

// tokensPerPriceUnit is the number of tokens that a price refers to.
const tokensPerPriceUnit = 1e6

// pricing holds a request's tenant, model and prices, which its outcome does not include.
type pricing struct {
	_msgpack      struct{} `msgpack:",as_array"` //nolint:unused // read by msgpack
	Tenant, Model string
	// IsKnown, the prices and the tiers are copied from a settings.Model.
	IsKnown                                           bool
	InputPrice, ReadPrice, WritePrice, LongWritePrice float64
	PriceTiers                                        []settings.PriceTier
}

// defaultPricing applies to usage in a session that has had no request.
var defaultPricing = newPricing("", "", settings.Table(nil).Lookup(""))

func newPricing(tenant, modelName string, model settings.Model) pricing {
	return pricing{
		Tenant: tenant, Model: modelName[:min(len(modelName), wire.MaxModelBytes)], IsKnown: model.HasKnownPrice,
		InputPrice: model.InputPrice, ReadPrice: model.ReadPrice, WritePrice: model.WritePrice, LongWritePrice: model.LongWritePrice, PriceTiers: model.PriceTiers,
	}
}

// detectChange returns the pricing of request, or nil if that equals p. p may be nil.
func (p *pricing) detectChange(request *Request) *pricing {
	requestPricing := newPricing(cmp.Or(request.Wire.Tenant, cmp.Or(p, &defaultPricing).Tenant), request.modelName(), request.Settings.Model)
	if p != nil && p.isEqual(&requestPricing) {
		return nil
	}
	return new(requestPricing)
}

func (p *pricing) isEqual(otherPricing *pricing) bool {
	isSameModel := p.Model == otherPricing.Model && p.IsKnown == otherPricing.IsKnown
	hasSamePrices := p.InputPrice == otherPricing.InputPrice && p.ReadPrice == otherPricing.ReadPrice && p.WritePrice == otherPricing.WritePrice && p.LongWritePrice == otherPricing.LongWritePrice
	return p.Tenant == otherPricing.Tenant && isSameModel && hasSamePrices && slices.Equal(p.PriceTiers, otherPricing.PriceTiers)
}

// computeCost returns the input cost of usage, in US dollars.
func (p *pricing) computeCost(usage *wire.Usage, isLongTTL bool) float64 {
	longWriteTokens, uncachedTokens := countLongWriteTokens(usage, isLongTTL), max(0, usage.PromptTokens-usage.CacheReadTokens-usage.CacheWriteTokens)
	weightedTokens := float64(uncachedTokens) + float64(usage.CacheReadTokens)*p.ReadPrice + float64(usage.CacheWriteTokens-longWriteTokens)*p.WritePrice + float64(longWriteTokens)*p.LongWritePrice
	return weightedTokens * settings.Model{InputPrice: p.InputPrice, PriceTiers: p.PriceTiers}.ComputeInputPrice(usage.PromptTokens) / tokensPerPriceUnit
}

// countLongWriteTokens returns the tokens written with the long TTL. It falls back to isLongTTL if the provider does
// not report writes by TTL.
func countLongWriteTokens(usage *wire.Usage, isLongTTL bool) int64 {
	switch {
	case usage.LongWriteTokens != nil:
		return min(*usage.LongWriteTokens, usage.CacheWriteTokens)
	case isLongTTL:
		return usage.CacheWriteTokens
	}
	return 0
}
