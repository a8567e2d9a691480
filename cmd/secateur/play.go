package main

import (
	"context"
	"fmt"
	"io"
	"os/signal"
	"syscall"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nuid"
	"github.com/rs/zerolog"
	"github.com/spf13/cobra"

	"github.com/secateur/secateur/cmd/secateur/internal/play"
	"github.com/secateur/secateur/internal/agentlog"
	"github.com/secateur/secateur/internal/bootstrap"
	"github.com/secateur/secateur/internal/cli"
	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/settings/configfile"
	"github.com/secateur/secateur/internal/usageerr"
	"github.com/secateur/secateur/internal/wire"
)

func newPlayCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "play [FILE]",
		Short: "Send a recorded session through a pool and show each round",
		Long: `Send each session in a log through a pool, request by request, with the recorded timestamps
and no delays, and show each round with its audit event. No model is called.

Without FILE, a built-in sample is played; "-" reads standard input.
Without --nats-url, a temporary pool is started.`,
		Example: `  secateur play
  secateur play session.jsonl --context-window 200000
  secateur play session.jsonl --config ~/.openclaw/openclaw.json --nats-url nats://127.0.0.1:4222`,
		Args: cli.Args("[FILE]"),
	}
	configPath := cmd.Flags().String("config", "", `settings `+"`file`"+` (default {mode: "cache-ttl", ttl: "5m", side: "client"})`)
	windowTokens := cmd.Flags().Int64("context-window", 0, "context window in `tokens` (default: the recorded model's, else 200000)")
	asJSON := cmd.Flags().Bool("json", false, "print one JSON object for each session, with the complete audit events")
	connector := addConnectionFlags(cmd, "")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if cmd.Flags().Changed("context-window") && (*windowTokens < 1 || *windowTokens > wire.MaxSafeInteger) {
			return usageerr.Errorf("--context-window must be a positive number of tokens, such as 200000, got %d", *windowTokens)
		}
		defaults, err := loadPlaySettings(*configPath, connector.newLogger())
		if err != nil {
			return err
		}
		sessions, err := loadPlaySessions(args, cmd.InOrStdin())
		if err != nil {
			return err
		}
		playAllSessions := func(ctx context.Context, nc *nats.Conn) error {
			player := &play.Player{Conn: nc, Config: defaults.Config, ContextWindow: *windowTokens, Log: connector.newLogger()}
			return playSessions(ctx, player, sessions, cmd.OutOrStdout(), *asJSON)
		}
		if connector.natsOptions.URL != "" {
			return connector.withConn(cmd, playAllSessions)
		}
		// Ignore SIGPIPE so that a closed pipe cannot kill the process before temporaryPool.Close removes the
		// transcript from the temporary directory.
		signal.Ignore(syscall.SIGPIPE)
		temporaryPool, err := bootstrap.Start(cmd.Context(), bootstrap.Options{Defaults: defaults, Log: connector.newLogger().Level(zerolog.ErrorLevel)})
		if err != nil {
			return fmt.Errorf("start temporary pool: %w", err)
		}
		defer temporaryPool.Close()
		return playAllSessions(cmd.Context(), temporaryPool.Conn())
	}
	return cmd
}

func loadPlaySettings(path string, log zerolog.Logger) (settings.Defaults, error) {
	if path == "" {
		return settings.Defaults{Mode: settings.ModeCacheTTL, TTL: "5m", Side: settings.SideClient}, nil
	}
	defaults, err := configfile.Load(path)
	if err == nil && defaults.Mode == "" {
		log.Warn().Msgf(`%s sets no mode, and smart defaults depend on a credential that logs do not record; set mode to "cache-ttl" to enable rounds`, path)
	}
	// Side "auto" needs route details that logs do not record, so it is treated as SideClient.
	if defaults.Side != settings.SideServer {
		defaults.Side = settings.SideClient
	}
	return defaults, err
}

func loadPlaySessions(args []string, stdin io.Reader) ([]agentlog.Session, error) {
	switch {
	case len(args) == 0:
		return []agentlog.Session{play.GenerateSample()}, nil
	case args[0] == "-":
		return agentlog.Decode("the standard input", stdin)
	}
	return agentlog.Read(args[0])
}

func playSessions(ctx context.Context, player *play.Player, sessions []agentlog.Session, output io.Writer, asJSON bool) error {
	for i, session := range sessions {
		for _, notice := range session.Notes {
			player.Log.Info().Str("log", session.Name).Msg(notice)
		}
		report := &play.Report{Name: session.Name, Session: "play-" + nuid.Next()}
		loggedWarnings := map[string]bool{}
		for step, err := range player.Play(ctx, report.Session, &session) {
			if err != nil {
				return fmt.Errorf("%s: %w", session.Name, err)
			}
			for _, warning := range step.View.Warnings {
				if !loggedWarnings[warning] {
					loggedWarnings[warning] = true
					player.Log.Warn().Msg(warning)
				}
			}
			report.Add(step)
		}
		var err error
		switch {
		case asJSON:
			err = writeJSONLine(output, report)
		case i == 0:
			_, err = fmt.Fprint(output, report)
		default:
			_, err = fmt.Fprint(output, "\n", report)
		}
		if err != nil {
			return err
		}
	}
	return nil
}
