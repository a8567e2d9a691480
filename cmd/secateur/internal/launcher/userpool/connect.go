package userpool

import (
	"cmp"
	"context"
	"errors"
	"net"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/rs/zerolog"

	"github.com/secateur/secateur/internal/natsutil"
)

const (
	// redialInterval is short because dialing a pool that is not ready only checks local files.
	redialInterval = 20 * time.Millisecond
	// minRestartInterval limits the rate of restart attempts for a pool that fails to start.
	minRestartInterval = 2 * time.Second
)

// Connect returns a connection without waiting for the pool. Each reconnect reads the pool's current address, and
// restarts the pool if its process has died. Close the connection before the lease.
func (l *Lease) Connect(ctx context.Context, name string, log zerolog.Logger) (*nats.Conn, error) {
	poolDialer := &dialer{lease: l}
	options := natsutil.Options{URL: natsutil.DefaultURL} // poolDialer ignores this URL.
	return options.Connect(ctx, name, log, nats.SetCustomDialer(poolDialer), nats.TokenHandler(func() string { return poolDialer.password }),
		nats.RetryOnFailedConnect(true), nats.ReconnectWait(redialInterval), nats.ReconnectJitter(0, 0))
}

// WaitUntilConnected blocks until conn, which Connect returned, is connected. It fails if the pool stops or the wait
// times out.
func (l *Lease) WaitUntilConnected(ctx context.Context, conn *nats.Conn) error {
	ctx, cancel := context.WithTimeout(ctx, processTimeout)
	defer cancel()
	for !conn.IsConnected() {
		if err := cmp.Or(l.WaitUntilReady(ctx), ctx.Err()); err != nil {
			return err
		}
		time.Sleep(pollInterval)
	}
	return nil
}

// A dialer connects to the address in the pool's state file. Only one goroutine calls it at a time.
type dialer struct {
	lease           *Lease
	password        string
	lastRestartTime time.Time
}

func (d *dialer) Dial(network, _ string) (net.Conn, error) {
	state, err := d.lease.readState()
	if err == nil {
		d.password = state.Password
		return net.DialTimeout(network, state.Address, time.Second)
	}
	if !errors.Is(err, errStarting) && time.Since(d.lastRestartTime) > minRestartInterval {
		d.lastRestartTime = time.Now()
		ctx, cancel := context.WithTimeout(context.Background(), processTimeout)
		defer cancel()
		err = errors.Join(err, d.lease.ensureRunning(ctx, nil))
	}
	return nil, err
}
