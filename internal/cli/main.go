// Package cli provides the behavior shared by the three programs: signal handling, flags from the environment, logging,
// error output and exit codes. Main runs a command, TimeFlag and ByteLimit are flag types, and ReloadSignals handles
// SIGHUP.
package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/secateur/secateur/internal/textfmt"
	"github.com/secateur/secateur/internal/usageerr"
)

const (
	exitOK     = 0
	exitFailed = 1
	exitUsage  = 2
)

type exitError struct {
	code  int
	cause error
}

func (e exitError) Error() string { return fmt.Sprint(e.cause) }

// Exit returns an error that makes Main exit with code, and print cause unless cause is nil.
func Exit(code int, cause error) error { return exitError{code, cause} }

// Main executes root and exits with 0 on success, 1 on failure, or 2 on a usage error. SIGINT or SIGTERM cancels the
// command's context, and a second signal terminates the process.
func Main(root *cobra.Command) {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop)
	os.Exit(executeRoot(ctx, root))
}

func executeRoot(ctx context.Context, root *cobra.Command) int {
	root.Version = Version()
	root.SilenceErrors, root.SilenceUsage = true, true
	root.PersistentPreRunE = func(cmd *cobra.Command, _ []string) error { return applyEnvironment(cmd.Flags()) }
	// Cobra's usage errors have no distinct type, so any error returned before RunE starts is treated as a usage error.
	hasStarted := false
	addStartHook(root, func() { hasStarted = true })

	cmd, err := root.ExecuteContextC(ctx)
	if err == nil {
		return exitOK
	}
	exitErr, hasExitCode := errors.AsType[exitError](err)
	if hasExitCode && exitErr.cause == nil {
		return exitErr.code
	}
	if ctx.Err() != nil && errors.Is(err, context.Canceled) {
		err = errors.New("interrupted")
	}
	fmt.Fprintf(root.ErrOrStderr(), "%s: %s\n", root.Name(), textfmt.EscapeLines(strings.TrimSpace(err.Error())))
	if hasExitCode {
		return exitErr.code
	}
	if hasStarted && !usageerr.Is(err) {
		return exitFailed
	}
	fmt.Fprintf(root.ErrOrStderr(), "Run '%s --help' for usage.\n", cmd.CommandPath())
	return exitUsage
}

func addStartHook(cmd *cobra.Command, onStart func()) {
	if action := cmd.RunE; action != nil {
		cmd.RunE = func(cmd *cobra.Command, args []string) error {
			onStart()
			return action(cmd, args)
		}
	}
	for _, subcommand := range cmd.Commands() {
		addStartHook(subcommand, onStart)
	}
}

// FormatEnvName returns the name of the environment variable for flagName.
func FormatEnvName(flagName string) string {
	return "SECATEUR_" + strings.ToUpper(strings.ReplaceAll(flagName, "-", "_"))
}

// applyEnvironment sets each flag that the command line omitted from its SECATEUR_<FLAG> variable.
func applyEnvironment(flags *pflag.FlagSet) error {
	var errs []error
	flags.VisitAll(func(flag *pflag.Flag) {
		envName := FormatEnvName(flag.Name)
		value := os.Getenv(envName)
		isCobraFlag := flag.Annotations[cobra.FlagSetByCobraAnnotation] != nil
		if flag.Changed || value == "" || isCobraFlag {
			return
		}
		if err := flags.Set(flag.Name, value); err != nil {
			errs = append(errs, fmt.Errorf("%s: %w", envName, err))
		}
	})
	return errors.Join(errs...)
}

// Args returns a validator for the positional arguments in names. Its error identifies the first missing or unexpected
// argument. A name in brackets is optional.
func Args(names ...string) cobra.PositionalArgs {
	return func(cmd *cobra.Command, args []string) error {
		switch {
		case len(args) > len(names):
			return usageerr.Errorf("unexpected argument %q; usage: %s", args[len(names)], cmd.UseLine())
		case len(args) < len(names) && !strings.HasPrefix(names[len(args)], "["):
			return usageerr.Errorf("%s is missing; usage: %s", names[len(args)], cmd.UseLine())
		}
		return nil
	}
}
