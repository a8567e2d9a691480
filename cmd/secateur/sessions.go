package main

import (
	"context"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/secateur/secateur/internal/cli"
	"github.com/secateur/secateur/internal/natsutil"
	"github.com/secateur/secateur/internal/store"
	"github.com/secateur/secateur/internal/textfmt"
)

type sessionListing struct {
	Session       string    `json:"session"`
	RecordCount   uint64    `json:"records"`
	LastWriteTime time.Time `json:"lastWrite"`
}

func newSessionsCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "sessions",
		Short:   "List the sessions stored in the pool",
		Long:    "List the sessions stored in the pool, one per line: last write time, record count and id.",
		Example: "  secateur sessions\n  secateur sessions --json | jq -r .session",
		Args:    cli.Args(),
	}
	asJSON := cmd.Flags().Bool("json", false, "print one JSON object for each session")
	connector := addConnectionFlags(cmd, natsutil.DefaultURL)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		return connector.withStore(cmd, func(ctx context.Context, sessionStore *store.Store) error {
			for storedSession, err := range sessionStore.ListSessions(ctx) {
				if err != nil {
					return err
				}
				listing, err := buildSessionListing(ctx, sessionStore, storedSession)
				switch {
				case err != nil:
				case listing.LastWriteTime.IsZero(): // The session was deleted after it was listed.
				case *asJSON:
					err = writeJSONLine(cmd.OutOrStdout(), &listing)
				default:
					_, err = fmt.Fprintf(cmd.OutOrStdout(), "%s %7d records  %s\n",
						listing.LastWriteTime.Format(time.RFC3339), listing.RecordCount, textfmt.EscapeLine(listing.Session))
				}
				if err != nil {
					return err
				}
			}
			return nil
		})
	}
	return cmd
}

func buildSessionListing(ctx context.Context, sessionStore *store.Store, storedSession store.SessionListing) (sessionListing, error) {
	sessionID, err := storedSession.Token.Decode()
	if err != nil {
		return sessionListing{}, fmt.Errorf("decode session token %q: %w", storedSession.Token, err)
	}
	lastWriteTime, err := sessionStore.ReadLastWriteTime(ctx, storedSession.Token)
	return sessionListing{sessionID, storedSession.RecordCount, lastWriteTime.UTC()}, err
}
