package main

import (
	"context"
	"fmt"
	"io"
	"regexp"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/spf13/cobra"

	"github.com/secateur/secateur/cmd/secateur/internal/audit"
	"github.com/secateur/secateur/internal/cli"
	"github.com/secateur/secateur/internal/natsutil"
	"github.com/secateur/secateur/internal/report"
	"github.com/secateur/secateur/internal/textfmt"
	"github.com/secateur/secateur/internal/usageerr"
	"github.com/secateur/secateur/subjects"
)

var durableNamePattern = regexp.MustCompile(`^[A-Za-z0-9_-]{1,64}$`)

func newAuditCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "audit",
		Short: "Follow the audit events on pruning.cleared",
		Long: `Print an event for each round, rollback, server-side clearing and settings change, until interrupted.
By default only new events are printed.

--since and --until refer to the time at which the server stored the event. They accept a timestamp
(2027-01-15T08:00:00Z), a date (2027-01-15, at 00:00 UTC), or a duration before now (90m, 2d).`,
		Example: `  secateur audit
  secateur audit --session agent:main:main --since 2d --no-follow
  secateur audit --durable archive --json >> audit.jsonl`,
		Args: cli.Args(),
	}
	query, flags := audit.Query{Session: subjects.AnySession}, cmd.Flags()
	flags.BoolVar(&query.FromStart, "from-start", false, "start with the oldest stored event")
	flags.StringVar(&query.DurableName, "durable", "", "resume from the position stored under this `name`; a new name starts with the oldest event")
	sessionID := flags.String("session", "", "print only the events of the session with this `id`")
	flags.Var((*cli.TimeFlag)(&query.Since), "since", "start at this `time`")
	flags.Var((*cli.TimeFlag)(&query.Until), "until", "stop at this `time`; implies --no-follow")
	noFollow := flags.Bool("no-follow", false, "print the stored events and exit")
	asJSON := flags.Bool("json", false, "print one JSON object for each event")
	connector := addConnectionFlags(cmd, natsutil.DefaultURL)
	cmd.RunE = func(cmd *cobra.Command, _ []string) (err error) {
		if flags.Changed("session") {
			if query.Session, err = encodeSessionID(*sessionID); err != nil {
				return err
			}
		}
		if flags.Changed("durable") && !durableNamePattern.MatchString(query.DurableName) {
			return usageerr.Errorf("--durable must be a name of at most 64 letters, digits, - and _, got %q", query.DurableName)
		}
		if !query.Until.IsZero() && query.Until.Before(query.Since) {
			return usageerr.Errorf("--until %s is before --since %s", query.Until.Format(time.RFC3339), query.Since.Format(time.RFC3339))
		}
		query.Follow = !*noFollow && query.Until.IsZero()
		query.FromStart = query.FromStart || !query.Follow
		writeEntry := writeAuditEntry
		if *asJSON {
			writeEntry = writeJSONLine[audit.Entry]
		}
		err = connector.withConn(cmd, func(ctx context.Context, nc *nats.Conn) error {
			return audit.Read(ctx, nc, query, connector.newLogger(), func(entry *audit.Entry) error { return writeEntry(cmd.OutOrStdout(), entry) })
		})
		// An interrupt is the normal way to exit follow mode, so it is not an error.
		if query.Follow && cmd.Context().Err() != nil {
			err = nil
		}
		return err
	}
	return cmd
}

func writeAuditEntry(output io.Writer, entry *audit.Entry) error {
	if entry.Settings != nil {
		_, err := fmt.Fprintf(output, "%s  %s\n", entry.StoredAt.Format(time.RFC3339), report.FormatSettingsChange(entry.Settings))
		return err
	}
	var text strings.Builder
	fmt.Fprintf(&text, "%s  %s  %s\n", entry.StoredAt.Format(time.RFC3339), textfmt.EscapeLine(entry.Session), report.FormatEventHeadline(&entry.Event))
	for _, result := range entry.Results {
		fmt.Fprintf(&text, "  %s\n", report.FormatEventResult(result))
	}
	_, err := io.WriteString(output, text.String())
	return err
}
