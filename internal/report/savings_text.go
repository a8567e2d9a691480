package report

import (
	"bufio"
	"cmp"
	"fmt"
	"io"
	"text/tabwriter"

	"github.com/dustin/go-humanize"

	"github.com/secateur/secateur/internal/experiment"
	"github.com/secateur/secateur/internal/rollup"
	"github.com/secateur/secateur/internal/textfmt"
)

// The text report has up to four sections: the savings of each group with a total row, the predicted savings of
// observed sessions, the holdout comparison, and the notes. All output goes through one bufio.Writer, which retains the
// first write error, so only the final Flush is checked. Group keys and notes are escaped with textfmt.EscapeLine.

// WriteText writes the report to w as text tables.
func (s *SavingsReport) WriteText(w io.Writer) error {
	writer := bufio.NewWriter(w)
	if len(s.Groups) == 0 {
		fmt.Fprintln(writer, "The ledger has no such request yet. An entry is recorded for each model request that a proxy or gateway submits to the pool.")
	} else {
		rows := append(s.Groups[:len(s.Groups):len(s.Groups)], SavingsGroup{"total", s.Total})
		fmt.Fprintln(writer, "Input cost in US dollars. The baseline cost is an estimate, net of cache writes and recalls.")
		writeSavingsTable(writer, "requests\tcost\tbaseline\tsaved\tshare\t  "+s.GroupBy, rows, func(group *SavingsGroup) string {
			return formatSavingsColumns(group.RequestCount, group.Cost, group.BaselineCost, group.Saving, group.BaselineCost)
		})
		if s.Total.ObservedSavings != nil {
			fmt.Fprintln(writer, "\nObserved sessions were not modified. This table is a prediction, and is not included in the savings above.")
			writeSavingsTable(writer, "requests\tcost\tpredicted\twould save\tshare\t  "+s.GroupBy, rows, func(group *SavingsGroup) string {
				if observedSavings := group.ObservedSavings; observedSavings != nil {
					return formatSavingsColumns(observedSavings.RequestCount, observedSavings.Cost, observedSavings.PredictedCost, observedSavings.PredictedSaving, observedSavings.Cost)
				}
				return ""
			})
		}
	}
	if s.Experiment != nil {
		writeHoldoutComparison(writer, s.Experiment)
	}
	for _, note := range s.Notes {
		fmt.Fprintf(writer, "\n%s\n", textfmt.EscapeLine(note))
	}
	return writer.Flush()
}

// newSavingsTable starts a right-aligned table, so names belong in the last column. Write errors are reported by
// writer.Flush.
func newSavingsTable(writer *bufio.Writer, heading string) *tabwriter.Writer {
	table := tabwriter.NewWriter(writer, 0, 0, 2, ' ', tabwriter.AlignRight)
	fmt.Fprintf(table, "\n%s\n", heading)
	return table
}

func writeSavingsTable(writer *bufio.Writer, heading string, rows []SavingsGroup, formatCells func(*SavingsGroup) string) {
	table := newSavingsTable(writer, heading)
	for i := range rows {
		if text := formatCells(&rows[i]); text != "" {
			fmt.Fprintf(table, "%s\t  %s\n", text, textfmt.EscapeLine(cmp.Or(rows[i].Key, "(none)")))
		}
	}
	_ = table.Flush()
}

func formatSavingsColumns(requestCount int64, cost, comparedCost, saving, referenceCost float64) string {
	return humanize.Comma(requestCount) + "\t" + textfmt.FormatMoney(cost) + "\t" + textfmt.FormatMoney(comparedCost) + "\t" + textfmt.FormatMoney(saving) + "\t" + textfmt.FormatShare(saving, referenceCost)
}

func writeHoldoutComparison(writer *bufio.Writer, comparison *experiment.Comparison) {
	fmt.Fprintf(writer, "\nHoldout: %s against %s.\n", textfmt.FormatCount(comparison.TreatedCount, "treated session"), textfmt.FormatCount(comparison.ControlCount, "control session"))
	table := newSavingsTable(writer, "control\ttreated\tchange\t95% interval\t")
	for _, measure := range comparison.Measures {
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\t  %s\n", measure.FormatValue(measure.ControlValue), measure.FormatValue(measure.TreatedValue), measure.FormatChange(), measure.FormatInterval(), measure.Label)
	}
	_ = table.Flush()
	fmt.Fprintf(writer, "\n%s\n", comparison.Summary)
}

// FormatSavingsSummary summarizes costLedger in one sentence.
func FormatSavingsSummary(costLedger *rollup.Ledger) string {
	total := costLedger.ComputeTotal()
	var summary string
	switch saving := total.ComputeSaving(); {
	case total.RequestCount == 0:
		summary = "saved nothing: no request reported its usage"
	case total.ObservedCounts.RequestCount == total.RequestCount:
		summary = fmt.Sprintf("only observed, and would have saved %s (%s) of %s in input over %s", textfmt.FormatMoney(total.PredictSaving()), textfmt.FormatShare(total.PredictSaving(), total.Cost), textfmt.FormatMoney(total.Cost), formatRequestCount(total.RequestCount))
	default:
		summary = fmt.Sprintf("saved %s (%s) of %s in input over %s", textfmt.FormatMoney(saving), textfmt.FormatShare(saving, total.BaselineCost), textfmt.FormatMoney(total.BaselineCost), formatRequestCount(total.RequestCount))
	}
	if total.RecallCount > 0 {
		summary += ", after paying for " + textfmt.FormatCount(int(total.RecallCount), "recall")
	}
	if total.MissingUsageCount > 0 {
		summary += "; usage is missing for " + formatRequestCount(total.MissingUsageCount)
	}
	if total.UnknownPriceCount > 0 {
		summary += "; the price of " + formatModelList(costLedger.ListUnpricedModels()) + " is unknown, so the default price is used"
	}
	return summary
}
