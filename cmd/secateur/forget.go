package main

import (
	"context"
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"github.com/secateur/secateur/internal/natsutil"
	"github.com/secateur/secateur/internal/store"
	"github.com/secateur/secateur/internal/textfmt"
	"github.com/secateur/secateur/subjects"
)

func newForgetCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "forget {SESSION | --tenant NAME}",
		Short: "Delete a session's records, bodies and state",
		Long: `Permanently delete a session's records, bodies and state. Its audit events, which contain no message content,
remain until they expire. A gateway that still uses the session uploads its history again.`,
		Example: "  secateur forget agent:main:main\n  secateur forget --tenant acme",
	}
	tenant := addTenantFlag(cmd)
	connector := addConnectionFlags(cmd, natsutil.DefaultURL)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if len(args) == 0 {
			return connector.withStore(cmd, func(ctx context.Context, sessionStore *store.Store) error {
				return forEachTenantSession(ctx, sessionStore, *tenant, func(token subjects.Token, sessionID string) error {
					_, err := forgetSession(ctx, sessionStore, token, sessionID, cmd.OutOrStdout())
					return err
				})
			})
		}
		token, err := encodeSessionID(args[0])
		if err != nil {
			return err
		}
		return connector.withStore(cmd, func(ctx context.Context, sessionStore *store.Store) error {
			wasStored, err := forgetSession(ctx, sessionStore, token, args[0], cmd.OutOrStdout())
			if err != nil {
				return err
			}
			if !wasStored {
				return newNotFoundError(ctx, sessionStore, fmt.Sprintf("session %q", args[0]))
			}
			return printSubAgentSessions(ctx, sessionStore, args[0], cmd.ErrOrStderr())
		})
	}
	return cmd
}

func forgetSession(ctx context.Context, sessionStore *store.Store, token subjects.Token, sessionID string, output io.Writer) (wasStored bool, err error) {
	if wasStored, err = sessionStore.Forget(ctx, token); err != nil {
		return wasStored, fmt.Errorf("%w; run forget again to complete the deletion", err)
	}
	if wasStored {
		_, err = fmt.Fprintf(output, "Forgot session %s\n", textfmt.EscapeLine(sessionID))
	}
	return wasStored, err
}

// printSubAgentSessions prints the stored sessions whose ids a proxy derived from sessionID, such as those of
// sub-agents.
func printSubAgentSessions(ctx context.Context, sessionStore *store.Store, sessionID string, output io.Writer) error {
	for listing, err := range sessionStore.ListSessions(ctx) {
		if err != nil {
			return fmt.Errorf("list sub-agent sessions: %w", err)
		}
		if listedID, _ := listing.Token.Decode(); strings.HasPrefix(listedID, sessionID+"+") || strings.HasPrefix(listedID, sessionID+",") {
			fmt.Fprintf(output, "Sub-agent session %s is still stored; run forget on it separately\n", textfmt.EscapeLine(listedID))
		}
	}
	return nil
}
