package main

import (
	"context"
	"fmt"
	"slices"

	"github.com/spf13/cobra"

	"github.com/secateur/secateur/internal/cli"
	"github.com/secateur/secateur/internal/natsutil"
	"github.com/secateur/secateur/internal/store"
	"github.com/secateur/secateur/internal/textfmt"
)

func newExportCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "export SESSION",
		Short:   "Print a session's full, unpruned history, one message per line",
		Example: "  secateur export agent:main:main > history.jsonl",
		Args:    cli.Args("SESSION"),
	}
	branchSelector := addBranchFlag(cmd)
	connector := addConnectionFlags(cmd, natsutil.DefaultURL)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		return connector.withSession(cmd, args[0], func(ctx context.Context, sessionStore *store.Store, session *store.Session) error {
			summary, err := branchSelector.summarizeSelectedBranch(args[0], session.State)
			if err != nil {
				return err
			}
			digests, _ := session.State.ListBranchDigests(summary.BranchID)
			bodyByDigest, err := sessionStore.ReadBodies(ctx, session.Token, digests)
			if err != nil {
				return err
			}
			// Check all bodies before printing any, because partial output could be mistaken for the complete history.
			for i, digest := range digests {
				if bodyByDigest[digest] == nil {
					return newMissingBodyError(session, digest, fmt.Sprint("message ", i))
				}
			}
			for _, digest := range digests {
				if err := textfmt.WriteData(cmd.OutOrStdout(), formatJSONLine(bodyByDigest[digest])); err != nil {
					return err
				}
			}
			return nil
		})
	}
	return cmd
}

// formatJSONLine returns a copy of message as one newline-terminated line. Removing line breaks is safe because JSON
// allows them only between tokens.
func formatJSONLine(message []byte) []byte {
	return append(slices.DeleteFunc(slices.Clone(message), func(char byte) bool { return char == '\n' || char == '\r' }), '\n')
}
