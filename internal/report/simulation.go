// Package report formats three kinds of report:
//   - The simulation report presents a simulate.Result through WriteSimulationText, WriteSimulationJSON and
//     WriteSimulationHTML.
//   - SavingsReport summarizes the ledger for `secateur savings`.
//   - FormatEventHeadline, FormatEventResult and FormatSettingsChange describe audit events.
package report

import (
	"cmp"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/dustin/go-humanize"

	"github.com/secateur/secateur/internal/simulate"
	"github.com/secateur/secateur/internal/textfmt"
)

// listDisplayModes returns simulate.Modes in display order, starting with the mode of `secateur run`.
func listDisplayModes() []simulate.Policy {
	modes := slices.Clone(simulate.Modes)
	slices.Reverse(modes)
	return modes
}

func formatMissCount(count int) string {
	if count == 1 {
		return "1 miss"
	}
	return humanize.Comma(int64(count)) + " misses"
}

// formatRecommendation returns one sentence that names result.BestMode and its saving.
func formatRecommendation(result *simulate.Result) string {
	for _, mode := range simulate.Modes {
		if bestTotals, baselineCost := mode.SelectCostTotals(result.Total), result.Total.Baseline.Cost; mode.Name == result.BestMode {
			return fmt.Sprintf("%s would have saved %s of %s (%s) net; gross, %s.",
				mode.Name, textfmt.FormatMoney(baselineCost-bestTotals.NetCost), textfmt.FormatMoney(baselineCost), textfmt.FormatPercent(bestTotals.NetSaving), textfmt.FormatPercent(bestTotals.Saving))
		}
	}
	return "No policy would have saved anything on these logs, net."
}

// formatServerClearingWarning returns a warning about the cost of OpenClaw's server-side clearing, or "" if total
// includes no request to an Anthropic model.
func formatServerClearingWarning(total simulate.Totals) string {
	const warning = "Warning: OpenClaw's server-side settings, which cache-ttl uses with an Anthropic key unless side is \"client\", may cost more than they save."
	switch serverClearing := total.ServerClearing; {
	case serverClearing.RequestCount == 0:
		return ""
	case serverClearing.Sticky.RoundCount+serverClearing.Sliding.RoundCount == 0:
		return warning + " On these logs they would have cleared nothing."
	default:
		return fmt.Sprintf("%s On these logs they would have %s net if Anthropic persists a clearing, and %s if Anthropic clears each request independently.",
			warning, formatSavingOrLoss(serverClearing.Sticky.NetSaving), formatSavingOrLoss(serverClearing.Sliding.NetSaving))
	}
}

func formatSavingOrLoss(saving float64) string {
	if saving < 0 {
		return "cost " + textfmt.FormatPercent(-saving) + " more"
	}
	return "saved " + textfmt.FormatPercent(saving)
}

// formatSimulationAccuracy compares the simulated baseline cost with the recorded cost. The result is "" if the logs
// record no usage.
func formatSimulationAccuracy(recordedUsage simulate.RecordedUsage) string {
	if recordedUsage.Cost == 0 {
		return ""
	}
	return fmt.Sprintf("For the %s with usage, the logs record %s; simulated without pruning they cost %s, a difference of %s.",
		textfmt.FormatCount(recordedUsage.RequestCount, "request"), textfmt.FormatMoney(recordedUsage.Cost), textfmt.FormatMoney(recordedUsage.SimulatedCost), textfmt.FormatPercent(recordedUsage.SimulatedCost/recordedUsage.Cost-1))
}

// sortSessionsByCost returns a copy of sessions in descending order of baseline cost, with the common directory removed
// from their names.
func sortSessionsByCost(sessions []simulate.Session) []simulate.Session {
	if len(sessions) == 0 {
		return nil
	}
	commonPrefix := sessions[0].Name
	for _, session := range sessions {
		for !strings.HasPrefix(session.Name, commonPrefix) {
			commonPrefix = commonPrefix[:len(commonPrefix)-1]
		}
	}
	commonPrefix = commonPrefix[:strings.LastIndexByte(commonPrefix, os.PathSeparator)+1]
	if len(commonPrefix) == 1 { // keep the separator if only the root directory is common
		commonPrefix = ""
	}
	return trimAndSortSessions(sessions, commonPrefix)
}

func trimAndSortSessions(sessions []simulate.Session, prefix string) []simulate.Session {
	sessions = slices.Clone(sessions)
	for i := range sessions {
		sessions[i].Name = strings.TrimPrefix(sessions[i].Name, prefix)
		sessions[i].SubAgents = trimAndSortSessions(sessions[i].SubAgents, prefix)
	}
	slices.SortStableFunc(sessions, func(a, b simulate.Session) int { return cmp.Compare(b.Baseline.Cost, a.Baseline.Cost) })
	return sessions
}
