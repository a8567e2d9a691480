package main

import (
	"context"
	"net"
	"os"

	"github.com/nats-io/nats.go"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/secateur/secateur/client"
	"github.com/secateur/secateur/cmd/secateur/internal/launcher"
	"github.com/secateur/secateur/internal/cli"
	"github.com/secateur/secateur/internal/mcpserver"
	"github.com/secateur/secateur/internal/natsutil"
)

func newMCPCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "mcp",
		Short: "Serve the recall tool to an agent over stdio",
		Long: `Run an MCP server on standard input and output, with one read-only tool: recall. The tool returns
a pruned result by the id in its stub, or searches for it by the path or command of its tool call.

Searching requires ` + launcher.SecretVariable + `, and covers the sessions whose model requests
had that value in the header ` + mcpserver.SecretHeader + `.`,
		Example: "  claude mcp add secateur -- secateur mcp",
		Args:    cli.Args(),
	}
	tenant := cmd.Flags().String("tenant", "", "restrict recall to the results of the tenant with this `name`")
	connector := addConnectionFlags(cmd, natsutil.DefaultURL)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		// Each recall call opens its own connection, so the tool is available before the pool starts and across pool
		// restarts.
		err := mcpserver.ServeStdio(cmd.Context(), cli.Version(), func(_ context.Context, request client.Recall) (page *client.Recalled, err error) {
			request.Secret, request.Tenant = os.Getenv(launcher.SecretVariable), *tenant
			err = connector.withConn(cmd, func(ctx context.Context, nc *nats.Conn) (err error) {
				page, err = client.New(nc, client.Options{}).Recall(ctx, request)
				return err
			})
			return page, err
		})
		if cmd.Context().Err() != nil {
			return nil //nolint:nilerr // Agents stop their MCP servers with a signal.
		}
		return err
	}
	return cmd
}

// mcpFlags holds the flags that control access to a proxy's /mcp endpoint.
type mcpFlags struct {
	flags     *pflag.FlagSet
	isEnabled bool
	hosts     []string
}

func (f *mcpFlags) registerFlags(flags *pflag.FlagSet) {
	f.flags = flags
	flags.BoolVar(&f.isEnabled, "mcp", false, "serve the recall tool at /mcp (default: only if --listen is a loopback address)")
	flags.StringSliceVar(&f.hosts, "mcp-host", nil, "host `name` that /mcp accepts in the Host header, in addition to localhost and IP addresses")
}

func (f *mcpFlags) buildAccessPolicy(listenAddress net.Addr) mcpserver.Access {
	isNonLoopback, isEnabled := !listenAddress.(*net.TCPAddr).IP.IsLoopback(), f.isEnabled
	if f.flags == nil || !f.flags.Changed("mcp") {
		isEnabled = !isNonLoopback
	}
	return mcpserver.Access{IsDisabled: !isEnabled, AllowsAnyIP: isNonLoopback, Hosts: f.hosts}
}
