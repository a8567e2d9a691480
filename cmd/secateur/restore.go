package main

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/dustin/go-humanize/english"
	"github.com/spf13/cobra"

	"github.com/secateur/secateur/internal/engine"
	"github.com/secateur/secateur/internal/natsutil"
	"github.com/secateur/secateur/internal/store"
	"github.com/secateur/secateur/internal/textfmt"
	"github.com/secateur/secateur/subjects"
)

const (
	restoreTimeout = 30 * time.Second
	restoreWarning = `Warning: the session's next request invalidates the prompt cache, and may overflow the context window.
On a model that binds its thinking to the history, the request carries drop_block, so the thinking since the first round is lost.`
)

func newRestoreCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "restore {SESSION | --tenant NAME}",
		Short:   "Restore a session's pruned results, and disable further pruning",
		Long:    "Roll back every round of a session, on all its branches, and disable further rounds.\n\n" + restoreWarning,
		Example: "  secateur restore agent:main:main\n  secateur restore --tenant acme",
	}
	tenant := addTenantFlag(cmd)
	connector := addConnectionFlags(cmd, natsutil.DefaultURL)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		printWarningOnce := sync.OnceFunc(func() { fmt.Fprintln(cmd.ErrOrStderr(), restoreWarning) })
		restoreAndPrint := func(ctx context.Context, sessionStore *store.Store, session *store.Session, sessionID string) error {
			roundCount, err := restoreSession(ctx, sessionStore, session, sessionID)
			if err != nil {
				return err
			}
			if roundCount > 0 {
				printWarningOnce()
			}
			_, err = fmt.Fprintf(cmd.OutOrStdout(), "Restored session %s: %s rolled back, and further rounds disabled\n", textfmt.EscapeLine(sessionID), english.Plural(roundCount, "round", ""))
			return err
		}
		if len(args) == 1 {
			return connector.withSession(cmd, args[0], func(ctx context.Context, sessionStore *store.Store, session *store.Session) error {
				return restoreAndPrint(ctx, sessionStore, session, args[0])
			})
		}
		return connector.withStore(cmd, func(ctx context.Context, sessionStore *store.Store) error {
			return forEachTenantSession(ctx, sessionStore, *tenant, func(token subjects.Token, sessionID string) error {
				session, err := sessionStore.Load(ctx, token)
				if err != nil || session.Number == 0 { // The session may have expired since it was listed.
					return err
				}
				return restoreAndPrint(ctx, sessionStore, session, sessionID)
			})
		})
	}
	return cmd
}

// restoreSession appends a restore record with the same compare-and-set that workers use, so a worker detects the
// record when its next append conflicts. On ErrConflict it backs off, catches up and retries until restoreTimeout. It
// returns the number of rounds rolled back.
func restoreSession(ctx context.Context, sessionStore *store.Store, session *store.Session, sessionID string) (roundCount int, err error) {
	ctx, cancel := context.WithTimeout(ctx, restoreTimeout)
	defer cancel()
	for attempt := 0; ; attempt++ {
		if session.Number == 0 {
			return 0, newNotFoundError(ctx, sessionStore, fmt.Sprintf("session %q", sessionID))
		}
		step := new(engine.Engine).DecideRestore(session.State, time.Now().UnixMilli())
		if step.Record == nil {
			return 0, nil
		}
		for i := range step.Events {
			step.Events[i].Session = sessionID
		}
		if err := sessionStore.Append(ctx, session, &step); !errors.Is(err, store.ErrConflict) {
			return len(step.Events), err
		}
		if natsutil.SleepWithBackoff(ctx, attempt) != nil {
			return 0, fmt.Errorf("restore session %q: append conflicted with concurrent requests in %d attempts; run restore again", sessionID, attempt+1)
		}
		if err := sessionStore.CatchUp(ctx, session); err != nil {
			return 0, err
		}
	}
}
