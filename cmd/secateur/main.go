// Command secateur is the main command-line program. It runs the proxy (proxyRunner), launches agents (agentRunner),
// and inspects and administers the sessions of a pool (poolConnector). Each subcommand has its own file.
package main

import (
	"github.com/spf13/cobra"

	"github.com/secateur/secateur/internal/cli"
)

func main() {
	root := &cobra.Command{
		Use:   "secateur",
		Short: "Prune old tool output from an agent's context without wasting the prompt cache",
		Long: `Secateur prunes old tool output from an agent's context without wasting the prompt cache.

Every flag can also be set by an environment variable, such as SECATEUR_NATS_URL for --nats-url.`,
		Example: "  secateur play",
	}
	commands := []*cobra.Command{
		newRunCommand(),
		newPlayCommand(),
		newProxyCommand(),
		newSimulateCommand(),
		newSavingsCommand(),
		newDashboardCommand(),
		newSessionsCommand(),
		newSessionCommand(),
		newSnapshotCommand(),
		newAuditCommand(),
		newRecallCommand(),
		newMCPCommand(),
		newExportCommand(),
		newRestoreCommand(),
		newForgetCommand(),
		newSettingsCommand(),
		newTokenCommand(),
		newInitCommand(),
		newBenchCommand(),
		newRunPoolCommand(),
	}
	cobra.EnableCommandSorting = false
	root.AddCommand(commands...)
	cli.Main(root)
}
