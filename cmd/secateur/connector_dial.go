package main

import (
	"errors"
	"fmt"

	"github.com/nats-io/nats.go"
	"github.com/spf13/cobra"

	"github.com/secateur/secateur/cmd/secateur/internal/launcher/userpool"
	"github.com/secateur/secateur/internal/textfmt"
)

const runPoolFlagName = "run-pool"

// connect opens a NATS connection to, in order of precedence:
//   - the pool in --run-pool, if that flag is set;
//   - the server at --nats-url;
//   - the user's shared `secateur run` pool, if --nats-url is not set and no server is at the default URL.
func (c *poolConnector) connect(cmd *cobra.Command) (nc *nats.Conn, disconnect func(), err error) {
	if c.runPoolDir != "" {
		return c.connectToRunPool(cmd, c.runPoolDir)
	}
	nc, err = c.natsOptions.Connect(cmd.Context(), cmd.CommandPath(), c.newLogger())
	if !errors.Is(err, nats.ErrNoServers) || cmd.Flags().Changed("nats-url") {
		return nc, nc.Close, err
	}
	dir, lookupErr := userpool.LoadSharedDataDir()
	if dir == "" {
		return nil, nil, errors.Join(err, lookupErr)
	}
	fmt.Fprintf(cmd.ErrOrStderr(), "secateur: no server is listening at %s, so this command uses the pool of `secateur run` in %s\n", c.natsOptions.URL, textfmt.EscapeLine(dir))
	return c.connectToRunPool(cmd, dir)
}

// connectToRunPool acquires a lease on the pool in dir, which starts the pool if necessary. The returned function
// closes the connection and releases the lease.
func (c *poolConnector) connectToRunPool(cmd *cobra.Command, dir string) (*nats.Conn, func(), error) {
	c.isUserPool.Store(true)
	lease, err := userpool.AcquireLease(cmd.Context(), dir, nil)
	if err != nil {
		return nil, nil, err
	}
	nc, err := lease.Connect(cmd.Context(), cmd.CommandPath(), c.newLogger())
	disconnect := func() {
		nc.Close()
		_ = lease.Close() // Process exit also releases the lease.
	}
	if err == nil {
		err = lease.WaitUntilConnected(cmd.Context(), nc)
	}
	if err != nil {
		disconnect()
		return nil, nil, err
	}
	return nc, disconnect, nil
}
