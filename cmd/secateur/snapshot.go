package main

import (
	"context"
	"encoding/json/jsontext"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/secateur/secateur/internal/cli"
	"github.com/secateur/secateur/internal/natsutil"
	"github.com/secateur/secateur/internal/store"
	"github.com/secateur/secateur/internal/textfmt"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/kv"
	"github.com/secateur/secateur/pipeline"
)

// snapshotReport is a session's entry in the KV bucket.
type snapshotReport struct {
	Bucket   string    `json:"bucket"`
	Key      string    `json:"key"`
	StoredAt time.Time `json:"storedAt"`
	// LogSequence is the stream sequence of the last record that State includes.
	LogSequence uint64           `json:"logSequence"`
	State       pipeline.Summary `json:"state"`
}

func newSnapshotCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "snapshot ID",
		Short: "Print a session's entry in the KV bucket as JSON",
		Long: `Print a session's entry in the KV bucket ` + kv.Bucket + ` as JSON: its settings, TTL clock and replacements.

The session's log is not read, so the entry can be older than the state that "secateur session" shows.`,
		Example: "  secateur snapshot agent:main:main",
		Args:    cli.Args("ID"),
	}
	branchSelector := addBranchFlag(cmd)
	connector := addConnectionFlags(cmd, natsutil.DefaultURL)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		sessionID := args[0]
		token, err := encodeSessionID(sessionID)
		if err != nil {
			return err
		}
		return connector.withStore(cmd, func(ctx context.Context, sessionStore *store.Store) error {
			entry, state, err := sessionStore.ReadSnapshot(ctx, token)
			if err != nil {
				return fmt.Errorf("read the entry of session %q in %s: %w", sessionID, kv.Bucket, err)
			}
			if state == nil {
				return fmt.Errorf("session %q has no entry in %s, or that bucket does not exist; "+
					"a worker writes the entry after a round, and `replayer` writes it for every stored session", sessionID, kv.Bucket)
			}
			summary, err := branchSelector.summarizeSelectedBranch(sessionID, state)
			if err != nil {
				return err
			}
			var text jsontext.Value
			if text, err = wire.JSON.Marshal(&snapshotReport{kv.Bucket, string(token), entry.WrittenAt.UTC(), entry.Sequence, summary}); err != nil {
				return err
			}
			if err := text.Indent(jsontext.WithIndent("  ")); err != nil {
				return err
			}
			return textfmt.WriteData(cmd.OutOrStdout(), append(text, '\n'))
		})
	}
	return cmd
}
