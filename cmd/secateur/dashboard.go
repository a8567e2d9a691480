package main

import (
	"fmt"
	"net"

	"github.com/nats-io/nats.go"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/secateur/secateur/internal/cli"
	"github.com/secateur/secateur/internal/dashboard"
	"github.com/secateur/secateur/internal/httpauth"
	"github.com/secateur/secateur/internal/natsutil"
	"github.com/secateur/secateur/internal/usageerr"
)

// dashboardFlags holds the dashboard flags shared by `dashboard`, `proxy` and `run`. The name of each flag starts with
// prefix.
type dashboardFlags struct {
	prefix, listenAddress string
	hosts                 []string
	detailLevel           dashboard.ShowLevel
}

func (f *dashboardFlags) registerFlags(flags *pflag.FlagSet, prefix, defaultAddress string) {
	f.prefix = prefix
	usage := "`address` of the dashboard"
	if prefix != "" {
		usage += `; "" disables the dashboard`
	}
	flags.StringVar(&f.listenAddress, prefix+"listen", defaultAddress, usage)
	flags.Var(&f.detailLevel, prefix+"show", "level of detail shown for pruned results: sizes, paths (includes commands), or content")
	flags.StringSliceVar(&f.hosts, prefix+"host", nil, "host `name` that the dashboard accepts in the Host header, in addition to localhost and IP addresses")
}

func (f *dashboardFlags) startServer(options dashboard.Options) (*dashboard.Server, error) {
	listener, err := net.Listen("tcp", f.listenAddress)
	if err != nil {
		return nil, fmt.Errorf("%w; set --%slisten to an unused address, such as 127.0.0.1:8791", err, f.prefix)
	}
	options.ShowLevel, options.Hosts, options.FlagPrefix = f.detailLevel, f.hosts, f.prefix
	return dashboard.Serve(listener, options)
}

func newDashboardCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "dashboard",
		Short: "Serve a read-only dashboard of a pool's savings, health and sessions",
		Long: `Serve a read-only dashboard of a pool's savings, health and sessions, and print its URL.
Paths, commands and content are hidden unless --show enables them. With --tokens, a tenant sees only its own data.`,
		Example: `  secateur dashboard
  secateur dashboard --show paths --nats-url nats://pool.internal:4222
  secateur dashboard --listen :8790 --host secateur.internal --tokens tokens --tls-cert cert.pem --tls-key key.pem`,
		Args: cli.Args(),
	}
	var serverFlags dashboardFlags
	var authFiles httpauth.Files
	serverFlags.registerFlags(cmd.Flags(), "", dashboard.DefaultAddress)
	cli.AddAuthFlags(cmd.Flags(), &authFiles)
	connector := addConnectionFlags(cmd, natsutil.DefaultURL)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if serverFlags.listenAddress == "" {
			return usageerr.Errorf("--listen must be an address, such as %s", dashboard.DefaultAddress)
		}
		log, reloadSignals := connector.newLogger(), cli.CatchReloadSignals()
		authenticator, err := authFiles.Open()
		if err != nil {
			return err
		}
		nc, disconnect, err := connector.connect(cmd)
		if isUnreachable(err) && !connector.isUserPool.Load() {
			log.Warn().Err(err).Msg("pool is unreachable; the dashboard has no data until the connection succeeds")
			nc, err = connector.natsOptions.Connect(cmd.Context(), cmd.CommandPath(), log, nats.RetryOnFailedConnect(true))
			disconnect = nc.Close
		}
		if err != nil {
			return err
		}
		defer disconnect()
		server, err := serverFlags.startServer(dashboard.Options{Conn: nc, Authenticator: authenticator, IsPrivate: connector.isUserPool.Load(), Log: log})
		if err != nil {
			return err
		}
		defer server.Close()
		reloadSignals.HandleReloads(log, authenticator.Reload)
		// The URL of a private dashboard contains its access key, so server.URL is logged only for a shared pool.
		fmt.Fprintln(cmd.OutOrStdout(), server.URL)
		if !connector.isUserPool.Load() {
			log.Info().Msg("dashboard listening on " + server.URL)
		}
		select {
		case err := <-server.ServeErrors:
			return err
		case <-cmd.Context().Done():
			return nil
		}
	}
	return cmd
}
