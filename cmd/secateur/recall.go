package main

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/secateur/secateur/internal/cli"
	"github.com/secateur/secateur/internal/format"
	"github.com/secateur/secateur/internal/natsutil"
	"github.com/secateur/secateur/internal/store"
	"github.com/secateur/secateur/internal/textfmt"
	"github.com/secateur/secateur/internal/wire"
)

// newMissingBodyError returns the error for a message of session whose body the store did not return. It distinguishes
// a lost body from one that was never stored.
func newMissingBodyError(session *store.Session, digest wire.Digest, description string) error {
	if session.HasStoredBody(digest) {
		return fmt.Errorf("the body of %s was stored and is lost; `replayer --verify` lists the losses, and a gateway that sends the full history stores the body again", description)
	}
	return fmt.Errorf("the body of %s is not stored: a worker with --store-bodies=false stores only sizes and decisions", description)
}

func newRecallCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "recall SESSION RESULT",
		Short: "Print the original of a pruned tool result",
		Long: `Print a tool result's JSON exactly as it was sent. RESULT is the result id from an audit event,
or from the replacements that "secateur session" lists.`,
		Example: "  secateur recall agent:main:main 5d41402abc4b2a76-0 --text",
		Args:    cli.Args("SESSION", "RESULT"),
	}
	asText := cmd.Flags().Bool("text", false, "print the result's text instead of its JSON")
	connector := addConnectionFlags(cmd, natsutil.DefaultURL)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		return connector.withSession(cmd, args[0], func(ctx context.Context, sessionStore *store.Store, session *store.Session) error {
			resultBytes, text, err := readOriginalResult(ctx, sessionStore, session, args[1])
			if err != nil {
				return err
			}
			if *asText {
				resultBytes = []byte(text)
			}
			if textfmt.IsTerminal(cmd.OutOrStdout()) {
				resultBytes = append(resultBytes, '\n')
			}
			return textfmt.WriteData(cmd.OutOrStdout(), resultBytes)
		})
	}
	return cmd
}

func readOriginalResult(ctx context.Context, sessionStore *store.Store, session *store.Session, resultID string) (resultBytes []byte, text string, err error) {
	description := fmt.Sprintf("result %.64q", resultID)
	digest, ordinal, err := format.ParseResultID(resultID)
	if err != nil {
		return nil, "", fmt.Errorf("%w (%w)", newNotFoundError(ctx, sessionStore, description), err)
	}
	location, hasLocation := session.FindBodyLocation(digest)
	if !hasLocation && !containsMessage(session.State, digest) {
		return nil, "", newNotFoundError(ctx, sessionStore, description)
	}
	location.Digest = digest // A session with many bodies may have evicted this location, which leaves location.Digest unset.
	bodyByDigest, err := sessionStore.ReadBodiesAt(ctx, session.Token, location)
	if err != nil {
		return nil, "", err
	}
	message, found := bodyByDigest[digest]
	if !found {
		return nil, "", newMissingBodyError(session, digest, description)
	}
	if resultBytes, text, err = format.ExtractResultText(message, ordinal); err != nil {
		return nil, "", fmt.Errorf("%w (%w)", newNotFoundError(ctx, sessionStore, description), err)
	}
	return resultBytes, text, nil
}
