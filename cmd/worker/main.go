// Command worker runs one member of the pool that prunes sessions. workerCommand holds its flags and controls its
// lifecycle.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime/debug"

	"github.com/nats-io/nats.go"
	"github.com/spf13/cobra"

	"github.com/secateur/secateur/internal/bootstrap"
	"github.com/secateur/secateur/internal/cli"
	"github.com/secateur/secateur/internal/cli/metrics"
	"github.com/secateur/secateur/internal/cli/poolflags"
	"github.com/secateur/secateur/internal/natsutil"
	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/settings/configfile"
	"github.com/secateur/secateur/internal/worker"
)

type workerCommand struct {
	options        bootstrap.Options
	natsOptions    natsutil.Options
	configFlags    configfile.Flags
	metricsAddress string
}

func main() {
	var workerCmd workerCommand
	root := &cobra.Command{
		Use:   "worker",
		Short: "Serve gateways' requests for pruned views of their sessions",
		Long: `Serve gateways' requests for pruned views of their sessions.

With --nats-url, the worker joins the pool on that server. Otherwise it starts an
embedded NATS server, which gateways and other workers can connect to.
On SIGTERM it answers the requests already received and exits. On SIGHUP it reloads --config.`,
		Example: `  worker --data-dir /var/lib/secateur --config openclaw.json
  worker --nats-url nats://127.0.0.1:4222 --metrics-listen 127.0.0.1:9464`,
		Args: cli.Args(),
	}
	flags := root.Flags()
	workerCmd.options.DefaultListen = "127.0.0.1:4222"
	flags.StringVar(&workerCmd.options.Listen, "listen", "", "listen `address` of the embedded server (default: from --nats-config, else "+workerCmd.options.DefaultListen+")")
	workerCmd.configFlags.Register(flags)
	flags.StringVar(&workerCmd.metricsAddress, "metrics-listen", "", "`address` for /metrics, /healthz and /readyz (default: off)")
	poolflags.Add(flags, &workerCmd.options)
	cli.AddNATSFlags(flags, &workerCmd.natsOptions, "")
	newLogger := cli.AddLogFlags(flags)
	root.RunE = func(command *cobra.Command, _ []string) error {
		workerCmd.options.Log = newLogger()
		return workerCmd.run(command.Context())
	}
	cli.Main(root)
}

func (c *workerCommand) run(ctx context.Context) (err error) {
	options, reloadSignals := c.options, cli.CatchReloadSignals()
	if c.natsOptions.URL != "" && options.Listen+options.DataDir+options.NATSConfig != "" {
		options.Log.Warn().Msg("with --nats-url no server is embedded, so --listen, --data-dir and --nats-config have no effect")
	}
	loadSettings := func() (settings.Defaults, error) {
		return c.configFlags.Load(options.Log, "", "each session's config or route decides")
	}
	if options.Defaults, err = loadSettings(); err != nil {
		return err
	}
	if options.Login = c.natsOptions; c.natsOptions.URL != "" {
		if options.Conn, err = c.natsOptions.Connect(ctx, "secateur-worker", options.Log); err != nil {
			return err
		}
		defer options.Conn.Close()
		setMemoryLimit(options.Limits)
	}
	options.Metrics = metrics.NewRegistry()
	member, err := bootstrap.Start(ctx, options)
	if err != nil {
		return err
	}
	reloadSignals.HandleReloads(options.Log, func() error {
		defaults, err := loadSettings()
		if err == nil {
			member.Reload(defaults)
		}
		return err
	})
	// metricsCtx outlives ctx, so the health endpoints keep responding while the worker drains.
	metricsCtx, stopMetrics := context.WithCancel(context.WithoutCancel(ctx))
	defer stopMetrics()
	if c.metricsAddress != "" {
		address, err := metrics.Serve(metricsCtx, c.metricsAddress, options.Metrics, member.CheckReady)
		if err != nil {
			return errors.Join(err, member.Close())
		}
		options.Log.Info().Msg("metrics on http://" + address + "/metrics")
	}
	options.Log.Info().Msg("ready on " + member.URL())

	select {
	case <-ctx.Done():
		options.Log.Info().Msg("draining")
	case <-member.Conn().StatusChanged(nats.CLOSED):
		err = fmt.Errorf("NATS connection closed permanently: %w", member.Conn().LastError())
	}
	return errors.Join(err, member.Close())
}

// setMemoryLimit sets Go's soft memory limit unless GOMEMLIMIT is set, so garbage does not double the heap when the
// cache is full. Do not call it in a process with an embedded server, whose memory is not bounded by limits.
func setMemoryLimit(limits worker.Limits) {
	const headroomBytes = 192 << 20 // For queued snapshots, large messages and garbage.
	if os.Getenv("GOMEMLIMIT") == "" {
		debug.SetMemoryLimit(int64(limits.MaxCacheBytes) + int64(limits.MaxRequestBytes) + headroomBytes)
	}
}
