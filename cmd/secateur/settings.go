package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/user"
	"strconv"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/spf13/cobra"

	"github.com/secateur/secateur/internal/cli"
	"github.com/secateur/secateur/internal/natsutil"
	"github.com/secateur/secateur/internal/report"
	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/settings/configfile"
	"github.com/secateur/secateur/internal/settingsstatus"
	"github.com/secateur/secateur/internal/store"
	"github.com/secateur/secateur/internal/textfmt"
	"github.com/secateur/secateur/internal/usageerr"
)

// settingsTimeout bounds each settings write, because a stream without a leader never replies.
const settingsTimeout = 15 * time.Second

func newSettingsCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "settings",
		Short: "Show, change and roll back the pool-wide settings",
		Long: `The pool's settings propagate to every worker, and so apply to every proxy's requests, within seconds.
Per-request settings and a --config file override them, except that the pool's
mode: "off" and observe: true take precedence over all other sources.`,
		Example: "  secateur settings set pool.json5\n  secateur settings get\n  secateur settings rollback",
		Args:    cli.Args(),
		RunE: func(*cobra.Command, []string) error {
			return usageerr.Errorf("missing subcommand: expected set FILE, get, rollback or history")
		},
	}
	cmd.AddCommand(newSettingsSetCommand(), newSettingsGetCommand(), newSettingsRollbackCommand(), newSettingsHistoryCommand())
	return cmd
}

func newSettingsSetCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "set FILE",
		Short:   "Validate a file, and replace the pool's settings with it",
		Long:    "Replace all of the pool's settings with a file in the --config format. An invalid file changes nothing.\nThe output lists the changed keys, and the keys shadowed by the files of running workers and proxies.",
		Example: `  echo '{mode: "payback", tenants: {acme: {mode: "off"}}}' > pool.json5 && secateur settings set pool.json5`,
		Args:    cli.Args("FILE"),
	}
	connector := addConnectionFlags(cmd, natsutil.DefaultURL)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if args[0] == "" {
			return usageerr.Errorf("FILE is empty; expected the path of a settings file")
		}
		values, err := configfile.Load(args[0])
		if err != nil {
			return fmt.Errorf("%w; nothing was changed", err)
		}
		return connector.changeSettings(cmd, func(_ context.Context, _ *store.Store, currentSettings, nextSettings *store.Settings) (*settings.Defaults, error) {
			nextSettings.RollbackVersion = currentSettings.Version
			return &values, nil
		})
	}
	return cmd
}

func newSettingsRollbackCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "rollback [VERSION]",
		Short: "Undo the last change, or roll back to VERSION",
		Long:  "Undo the last change to the pool's settings. Repeating the command undoes the preceding change. Each rollback creates a new version.",
		Args:  cli.Args("[VERSION]"),
	}
	connector := addConnectionFlags(cmd, natsutil.DefaultURL)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		requestedVersion, err := parseVersionArg(args)
		if err != nil {
			return err
		}
		return connector.changeSettings(cmd, func(ctx context.Context, sessionStore *store.Store, currentSettings, nextSettings *store.Settings) (*settings.Defaults, error) {
			if nextSettings.RolledBackTo = requestedVersion; requestedVersion == nil {
				hasNoSettings := currentSettings.Version == 0
				isInitialState := currentSettings.RollbackVersion == 0 && string(currentSettings.Text) == "{}"
				if hasNoSettings || isInitialState {
					return nil, errors.New("nothing to roll back: the pool has no settings and no earlier version")
				}
				nextSettings.RolledBackTo = &currentSettings.RollbackVersion
			}
			targetSettings, err := sessionStore.ReadSettingsVersion(ctx, *nextSettings.RolledBackTo)
			if err != nil {
				return nil, err
			}
			if nextSettings.RollbackVersion = targetSettings.RollbackVersion; requestedVersion != nil {
				nextSettings.RollbackVersion = currentSettings.Version
			}
			return targetSettings.Parse()
		})
	}
	return cmd
}

func newSettingsGetCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "get [VERSION]",
		Short:   "Print the pool's settings as JSON, in the format that set accepts",
		Example: "  secateur settings get > pool.json5",
		Args:    cli.Args("[VERSION]"),
	}
	cmd.Flags().Bool("json", false, "no effect: the output is always JSON")
	connector := addConnectionFlags(cmd, natsutil.DefaultURL)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		requestedVersion, err := parseVersionArg(args)
		if err != nil {
			return err
		}
		return connector.withStore(cmd, func(ctx context.Context, sessionStore *store.Store) error {
			storedSettings, err := sessionStore.ReadSettings(ctx)
			if err == nil && requestedVersion != nil {
				storedSettings, err = sessionStore.ReadSettingsVersion(ctx, *requestedVersion)
			}
			if err != nil {
				return err
			}
			if storedSettings.Version == 0 {
				storedSettings.Text = []byte("{}")
				fmt.Fprintln(cmd.ErrOrStderr(), "The pool has no stored settings.")
			} else {
				fmt.Fprintf(cmd.ErrOrStderr(), "Version %d, from %s, by %s\n", storedSettings.Version, storedSettings.CreatedAt.Format(time.RFC3339), textfmt.EscapeLine(storedSettings.Author))
			}
			text, err := configfile.FormatFile(storedSettings.Text)
			if err != nil {
				return err
			}
			return textfmt.WriteData(cmd.OutOrStdout(), text)
		})
	}
	return cmd
}

func newSettingsHistoryCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "history", Short: "List every version, with its author and changed keys", Args: cli.Args()}
	asJSON := cmd.Flags().Bool("json", false, "print one JSON object for each version")
	connector := addConnectionFlags(cmd, natsutil.DefaultURL)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		return connector.withStore(cmd, func(ctx context.Context, sessionStore *store.Store) error {
			versions, err := sessionStore.ReadSettingsHistory(ctx)
			for i := 0; i < len(versions) && err == nil; i++ {
				if version := &versions[i]; *asJSON {
					err = writeJSONLine(cmd.OutOrStdout(), version)
				} else {
					_, err = fmt.Fprintf(cmd.OutOrStdout(), "%s  %s\n", version.CreatedAt.Format(time.RFC3339), report.FormatSettingsChange(&version.SettingsChange))
				}
			}
			return err
		})
	}
	return cmd
}

func parseVersionArg(args []string) (*uint64, error) {
	if len(args) == 0 {
		return nil, nil
	}
	version, err := strconv.ParseUint(args[0], 10, 64)
	if err != nil {
		return nil, usageerr.Errorf("VERSION is %q; it must be a number from `secateur settings history`", args[0])
	}
	return &version, nil
}

// changeSettings stores the values that selectValues returns as a new version, unless they equal the current values and
// the change is not a rollback. It then publishes the audit event, and prints the settings status of the running
// processes.
func (c *poolConnector) changeSettings(cmd *cobra.Command, selectValues func(ctx context.Context, sessionStore *store.Store, currentSettings, nextSettings *store.Settings) (*settings.Defaults, error)) error {
	output := cmd.OutOrStdout()
	return c.withConn(cmd, func(ctx context.Context, nc *nats.Conn) error {
		ctx, cancel := context.WithTimeout(ctx, settingsTimeout)
		defer cancel()
		sessionStore, err := store.Open(ctx, nc)
		if err != nil {
			return err
		}
		currentSettings, err := sessionStore.ReadSettings(ctx)
		if err != nil {
			return err
		}
		var nextSettings store.Settings
		values, err := selectValues(ctx, sessionStore, &currentSettings, &nextSettings)
		if err != nil {
			return err
		}
		currentValues, err := currentSettings.Parse()
		isUnchanged := err == nil && nextSettings.RolledBackTo == nil && len(settings.DescribeChanges(currentValues, values)) == 0
		if isUnchanged {
			nextSettings = currentSettings
			fmt.Fprintf(output, "The settings are unchanged from version %d\n", currentSettings.Version)
		} else {
			nextSettings.Author = formatAuthor(c.natsOptions.User)
			if err := sessionStore.PutSettings(ctx, &currentSettings, &nextSettings, values); err != nil {
				return err
			}
			fmt.Fprintln(output, "Stored", report.FormatSettingsChange(&nextSettings.SettingsChange))
			runBestEffortStep(cmd, nc, "the change is in `secateur settings history`, but its audit event was not stored", func(ctx context.Context) error {
				return sessionStore.AuditSettings(ctx, &nextSettings)
			})
		}
		runBestEffortStep(cmd, nc, "workers read the settings within seconds, but the query for shadowed settings failed", func(ctx context.Context) error {
			statuses, err := settingsstatus.QueryProcesses(ctx, nc, values)
			if err == nil {
				writeSettingsStatus(output, nextSettings.Version, statuses)
			}
			return err
		})
		warnOfUnknownTenants(ctx, output, sessionStore, values)
		return nil
	})
}

// runBestEffortStep calls runStep and, if it fails, prints a warning with consequence instead of returning an error,
// because the settings change is already stored.
func runBestEffortStep(cmd *cobra.Command, nc *nats.Conn, consequence string, runStep func(context.Context) error) {
	ctx, stop := natsutil.WithPermissionCancel(cmd.Context(), nc)
	defer stop()
	ctx, cancel := context.WithTimeout(ctx, settingsTimeout)
	defer cancel()
	err := runStep(ctx)
	if cause := context.Cause(ctx); err != nil && errors.Is(cause, nats.ErrPermissionViolation) {
		err = errors.New("permission violation: this NATS user lacks a permission that the current roles.conf grants")
	}
	if err != nil {
		fmt.Fprintf(cmd.ErrOrStderr(), "Warning: %s: %s\n", consequence, textfmt.EscapeLine(err.Error()))
	}
}

// formatAuthor returns the local user name, the host name and natsUser. The value is self-reported and not
// authenticated.
func formatAuthor(natsUser string) string {
	name := "uid " + strconv.Itoa(os.Getuid())
	if currentUser, err := user.Current(); err == nil {
		name = currentUser.Username
	}
	if host, err := os.Hostname(); err == nil {
		name += "@" + host
	}
	if natsUser != "" {
		name += " as " + natsUser
	}
	return name
}
