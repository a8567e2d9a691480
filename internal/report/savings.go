package report

import (
	"fmt"
	"strings"

	"github.com/secateur/secateur/internal/experiment"
	"github.com/secateur/secateur/internal/rollup"
	"github.com/secateur/secateur/internal/textfmt"
)

// SavingsKeyFuncs maps each valid SavingsReport.GroupBy value to its key function.
var SavingsKeyFuncs = map[string]rollup.KeyFunc{"tenant": rollup.KeyByTenant, "model": rollup.KeyByModel, "day": rollup.KeyByDay, "session": rollup.KeyBySession}

// SavingsReport is the output of `secateur savings`. Costs cover input only, in US dollars.
type SavingsReport struct {
	GroupBy string         `json:"by"`
	Total   SavingsTotals  `json:"total"`
	Groups  []SavingsGroup `json:"groups"`
	// UnpricedModels lists the models that were priced at the model table's default price.
	UnpricedModels []string               `json:"unknownPrices,omitempty"`
	Experiment     *experiment.Comparison `json:"experiment,omitempty"`
	// Notes lists the exclusions and assumptions that apply to the totals.
	Notes []string `json:"notes"`
}

// SavingsGroup holds the totals of the ledger entries with one key.
type SavingsGroup struct {
	Key string `json:"key"`
	SavingsTotals
}

// SavingsTotals holds the totals of the requests with reported usage.
type SavingsTotals struct {
	RequestCount      int64            `json:"requests"`
	Cost              float64          `json:"cost"`
	BaselineCost      float64          `json:"untouchedCost"`
	Saving            float64          `json:"saved"`
	MissingUsageCount int64            `json:"missingUsage"`
	UnknownPriceCount int64            `json:"unknownPrice"`
	ErrorCount        int64            `json:"errors"`
	RoundCount        int64            `json:"rounds"`
	RecallCount       int64            `json:"recalls"`
	Tokens            SavingsTokens    `json:"tokens"`
	ObservedSavings   *ObservedSavings `json:"observed,omitempty"`
}

// SavingsTokens holds billed token counts, except for BaselineTokens, which is an estimate. PromptTokens includes cache
// reads and writes.
type SavingsTokens struct {
	PromptTokens     int64 `json:"prompt"`
	ReadTokens       int64 `json:"read"`
	ShortWriteTokens int64 `json:"shortWrite"`
	LongWriteTokens  int64 `json:"longWrite"`
	OutputTokens     int64 `json:"output"`
	BaselineTokens   int64 `json:"untouched"`
}

// ObservedSavings is the part of SavingsTotals that comes from observed sessions, with the predicted cost under the
// configured mode.
type ObservedSavings struct {
	RequestCount    int64   `json:"requests"`
	Cost            float64 `json:"cost"`
	PredictedCost   float64 `json:"predictedCost"`
	PredictedSaving float64 `json:"wouldSave"`
}

func newSavingsTotals(total *rollup.Total) SavingsTotals {
	totals := SavingsTotals{
		RequestCount: total.RequestCount, Cost: total.Cost, BaselineCost: total.BaselineCost, Saving: total.ComputeSaving(),
		MissingUsageCount: max(0, total.MissingUsageCount), UnknownPriceCount: total.UnknownPriceCount, ErrorCount: total.ErrorCount, RoundCount: total.RoundCount, RecallCount: total.RecallCount,
		Tokens: SavingsTokens{total.PromptTokens, total.ReadTokens, total.WriteTokens - total.LongWriteTokens, total.LongWriteTokens, total.OutputTokens, total.BaselineTokens},
	}
	if total.ObservedCounts.RequestCount > 0 {
		totals.ObservedSavings = &ObservedSavings{total.ObservedCounts.RequestCount, total.ObservedCounts.Cost, total.ObservedCounts.PredictedCost, total.PredictSaving()}
	}
	return totals
}

// NewSavingsReport aggregates costLedger by groupBy, which must be a key of SavingsKeyFuncs.
func NewSavingsReport(costLedger *rollup.Ledger, groupBy string) *SavingsReport {
	total, groups := costLedger.ComputeTotal(), costLedger.GroupBy(SavingsKeyFuncs[groupBy])
	report := &SavingsReport{
		GroupBy: groupBy, Total: newSavingsTotals(&total), Groups: make([]SavingsGroup, len(groups)),
		UnpricedModels: costLedger.ListUnpricedModels(), Experiment: experiment.Compare(costLedger), Notes: BuildSavingsNotes(costLedger, &total),
	}
	for i, group := range groups {
		report.Groups[i] = SavingsGroup{group.Key, newSavingsTotals(group)}
	}
	return report
}

// BuildSavingsNotes returns the exclusions and assumptions that apply to total, the total of costLedger.
func BuildSavingsNotes(costLedger *rollup.Ledger, total *rollup.Total) []string {
	notes := []string{}
	if total.MissingUsageCount > 0 {
		notes = append(notes, fmt.Sprintf("Usage is missing for %s, which the totals exclude: still running, or never reported.", formatRequestCount(total.MissingUsageCount)))
	}
	if total.UnknownPriceCount > 0 {
		notes = append(notes, fmt.Sprintf("The price of %s is unknown, so the default price is used for %s; set inputPrice in modelTable.", formatModelList(costLedger.ListUnpricedModels()), formatRequestCount(total.UnknownPriceCount)))
	}
	if costLedger.IsDamaged {
		notes = append(notes, "Some stored totals are damaged and excluded; restore the blob streams from a backup.")
	}
	return notes
}

func formatRequestCount(count int64) string { return textfmt.FormatCount(int(count), "request") }

func formatModelList(models []string) string {
	const maxListedModels = 5
	var quotedNames []string
	for _, model := range models[:min(len(models), maxListedModels)] {
		if model == "" {
			quotedNames = append(quotedNames, "an unnamed model")
		} else {
			quotedNames = append(quotedNames, fmt.Sprintf("%q", model))
		}
	}
	if len(models) > maxListedModels {
		quotedNames = append(quotedNames, textfmt.FormatCount(len(models)-maxListedModels, "further model"))
	}
	return strings.Join(quotedNames, ", ")
}
