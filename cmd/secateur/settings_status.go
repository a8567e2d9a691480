package main

import (
	"context"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	"github.com/dustin/go-humanize/english"

	"github.com/secateur/secateur/internal/rollup"
	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/settingsstatus"
	"github.com/secateur/secateur/internal/store"
	"github.com/secateur/secateur/internal/textfmt"
)

func writeSettingsStatus(output io.Writer, version uint64, statuses []settingsstatus.Status) {
	var upToDateCount int
	var lines []string
	sourcesBySetting := map[string][]string{}
	for _, status := range statuses {
		switch {
		case status.Version == nil:
		case *status.Version >= version:
			upToDateCount++
		default:
			lines = append(lines, fmt.Sprintf("Still at version %d: %s; see its log for the cause", *status.Version, status.ProcessName))
		}
		for _, setting := range status.ShadowedByFile {
			sourcesBySetting[setting] = append(sourcesBySetting[setting], "--config or --mode of "+status.ProcessName)
		}
		for _, setting := range status.ShadowedByRequests {
			sourcesBySetting[setting] = append(sourcesBySetting[setting], "per-request settings seen in the last 10 minutes, for those requests only")
		}
	}
	if upToDateCount > 0 {
		lines = append(lines, "In effect on "+english.Plural(upToDateCount, "worker", ""))
	} else if len(lines) == 0 {
		lines = append(lines, "No worker replied. Workers read the settings at startup and every second; workers that write format version 1 never read them")
	}
	for _, setting := range slices.Sorted(maps.Keys(sourcesBySetting)) {
		slices.Sort(sourcesBySetting[setting])
		lines = append(lines, fmt.Sprintf("Shadowed: %s, from %s", setting, strings.Join(slices.Compact(sourcesBySetting[setting]), "; ")))
	}
	for _, line := range lines {
		fmt.Fprintln(output, textfmt.EscapeLine(line))
	}
}

// warnOfUnknownTenants prints a warning for each tenant in values that has no ledger entry, because the settings of a
// misspelled tenant have no effect. It prints nothing if the ledger cannot be read.
func warnOfUnknownTenants(ctx context.Context, output io.Writer, sessionStore *store.Store, values *settings.Defaults) {
	if len(values.Tenants) == 0 {
		return
	}
	ledgerData, err := rollup.NewReader(sessionStore).Read(ctx, rollup.Filter{})
	if err != nil {
		return
	}
	tenantTotals := ledgerData.GroupBy(rollup.KeyByTenant)
	for _, tenant := range slices.Sorted(maps.Keys(values.Tenants)) {
		if !slices.ContainsFunc(tenantTotals, func(total *rollup.Total) bool { return total.Key == tenant }) {
			fmt.Fprintf(output, "No request of the tenant %q is in the ledger yet; names are case-sensitive\n", tenant)
		}
	}
}
