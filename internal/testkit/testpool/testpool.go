// Package testpool runs a real NATS server and real workers inside the test process. Its main type is Pool.
package testpool

import (
	"context"
	"testing"

	"github.com/nats-io/nats.go"

	"github.com/secateur/secateur/internal/bootstrap"
	"github.com/secateur/secateur/internal/natsserver"
)

// Pool is one server and the workers on it, each with its own connection.
type Pool struct {
	// Options configures the workers that the next call of RestartWorkers starts.
	Options bootstrap.Options

	t       testing.TB
	server  *natsserver.Server
	workers []*bootstrap.Member
}

// Start starts a server on a free port, and one worker. Both stop when the test ends.
func Start(t testing.TB, options bootstrap.Options) *Pool {
	t.Helper()
	server, err := natsserver.Start(natsserver.Options{ConfigFile: options.NATSConfig, Listen: options.Listen, DefaultListen: "127.0.0.1:0", DataDir: options.DataDir, Log: options.Log})
	if err != nil {
		t.Fatal(err)
	}
	pool := &Pool{Options: options, t: t, server: server}
	t.Cleanup(pool.Close)
	pool.RestartWorkers(1)
	return pool
}

// URL returns the address of the server.
func (p *Pool) URL() string { return p.server.URL() }

// Connect returns a new connection, which is closed when the test ends.
func (p *Pool) Connect() *nats.Conn {
	p.t.Helper()
	nc := p.connect()
	p.t.Cleanup(nc.Close)
	return nc
}

func (p *Pool) connect() *nats.Conn {
	p.t.Helper()
	nc, err := nats.Connect(p.URL())
	if err != nil {
		p.t.Fatal(err)
	}
	return nc
}

// RestartWorkers drains every worker, and starts count new workers with empty caches.
func (p *Pool) RestartWorkers(count int) {
	p.t.Helper()
	for _, worker := range p.workers {
		if err := worker.Close(); err != nil {
			p.t.Error(err)
		}
		worker.Conn().Close()
	}
	p.workers = nil
	for i := range count {
		options := p.Options
		if options.Conn = p.connect(); i > 0 {
			options.Metrics = nil // A registry rejects a second worker's collectors.
		}
		worker, err := bootstrap.Start(context.Background(), options)
		if err != nil {
			options.Conn.Close()
			p.t.Fatal(err)
		}
		p.workers = append(p.workers, worker)
	}
}

// Close stops the workers and the server. It is idempotent.
func (p *Pool) Close() {
	p.RestartWorkers(0)
	if err := p.server.Close(); err != nil {
		p.t.Error(err)
	}
}
