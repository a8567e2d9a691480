// Command replayer rebuilds the sessions' snapshots from the log stream. replayCommand holds its flags and
// prints the report.
package main

import (
	"cmp"
	"context"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/rs/zerolog"
	"github.com/spf13/cobra"
	"golang.org/x/time/rate"

	"github.com/secateur/secateur/internal/cli"
	"github.com/secateur/secateur/internal/natsutil"
	"github.com/secateur/secateur/internal/store"
	"github.com/secateur/secateur/internal/store/replay"
	"github.com/secateur/secateur/internal/textfmt"
	"github.com/secateur/secateur/internal/usageerr"
	"github.com/secateur/secateur/subjects"
)

type replayCommand struct {
	natsOptions                    natsutil.Options
	sessionID                      string
	isDryRun, shouldVerify, asJSON bool
	shouldAcknowledge              bool
}

func main() {
	var replayCmd replayCommand
	root := &cobra.Command{
		Use:   "replayer",
		Short: "Rebuild the sessions' state in KV from the log stream",
		Long: `Rebuild the sessions' state in KV from the log stream, and recreate the bucket
if it was deleted. It is safe to run concurrently with live workers.

The exit code is 1 if a session is damaged, or if --verify finds an incorrect snapshot
or a data loss. A loss record persists until --acknowledge removes it.`,
		Example: `  replayer --nats-url nats://127.0.0.1:4222
  replayer --verify --json
  replayer --session agent:main:main --dry-run`,
		Args: cli.Args(),
	}
	flags := root.Flags()
	flags.StringVar(&replayCmd.sessionID, "session", "", "`id` of a single session to replay (default: all)")
	flags.BoolVar(&replayCmd.isDryRun, "dry-run", false, "report the snapshots that would be written, without writing")
	flags.BoolVar(&replayCmd.shouldVerify, "verify", false, "write nothing, and fail if data was lost or a snapshot differs from the replayed state")
	flags.BoolVar(&replayCmd.shouldAcknowledge, "acknowledge", false, "remove the loss records that this run lists")
	flags.BoolVar(&replayCmd.asJSON, "json", false, "print the report as JSON")
	cli.AddNATSFlags(flags, &replayCmd.natsOptions, natsutil.DefaultURL)
	newLogger := cli.AddLogFlags(flags)
	root.RunE = func(command *cobra.Command, _ []string) error {
		options := replay.Options{ReadOnly: replayCmd.isDryRun || replayCmd.shouldVerify, ShouldAcknowledge: replayCmd.shouldAcknowledge}
		if options.ReadOnly && replayCmd.shouldAcknowledge {
			return usageerr.Errorf("--acknowledge modifies the store, so it cannot be combined with --verify or --dry-run")
		}
		if flags.Changed("session") || replayCmd.sessionID != "" {
			var err error
			if options.Session, err = subjects.Encode(replayCmd.sessionID); err != nil {
				return usageerr.Errorf("--session: %v", err)
			}
		}
		report, err := replayCmd.replaySessions(command.Context(), options, newLogger())
		if err != nil {
			return err
		}
		return replayCmd.reportResult(command.OutOrStdout(), &report)
	}
	cli.Main(root)
}

func (c *replayCommand) replaySessions(ctx context.Context, options replay.Options, log zerolog.Logger) (report replay.Report, err error) {
	nc, err := c.natsOptions.Connect(ctx, "secateur-replayer", log)
	if err != nil {
		return report, err
	}
	defer nc.Close()
	ctx, stop := natsutil.WithPermissionCancel(ctx, nc)
	defer stop()
	progressLimiter := rate.Sometimes{Interval: 2 * time.Second}
	progressLimiter.Do(func() {}) // Skip the first progress line, which could be mistaken for the total after one session.
	options.OnProgress = func(report *replay.Report) {
		progressLimiter.Do(func() {
			log.Info().Int("sessions", report.SessionCount).Int("records", report.RecordCount).Msg("replaying")
		})
	}
	options.OnLoss = func(loss store.Loss) { loss.Log(log) }
	sessionStore, err := store.Open(ctx, nc)
	if err == nil {
		report, err = replay.Run(ctx, sessionStore, options)
	}
	if cause := context.Cause(ctx); errors.Is(cause, nats.ErrPermissionViolation) {
		err = fmt.Errorf("the NATS user lacks permission to replay; authenticate as an administrator: %w", cause)
	}
	return report, err
}

// reportResult prints report. It returns an error for damaged sessions and, with --verify, for losses and incorrect
// snapshots.
func (c *replayCommand) reportResult(output io.Writer, report *replay.Report) error {
	if c.asJSON {
		if err := json.MarshalEncode(jsontext.NewEncoder(output, jsontext.AllowInvalidUTF8(true)), report); err != nil {
			return err
		}
	} else {
		c.writeTextReport(output, report)
	}
	switch {
	case report.DamagedCount > 0:
		return fmt.Errorf("%d of %d sessions are damaged", report.DamagedCount, report.SessionCount)
	case c.shouldVerify && report.LossCount > 0:
		return fmt.Errorf("stored data was lost (losses: %d); after resolving the losses, run the replayer with --acknowledge", report.LossCount)
	case c.shouldVerify && report.WrongCount > 0:
		return fmt.Errorf("%d of %d snapshots are wrong; run the replayer without --verify to replace them", report.WrongCount, report.SessionCount)
	}
	return nil
}

func (c *replayCommand) writeTextReport(output io.Writer, report *replay.Report) {
	for _, problem := range report.Problems {
		fmt.Fprintf(output, "%s: %s: %s\n", textfmt.EscapeLine(problem.Session), problem.Kind, problem.Message)
	}
	for _, loss := range report.Losses {
		fmt.Fprintf(output, "%s: lost %s, found %s: %s\n", textfmt.EscapeLine(cmp.Or(loss.Session, loss.Stream)), textfmt.EscapeLine(string(loss.Kind)), loss.FoundAt.Format(time.RFC3339), textfmt.EscapeLine(loss.Detail))
	}
	fmt.Fprintf(output, "Read %d records of %d sessions. Snapshots: %d current, %d behind, %d missing, %d wrong. Damaged sessions: %d. Losses: %d.\n",
		report.RecordCount, report.SessionCount, report.CurrentCount, report.BehindCount, report.MissingCount, report.WrongCount, report.DamagedCount, report.LossCount)
	switch {
	case c.isDryRun:
		fmt.Fprintf(output, "Would write %d snapshots.\n", report.BehindCount+report.MissingCount+report.WrongCount)
	case !c.shouldVerify:
		fmt.Fprintf(output, "Wrote %s.\n", textfmt.FormatCount(report.WrittenCount, "snapshot"))
	}
}
