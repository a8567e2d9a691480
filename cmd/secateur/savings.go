package main

import (
	"context"
	"time"

	"github.com/dustin/go-humanize/english"
	"github.com/nats-io/nats.go"
	"github.com/spf13/cobra"

	"github.com/secateur/secateur/internal/cli"
	"github.com/secateur/secateur/internal/natsutil"
	"github.com/secateur/secateur/internal/report"
	"github.com/secateur/secateur/internal/rollup"
	"github.com/secateur/secateur/internal/store"
	"github.com/secateur/secateur/internal/usageerr"
)

func newSavingsCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "savings",
		Short: "Show the actual cost, and the baseline cost without Secateur",
		Long: `Show the input cost that providers billed, and the baseline cost of the unpruned requests, from the pool's ledger.
The report also estimates the mode's savings in observed sessions, and compares the groups of a holdout.`,
		Example: "  secateur savings\n  secateur savings --by day --since 7d\n  secateur savings --by model --tenant search --json",
		Args:    cli.Args(),
	}
	var startTime cli.TimeFlag
	groupBy := cmd.Flags().String("by", "tenant", "group by tenant, model, day or session")
	cmd.Flags().Var(&startTime, "since", "exclude older entries: a timestamp, a date, or a duration such as 7d; a session's hourly totals are counted in full")
	tenant := cmd.Flags().String("tenant", "", "count only this tenant")
	asJSON := cmd.Flags().Bool("json", false, "print one JSON object")
	connector := addConnectionFlags(cmd, natsutil.DefaultURL)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if report.SavingsKeyFuncs[*groupBy] == nil {
			return usageerr.Errorf("--by is %q; it must be tenant, model, day or session", *groupBy)
		}
		return connector.withStore(cmd, func(ctx context.Context, sessionStore *store.Store) error {
			ledgerData, err := rollup.NewReader(sessionStore).Read(ctx, rollup.Filter{Tenant: *tenant, Since: time.Time(startTime)})
			if err != nil {
				return err
			}
			savingsReport := report.NewSavingsReport(ledgerData, *groupBy)
			if *asJSON {
				return writeJSONLine(cmd.OutOrStdout(), savingsReport)
			}
			return savingsReport.WriteText(cmd.OutOrStdout())
		})
	}
	return cmd
}

// summarizeSavings returns one line with the savings of sessionIDs since startTime. Its timeout is short because the
// user is waiting for the shell prompt.
func summarizeSavings(nc *nats.Conn, startTime time.Time, sessionIDs []string) string {
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Second)
	defer cancel()
	ctx, stop := natsutil.WithPermissionCancel(ctx, nc)
	defer stop()
	sessionStore, err := store.Open(ctx, nc)
	var ledgerData *rollup.Ledger
	if err == nil {
		ledgerData, err = rollup.NewReader(sessionStore).ReadEntries(ctx, rollup.Filter{Since: startTime}, sessionIDs...)
	}
	if err != nil {
		return "cannot read the ledger; run `secateur savings` to see the savings"
	}
	// Count the ledger's sessions, not sessionIDs: a conversation identified by its fingerprint has a different id
	// until its first tool result.
	return "served " + english.Plural(len(ledgerData.ListSessions("")), "session", "") + " and " + report.FormatSavingsSummary(ledgerData)
}
