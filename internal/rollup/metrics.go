package rollup

import (
	"strings"
	"sync"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/secateur/secateur/internal/ledger"
)

// maxLabelPairs limits the number of distinct (tenant, model) label pairs, because clients control both values. Further
// pairs are counted under otherLabel.
const (
	maxLabelPairs = 200
	otherLabel    = "(other)"
)

// Metrics is a prometheus.Collector for the entries that one worker commits. The zero value is ready to use.
type Metrics struct {
	mu             sync.Mutex
	seriesByLabels map[labelPair]*series
}

type labelPair struct{ tenant, model string }

type series struct {
	Total
	// awaitedCount counts the requests that expect usage. A request and its usage can reach different workers, so
	// MissingUsageCount is exported as two counters.
	awaitedCount int64
}

var metricDefinitions = []struct {
	description *prometheus.Desc
	valueType   prometheus.ValueType
	getValue    func(*series) float64
}{
	{newDescription("requests_total", "Model requests with reported usage."), prometheus.CounterValue, func(totals *series) float64 { return float64(totals.RequestCount) }},
	{newDescription("cost_dollars_total", "Billed input cost of the requests with reported usage."), prometheus.CounterValue, func(totals *series) float64 { return totals.Cost }},
	{newDescription("untouched_cost_dollars_total", "Baseline input cost of the requests with reported usage: the estimated cost without Secateur."), prometheus.CounterValue, func(totals *series) float64 { return totals.BaselineCost }},
	{newDescription("saved_dollars", "Baseline cost minus billed cost since this worker started. The value can decrease."), prometheus.GaugeValue, func(totals *series) float64 { return totals.ComputeSaving() }},
	{newDescription("observed_cost_dollars_total", "Billed input cost of observed sessions."), prometheus.CounterValue, func(totals *series) float64 { return totals.ObservedCounts.Cost }},
	{newDescription("predicted_cost_dollars_total", "Predicted input cost of observed sessions under the configured mode."), prometheus.CounterValue, func(totals *series) float64 { return totals.PredictedCost }},
	{newDescription("unknown_price_requests_total", "Requests priced at the model table's default price."), prometheus.CounterValue, func(totals *series) float64 { return float64(totals.UnknownPriceCount) }},
	{newDescription("awaited_total", "Requests for which a usage report was expected."), prometheus.CounterValue, func(totals *series) float64 { return float64(totals.awaitedCount) }},
	{newDescription("resolved_total", "Awaited requests with a reported usage or failure. The difference from awaited_total is the missing usage."), prometheus.CounterValue, func(totals *series) float64 { return float64(totals.awaitedCount - totals.MissingUsageCount) }},
}

func newDescription(name, help string) *prometheus.Desc {
	return prometheus.NewDesc("secateur_ledger_"+name, help, []string{"tenant", "model"}, nil)
}

// AddEntries adds committed entries to the series of their tenant and model.
func (m *Metrics) AddEntries(entries []ledger.Entry) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for i := range entries {
		entry := &entries[i]
		key := labelPair{strings.ToValidUTF8(entry.Tenant, "?"), strings.ToValidUTF8(entry.Model, "?")}
		if m.seriesByLabels[key] == nil && len(m.seriesByLabels) >= maxLabelPairs {
			key = labelPair{otherLabel, otherLabel}
		}
		totals := m.seriesByLabels[key]
		if totals == nil {
			if totals = new(series); m.seriesByLabels == nil {
				m.seriesByLabels = map[labelPair]*series{}
			}
			m.seriesByLabels[key] = totals
		}
		totals.AddEntry(entry)
		totals.awaitedCount += max(0, entry.MissingUsageCount)
	}
}

// Describe implements prometheus.Collector.
func (m *Metrics) Describe(descriptions chan<- *prometheus.Desc) {
	for _, metric := range metricDefinitions {
		descriptions <- metric.description
	}
}

// Collect implements prometheus.Collector.
func (m *Metrics) Collect(metrics chan<- prometheus.Metric) {
	m.mu.Lock()
	snapshotByLabels := make(map[labelPair]series, len(m.seriesByLabels))
	for key, totals := range m.seriesByLabels {
		snapshotByLabels[key] = *totals
	}
	m.mu.Unlock()
	for key, totals := range snapshotByLabels {
		for _, metric := range metricDefinitions {
			metrics <- prometheus.MustNewConstMetric(metric.description, metric.valueType, metric.getValue(&totals), key.tenant, key.model)
		}
	}
}
