package main

import (
	"context"
	"fmt"
	"io"
	"text/tabwriter"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/secateur/secateur/internal/cli"
	"github.com/secateur/secateur/internal/natsutil"
	"github.com/secateur/secateur/internal/report"
	"github.com/secateur/secateur/internal/store"
	"github.com/secateur/secateur/internal/textfmt"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/pipeline"
)

type sessionReport struct {
	Session string `json:"session"`
	pipeline.Summary
}

func newSessionCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "session ID",
		Short:   "Show a session's TTL clock, settings, branches, replacements and latest decisions",
		Example: "  secateur session agent:main:main\n  secateur session agent:main:main --json",
		Args:    cli.Args("ID"),
	}
	asJSON := cmd.Flags().Bool("json", false, "print one JSON object")
	branchSelector := addBranchFlag(cmd)
	connector := addConnectionFlags(cmd, natsutil.DefaultURL)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		return connector.withSession(cmd, args[0], func(_ context.Context, _ *store.Store, session *store.Session) error {
			summary, err := branchSelector.summarizeSelectedBranch(args[0], session.State)
			if err != nil {
				return err
			}
			details := &sessionReport{args[0], summary}
			if *asJSON {
				return writeJSONLine(cmd.OutOrStdout(), details)
			}
			return details.writeText(cmd.OutOrStdout())
		})
	}
	return cmd
}

func (r *sessionReport) writeText(output io.Writer) error {
	clockText, configText := "not set: no request has succeeded yet", []byte("no session settings: the workers' settings file applies")
	if r.LastCacheAccessMs != 0 {
		clockText = formatUnixMs(r.LastCacheAccessMs)
	}
	if r.Config != nil {
		var err error
		if configText, err = wire.JSON.Marshal(r.Config); err != nil {
			return err
		}
	}
	table := tabwriter.NewWriter(output, 0, 0, 2, ' ', 0)
	fmt.Fprintf(table, "Session\t%s\n", textfmt.EscapeLine(r.Session))
	fmt.Fprintf(table, "History\t%d %s messages; the view has %s chars\n", r.MessageCount, textfmt.EscapeLine(string(r.Format)), humanize.Comma(r.Chars))
	fmt.Fprintf(table, "Clock\t%s\n", clockText)
	fmt.Fprintf(table, "Settings\t%s\n", textfmt.EscapeLine(string(configText)))
	if r.DropBlock {
		fmt.Fprint(table, "Thinking\tgateways are instructed to send drop_block\n")
	}
	if r.IsRestored {
		fmt.Fprint(table, "Restored\tpruned results were restored, and pruning is disabled\n")
	}
	for _, model := range r.RejectingModels {
		fmt.Fprintf(table, "Rejected\tthe provider rejected an edited request, so rounds are disabled for %s\n", textfmt.EscapeLine(model))
	}
	for _, capability := range r.DisabledCapabilities {
		fmt.Fprintf(table, "Disabled\t%s\n", textfmt.EscapeLine(capability.Reason))
	}
	if description := report.DescriptionByGroup[r.Group]; description != "" {
		fmt.Fprintf(table, "Group\t%s: %s\n", r.Group, description)
	}
	r.writeBranches(table)
	fmt.Fprintf(table, "\nReplacements: %d\n", len(r.Replacements))
	for _, replacement := range r.Replacements {
		fmt.Fprintf(table, "  %s\n", report.FormatEventResult(wire.EventResult(replacement)))
	}
	fmt.Fprint(table, "\nLatest decisions, oldest first:\n")
	for _, decision := range r.Decisions {
		fmt.Fprintf(table, "  %s\t%s\t%s", formatUnixMs(decision.TimestampMs), textfmt.EscapeLine(string(decision.Reason)), report.FormatSizeChange(decision.CharsBefore, decision.CharsAfter))
		if decision.ColdAtMs != 0 {
			fmt.Fprintf(table, "; cold from %s", formatUnixMs(decision.ColdAtMs))
		}
		if payback := decision.Payback; payback != nil {
			fmt.Fprintf(table, "; %d of %d tokens removable, reread cost %d, rewrite cost %d input tokens",
				payback.RemovableTokens, payback.PromptTokens, payback.RereadCost, payback.RewriteCost)
		}
		fmt.Fprintln(table)
	}
	return table.Flush()
}

func (r *sessionReport) writeBranches(table io.Writer) {
	if len(r.Branches) < 2 {
		return
	}
	fmt.Fprintf(table, "\nBranches: %d. The other sections describe branch %d; select another with --branch.\n", len(r.Branches), r.BranchID)
	for _, branch := range r.Branches {
		parentText, lastRequestText := "", "-"
		if branch.ParentID != nil {
			parentText = fmt.Sprint("from ", *branch.ParentID)
		}
		if branch.LastRequestMs != 0 {
			lastRequestText = formatUnixMs(branch.LastRequestMs)
		}
		fmt.Fprintf(table, "  %d\t%s\t%s\t%d messages, %d replacements, %s chars\n", branch.ID, parentText, lastRequestText, branch.MessageCount, branch.ReplacementCount, humanize.Comma(branch.Chars))
	}
}

func formatUnixMs(timestampMs int64) string {
	return time.UnixMilli(timestampMs).UTC().Format(time.RFC3339)
}
