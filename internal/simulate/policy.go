package simulate

import (
	"context"
	"slices"

	"github.com/secateur/secateur/internal/settings"
)

// Policy is a pruning strategy to simulate.
type Policy struct {
	// Name is the mode name for the policies in Modes.
	Name string

	selectTotals func(*Totals) *CostTotals
	newPruner    func(*preparedSession, *Options) pruner
}

// BaselinePolicy prunes nothing. All other policies are compared with BaselinePolicy.
var BaselinePolicy = Policy{"none", func(totals *Totals) *CostTotals { return &totals.Baseline }, func(*preparedSession, *Options) pruner { return noPruner{} }}

// Modes lists the policies of Secateur's modes, simplest first.
var Modes = []Policy{
	{settings.ModeCacheTTL, func(totals *Totals) *CostTotals { return &totals.CacheTTL }, newGatewayFactory(settings.ModeCacheTTL)},
	{settings.ModePayback, func(totals *Totals) *CostTotals { return &totals.Payback }, newGatewayFactory(settings.ModePayback)},
	{settings.ModeAuto, func(totals *Totals) *CostTotals { return &totals.Auto }, newGatewayFactory(settings.ModeAuto)},
}

var policies = slices.Concat([]Policy{BaselinePolicy}, Modes, []Policy{
	{"sticky", func(totals *Totals) *CostTotals { return &totals.ServerClearing.Sticky }, newServerClearingFactory(false)},
	{"sliding", func(totals *Totals) *CostTotals { return &totals.ServerClearing.Sliding }, newServerClearingFactory(true)},
})

// SelectCostTotals returns the CostTotals of p in totals.
func (p Policy) SelectCostTotals(totals Totals) CostTotals { return *p.selectTotals(&totals) }

// ListNetSavings returns the net saving of p for each session with a positive RequestCount.
func (p Policy) ListNetSavings(sessions []Session) []float64 {
	var savings []float64
	for i := range sessions {
		if sessions[i].RequestCount > 0 {
			savings = append(savings, p.selectTotals(&sessions[i].Totals).NetSaving)
		}
	}
	return savings
}

// run returns the gross replay, in which the agent behaves as recorded. If the gross replay has misses, a second replay
// with recalls supplies NetCost and MissCount.
func (p Policy) run(ctx context.Context, prepared *preparedSession, options *Options) (*replay, error) {
	grossReplay, err := runReplay(ctx, prepared, p.newPruner(prepared, options), false)
	if err != nil {
		return nil, err
	}
	netReplay := grossReplay
	if grossReplay.costTotals.MissCount > 0 {
		if netReplay, err = runReplay(ctx, prepared, p.newPruner(prepared, options), true); err != nil {
			return nil, err
		}
	}
	grossReplay.costTotals.NetCost, grossReplay.costTotals.MissCount = netReplay.costTotals.Cost, netReplay.costTotals.MissCount
	return grossReplay, nil
}
