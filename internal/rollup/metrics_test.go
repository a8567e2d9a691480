package rollup

import (
	"fmt"
	"testing"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/secateur/secateur/internal/ledger"
	"github.com/secateur/secateur/internal/testkit/check"
)

func TestMetrics_ExcessLabelsAreMergedWithoutLoss(t *testing.T) {
	var metrics Metrics
	for i := range 1000 {
		metrics.AddEntries([]ledger.Entry{{Tenant: fmt.Sprint(i), Model: "\xff", RequestCount: 1, Cost: 2, BaselineCost: 1}})
	}
	registry, sumByName := prometheus.NewRegistry(), map[string]float64{}
	registry.MustRegister(&metrics)
	for _, family := range check.Must(registry.Gather()) {
		check.Equal(t, "series count", len(family.GetMetric()), maxLabelPairs+1)
		for _, metric := range family.GetMetric() {
			sumByName[family.GetName()] += metric.GetCounter().GetValue() + metric.GetGauge().GetValue()
		}
	}
	check.Equal(t, "cost", sumByName["secateur_ledger_cost_dollars_total"], 2000)
	check.Equal(t, "saving", sumByName["secateur_ledger_saved_dollars"], -1000)
}
