package dashboard

import (
	"cmp"
	"context"
	"maps"
	"slices"

	"github.com/secateur/secateur/internal/rollup"
	"github.com/secateur/secateur/internal/wire"
)

type healthPage struct {
	rollup.Health
	Total          *rollup.Total
	UnpricedModels []string
	IsDamaged      bool
	// Reasons and DisabledCapabilities are sorted by descending session count.
	Reasons              []wire.Reason
	DisabledCapabilities []wire.Capability
}

func loadHealthPage(_ context.Context, request *pageRequest) (any, error) {
	filteredLedger := request.filterLedger(request.computePeriodStartMs())
	page := &healthPage{Health: filteredLedger.ComputeHealth(), Total: new(filteredLedger.ComputeTotal()), UnpricedModels: filteredLedger.ListUnpricedModels(), IsDamaged: filteredLedger.IsDamaged}
	page.Reasons, page.DisabledCapabilities = sortKeysByCount(page.UnprunedByReason), sortKeysByCount(page.DisabledByCapability)
	page.UnpricedModels = page.UnpricedModels[:min(len(page.UnpricedModels), maxGroups)]
	return page, nil
}

func sortKeysByCount[Name ~string](countByName map[Name]int) []Name {
	return slices.SortedFunc(maps.Keys(countByName), func(a, b Name) int { return cmp.Or(countByName[b]-countByName[a], cmp.Compare(a, b)) })
}
