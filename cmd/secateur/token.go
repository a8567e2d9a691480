package main

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/secateur/secateur/internal/cli"
	"github.com/secateur/secateur/internal/httpauth"
	"github.com/secateur/secateur/internal/textfmt"
	"github.com/secateur/secateur/internal/usageerr"
)

func newTokenCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "token [TENANT]",
		Short: "Create an access token for the proxy and the dashboard",
		Long: `Print a new token, and append its hash to the file that the proxy and the dashboard read as --tokens.
The token itself is not stored. It grants access to one tenant's sessions, results and statistics, or with --operator to all tenants.`,
		Example: "  secateur token acme --tokens /etc/secateur/tokens\n  secateur token --operator --tokens /etc/secateur/tokens",
		Args:    cli.Args("[TENANT]"),
	}
	var caller httpauth.Caller
	tokensPath := cmd.Flags().String("tokens", "secateur.tokens", "`file` to append the hash to; created if it does not exist")
	cmd.Flags().BoolVar(&caller.Operator, "operator", false, "create a token with access to all tenants")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if caller.Operator == (len(args) == 1) {
			return usageerr.Errorf("expected exactly one of TENANT and --operator")
		}
		description := "an operator's token"
		if !caller.Operator {
			caller.Tenant, description = args[0], fmt.Sprintf("a token for the tenant %q", args[0])
		}
		token, err := httpauth.IssueToken(*tokensPath, caller)
		if err != nil {
			return err
		}
		fmt.Fprintf(cmd.ErrOrStderr(), "Added the hash of %s to %s. Pass that file as --tokens, or send SIGHUP to the processes that already use it.\nCallers send the token in %s. The token is not shown again.\n",
			description, textfmt.EscapeLine(*tokensPath), httpauth.TokenHeader)
		_, err = fmt.Fprintln(cmd.OutOrStdout(), token)
		return err
	}
	return cmd
}
