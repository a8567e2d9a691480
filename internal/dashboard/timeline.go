package dashboard

import (
	"fmt"
	"time"

	"github.com/secateur/secateur/internal/chart"
	"github.com/secateur/secateur/internal/rollup"
	"github.com/secateur/secateur/internal/textfmt"
)

const (
	// minBars is the bar count to which a short timeline is padded, if the period allows. maxBars is the approximate
	// maximum, above which a bar covers several days.
	minBars, maxBars = 12, 60
	// maxHourlySpanMs is the age up to which the ledger is guaranteed to have hourly sums.
	maxHourlySpanMs = 47 * hourMs
)

// timeline is the ledger aggregated into buckets of equal duration.
type timeline struct {
	StepLabel string
	Buckets   []rollup.Total
}

// buildTimeline returns nil for an empty ledger. Gateways supply the timestamps, so their range is unbounded: the step
// is an hour up to maxHourlySpanMs, and otherwise enough days to keep the bucket count near maxBars.
func buildTimeline(filteredLedger *rollup.Ledger, sinceMs, nowMs int64) *timeline {
	if len(filteredLedger.Sums) == 0 {
		return nil
	}
	firstMs, lastMs := nowMs, nowMs
	for _, entry := range filteredLedger.Sums {
		firstMs, lastMs = min(firstMs, entry.FirstRequestMs), max(lastMs, entry.FirstRequestMs)
	}
	result, stepMs, layout := &timeline{StepLabel: "hour"}, hourMs, "Mon 15:04"
	if lastMs-firstMs > maxHourlySpanMs {
		daysPerStep := (lastMs/dayMs-firstMs/dayMs)/maxBars + 1
		if result.StepLabel, stepMs, layout = "day", daysPerStep*dayMs, "2 Jan"; daysPerStep > 1 {
			result.StepLabel, layout = textfmt.FormatCount(int(daysPerStep), "day"), "2 Jan 2006"
		}
	}
	firstStepIndex := min(firstMs/stepMs, max(sinceMs/stepMs, lastMs/stepMs-minBars+1))
	result.Buckets = make([]rollup.Total, lastMs/stepMs-firstStepIndex+1)
	for i := range result.Buckets {
		result.Buckets[i].Key = time.UnixMilli((firstStepIndex + int64(i)) * stepMs).UTC().Format(layout)
	}
	for _, entry := range filteredLedger.Sums {
		result.Buckets[entry.FirstRequestMs/stepMs-firstStepIndex].AddEntry(entry)
	}
	return result
}

// BuildSavingsBars returns bars of the billed cost with the saving stacked on top. For a negative saving, the top of
// the cost is marked as the loss.
func (t *timeline) BuildSavingsBars() chart.Bars {
	return t.buildBars("Billed and saved input cost over time", "billed", "saved", "cheaper-part", func(bucket *rollup.Total) (float64, float64) {
		return bucket.Cost, bucket.ComputeSaving()
	})
}

// BuildPredictionBars is like BuildSavingsBars for the predicted cost and saving of observed sessions.
func (t *timeline) BuildPredictionBars() chart.Bars {
	return t.buildBars("Predicted input cost and saving over time", "predicted", "would save", "predicted", func(bucket *rollup.Total) (float64, float64) {
		return bucket.ObservedCounts.PredictedCost, bucket.PredictSaving()
	})
}

func (t *timeline) buildBars(label, costLabel, savingLabel, savingClass string, selectAmounts func(*rollup.Total) (cost, saving float64)) chart.Bars {
	bars := make([]chart.Bar, len(t.Buckets))
	for i := range t.Buckets {
		cost, saving := selectAmounts(&t.Buckets[i])
		bars[i] = chart.Bar{
			Label: t.Buckets[i].Key, Title: fmt.Sprintf("%s: %s %s, %s %s", t.Buckets[i].Key, costLabel, textfmt.FormatMoney(cost), savingLabel, textfmt.FormatMoney(saving)),
			Amounts: []chart.Amount{{Class: "billed", Dollars: cost + min(0, saving)}, {Class: savingClass, Dollars: saving}, {Class: "much-dearer", Dollars: -saving}},
		}
	}
	return chart.NewBars(label, bars)
}
