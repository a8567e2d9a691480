package report

import (
	"bufio"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"fmt"
	"io"
	"slices"
	"text/tabwriter"

	"github.com/secateur/secateur/internal/simulate"
	"github.com/secateur/secateur/internal/textfmt"
)

// maxSessionRows keeps the session table within one screen. The JSON and HTML reports list every session.
const maxSessionRows = 20

// WriteSimulationJSON writes result to w as indented JSON.
func WriteSimulationJSON(w io.Writer, result *simulate.Result) error {
	// File names can contain invalid UTF-8.
	data, err := json.Marshal(result, jsontext.WithIndent("  "), jsontext.AllowInvalidUTF8(true))
	if err != nil {
		return err
	}
	return textfmt.WriteData(w, append(data, '\n'))
}

// WriteSimulationText writes the policy table, the session table, the assumptions and the recommended settings of
// result to w.
func WriteSimulationText(w io.Writer, result *simulate.Result) error {
	writer := bufio.NewWriter(w)
	sessions := sortSessionsByCost(result.Sessions)
	writePolicyTable(writer, result)
	fmt.Fprintln(writer)
	writeSessionTable(writer, sessions, result.Total)
	fmt.Fprintln(writer)
	for _, line := range append(slices.Clone(result.Assumptions), formatSimulationAccuracy(result.Total.RecordedUsage)) {
		if line != "" {
			fmt.Fprintln(writer, line)
		}
	}
	writeSimulationNotes(writer, sessions)
	if warning := formatServerClearingWarning(result.Total); warning != "" {
		fmt.Fprintf(writer, "\n%s\n", warning)
	}
	fmt.Fprintf(writer, "\n%s\nSave these settings as secateur.json, and pass --config secateur.json to `secateur run`, the proxy or the worker:\n\n%s\n",
		formatRecommendation(result), textfmt.EscapeLines(string(result.Settings)))
	return writer.Flush()
}

func writePolicyTable(writer io.Writer, result *simulate.Result) {
	table := tabwriter.NewWriter(writer, 0, 0, 2, ' ', tabwriter.AlignRight)
	fmt.Fprint(table, "policy\tnet saving\tgross\tnet cost\tmisses\tmedian session\t>2% costlier\t>5% costlier\t\n")
	for _, mode := range listDisplayModes() {
		costTotals, distribution := mode.SelectCostTotals(result.Total), result.DistributionByMode[mode.Name]
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\t%d\t%s\t%s\t%s\t\n", mode.Name, textfmt.FormatPercent(costTotals.NetSaving), textfmt.FormatPercent(costTotals.Saving), textfmt.FormatMoney(costTotals.NetCost),
			costTotals.MissCount, textfmt.FormatPercent(distribution.Median), textfmt.FormatPercent(distribution.Over2PercentShare), textfmt.FormatPercent(distribution.Over5PercentShare))
	}
	table.Flush() // the buffered writer retains any error for the caller's Flush
}

// writeSessionTable prints the session name in the last column, so that its display width cannot misalign the other
// columns.
func writeSessionTable(writer io.Writer, sessions []simulate.Session, total simulate.Totals) {
	table := tabwriter.NewWriter(writer, 0, 0, 2, ' ', tabwriter.AlignRight)
	fmt.Fprint(table, "requests\tno pruning\t")
	for _, mode := range listDisplayModes() {
		fmt.Fprintf(table, "%s net\tgross\t", mode.Name)
	}
	fmt.Fprintln(table, "  session")
	writeRow := func(name string, totals simulate.Totals) {
		fmt.Fprintf(table, "%d\t%s\t", totals.RequestCount, textfmt.FormatMoney(totals.Baseline.Cost))
		for _, mode := range listDisplayModes() {
			fmt.Fprintf(table, "%s\t%s\t", textfmt.FormatPercent(mode.SelectCostTotals(totals).NetSaving), textfmt.FormatPercent(mode.SelectCostTotals(totals).Saving))
		}
		fmt.Fprintln(table, " ", textfmt.EscapeLine(name))
	}
	var remainingTotals simulate.Totals
	for i, session := range sessions {
		switch {
		case i >= maxSessionRows:
			remainingTotals.Add(session.Totals)
		case len(session.SubAgents) > 0:
			writeRow(session.Name+" with "+textfmt.FormatCount(len(session.SubAgents), "sub-agent"), session.Totals)
		default:
			writeRow(session.Name, session.Totals)
		}
	}
	if len(sessions) > maxSessionRows {
		writeRow(textfmt.FormatCount(len(sessions)-maxSessionRows, "smaller session"), remainingTotals)
	}
	writeRow("total", total)
	table.Flush() // the buffered writer retains any error for the caller's Flush
}

// writeSimulationNotes prints each distinct note once, with the first affected session and the count of the others.
func writeSimulationNotes(writer io.Writer, sessions []simulate.Session) {
	var notes []string
	sessionNamesByNote := map[string][]string{}
	for _, session := range sessions {
		for _, agent := range append([]simulate.Session{session}, session.SubAgents...) {
			for _, note := range agent.Notes {
				if sessionNames := sessionNamesByNote[note]; len(sessionNames) == 0 {
					notes = append(notes, note)
				} else if sessionNames[len(sessionNames)-1] == session.Name {
					continue
				}
				sessionNamesByNote[note] = append(sessionNamesByNote[note], session.Name)
			}
		}
	}
	if len(notes) > 0 {
		fmt.Fprintln(writer, "\nNotes:")
	}
	for _, note := range notes {
		sessionLabel := sessionNamesByNote[note][0]
		if otherCount := len(sessionNamesByNote[note]) - 1; otherCount > 0 {
			sessionLabel += " and " + textfmt.FormatCount(otherCount, "other")
		}
		fmt.Fprintln(writer, " ", textfmt.EscapeLine(sessionLabel+": "+note))
	}
}
