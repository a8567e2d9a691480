package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"sync/atomic"

	"github.com/nats-io/nats.go"
	"github.com/rs/zerolog"
	"github.com/spf13/cobra"

	"github.com/secateur/secateur/internal/cli"
	"github.com/secateur/secateur/internal/natsutil"
	"github.com/secateur/secateur/internal/store"
	"github.com/secateur/secateur/internal/textfmt"
	"github.com/secateur/secateur/internal/usageerr"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/subjects"
)

// poolConnector connects a command to the pool that its flags select.
type poolConnector struct {
	natsOptions natsutil.Options
	newLogger   func() zerolog.Logger
	// runPoolDir is the data directory of a `secateur run` pool, from --run-pool, or empty.
	runPoolDir string
	// isUserPool is set when connect uses a `secateur run` pool, which other OS users must not read.
	isUserPool atomic.Bool
}

func addConnectionFlags(cmd *cobra.Command, defaultURL string) *poolConnector {
	connector := &poolConnector{}
	// Keep declaration order, so the command's specific flags come first in the help text.
	cmd.Flags().SortFlags = false
	cli.AddNATSFlags(cmd.Flags(), &connector.natsOptions, defaultURL)
	if defaultURL != "" {
		cmd.Flags().StringVar(&connector.runPoolDir, runPoolFlagName, "", "use the pool of secateur run in this data `directory`")
	}
	connector.newLogger = cli.AddLogFlags(cmd.Flags())
	return connector
}

// withConn connects and calls action. It cancels the context of action on the first NATS permission violation.
func (c *poolConnector) withConn(cmd *cobra.Command, action func(context.Context, *nats.Conn) error) error {
	nc, disconnect, err := c.connect(cmd)
	if err != nil {
		return err
	}
	defer disconnect()
	ctx, stop := natsutil.WithPermissionCancel(cmd.Context(), nc)
	defer stop()
	err = action(ctx, nc)
	if cause := context.Cause(ctx); err != nil && errors.Is(cause, nats.ErrPermissionViolation) {
		return fmt.Errorf("%w; authenticate as a user with permission to run %s, and pass that user's --nats-inbox-prefix", cause, cmd.Name())
	}
	return err
}

func (c *poolConnector) withStore(cmd *cobra.Command, action func(context.Context, *store.Store) error) error {
	return c.withConn(cmd, func(ctx context.Context, nc *nats.Conn) error {
		sessionStore, err := store.Open(ctx, nc)
		if err != nil {
			return err
		}
		return action(ctx, sessionStore)
	})
}

// withSession loads the session and calls action. It returns an error if the pool has no records for sessionID.
func (c *poolConnector) withSession(cmd *cobra.Command, sessionID string, action func(context.Context, *store.Store, *store.Session) error) error {
	token, err := encodeSessionID(sessionID)
	if err != nil {
		return err
	}
	return c.withStore(cmd, func(ctx context.Context, sessionStore *store.Store) error {
		session, err := sessionStore.Load(ctx, token)
		if err != nil {
			return err
		}
		if session.Number == 0 {
			return diagnoseMissingSession(ctx, sessionStore, token, sessionID)
		}
		return action(ctx, sessionStore, session)
	})
}

func encodeSessionID(sessionID string) (subjects.Token, error) {
	token, err := subjects.Encode(sessionID)
	if err != nil {
		return "", usageerr.Errorf("%w", err)
	}
	return token, nil
}

// diagnoseMissingSession returns the error for a session without records: a data loss error if the store detects or has
// recorded a loss, and otherwise a not-found error.
func diagnoseMissingSession(ctx context.Context, sessionStore *store.Store, token subjects.Token, sessionID string) error {
	description := fmt.Sprintf("session %q", sessionID)
	var lossErr error
	recordLoss := func(loss store.Loss) { lossErr = fmt.Errorf("%s was stored and is lost: %s", description, loss.Detail) }
	sessionStore.WatchLosses(store.LossWatcher{ReadOnly: true, Report: func(loss store.Loss, _ error) { recordLoss(loss) }})
	_, err := sessionStore.Load(ctx, token)
	if err = cmp.Or(err, sessionStore.ScanLosses(ctx, token, recordLoss), lossErr); err != nil {
		return err
	}
	return newNotFoundError(ctx, sessionStore, description)
}

// newNotFoundError returns an error that includes the pool's retention. An expired session leaves no data in the store,
// so it cannot be distinguished from one that never existed.
func newNotFoundError(ctx context.Context, sessionStore *store.Store, description string) error {
	retentionText := "no worker has recorded its --retention yet"
	if retention, found := sessionStore.ReadRetention(ctx); found && retention > 0 {
		retentionText = "the retention of idle sessions is " + textfmt.FormatDuration(retention)
	} else if found {
		retentionText = "the retention is unlimited, so only secateur forget removes a session"
	}
	return fmt.Errorf("%s is unknown or has expired; %s", description, retentionText)
}

func writeJSONLine[T any](w io.Writer, value *T) error {
	line, err := wire.JSON.Marshal(value)
	if err != nil {
		return err
	}
	return textfmt.WriteData(w, append(line, '\n'))
}
