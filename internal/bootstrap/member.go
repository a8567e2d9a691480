// Package bootstrap starts one worker with its dependencies: an embedded NATS server, unless Options has a connection,
// and the streams. Member is the running result.
package bootstrap

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/rs/zerolog"

	"github.com/secateur/secateur/internal/natsserver"
	"github.com/secateur/secateur/internal/natsutil"
	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/store"
	"github.com/secateur/secateur/internal/textfmt"
	"github.com/secateur/secateur/internal/usageerr"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/internal/worker"
)

// electionTimeout bounds how long Start waits for a cluster that is still starting.
const electionTimeout = 30 * time.Second

// Options configures a Member. The zero value gives a temporary Member with no listener.
type Options struct {
	// Conn is a connection that the caller closes after the Member. If Conn is nil, a server is embedded.
	Conn *nats.Conn

	// Listen and DataDir override the embedded server's NATSConfig, and
	// DefaultListen applies if neither names an address. Port 0 means any.
	Listen, DefaultListen, DataDir, NATSConfig string
	// DefaultDataDir applies if neither DataDir nor NATSConfig names a directory.
	DefaultDataDir string
	// Password, if set, is the token that the embedded server requires.
	Password string
	// Login holds the credentials for an embedded server whose NATSConfig has several users.
	Login natsutil.Options

	Defaults settings.Defaults
	// DiscardBodies makes the worker store descriptors and decisions, but no message bodies.
	DiscardBodies bool
	// Retention is how long an idle session is stored; 0 means unlimited.
	Retention time.Duration
	// Shards and Replicas apply to streams that do not exist yet. A shard count
	// other than 0 must also equal the cluster's.
	Shards, Replicas int
	Limits           worker.Limits

	Log zerolog.Logger
	// Metrics may be nil.
	Metrics *prometheus.Registry
}

// Member is one running worker of a pool.
type Member struct {
	server *natsserver.Server
	nc     *nats.Conn
	store  *store.Store
	worker *worker.Worker

	closeOnce sync.Once
	closeErr  error
}

// Start returns when the worker is serving. ctx bounds only the startup.
func Start(ctx context.Context, options Options) (*Member, error) {
	if options.Limits.MaxRequests < 0 {
		return nil, usageerr.Errorf("--max-requests must be positive, got %d", options.Limits.MaxRequests)
	}
	if err := options.Defaults.Validate(); err != nil {
		return nil, err
	}
	member := &Member{nc: options.Conn}
	if err := member.startComponents(ctx, options); err != nil {
		return nil, errors.Join(err, member.Close())
	}
	member.logStoragePolicy(ctx, options)
	return member, nil
}

func (m *Member) startComponents(ctx context.Context, options Options) (err error) {
	if m.nc == nil {
		m.server, err = natsserver.Start(natsserver.Options{
			ConfigFile: options.NATSConfig, Listen: options.Listen, DataDir: options.DataDir, Password: options.Password,
			DefaultListen: options.DefaultListen, DefaultDataDir: options.DefaultDataDir, Log: options.Log,
		})
		if err != nil {
			return err
		}
		options.Login.URL = natsutil.DefaultURL // unused by the in-process connection
		if m.nc, err = options.Login.Connect(ctx, "secateur-worker", options.Log, m.server.InProcessOptions()...); err != nil {
			return err
		}
	}
	if err := m.openStore(ctx, options); err != nil {
		return err
	}
	var checkStorage func() error
	if m.server != nil {
		checkStorage = m.server.StorageError
	}
	m.worker, err = worker.Start(m.nc, m.store, worker.Options{
		EnsureResources: func() { m.ensureOptionalResources(ctx, options.Log) }, CheckStorage: checkStorage,
		Defaults: options.Defaults, DiscardBodies: options.DiscardBodies, Retention: options.Retention,
		OwnsPool: m.server != nil && m.nc.ConnectedClusterName() == "",
		Limits:   options.Limits, Log: options.Log, Metrics: options.Metrics,
	})
	return err
}

func (m *Member) openStore(ctx context.Context, options Options) error {
	ensureStore := func(ctx context.Context) (err error) {
		m.store, err = store.Ensure(ctx, m.nc, store.Layout{ShardCount: options.Shards, ReplicaCount: options.Replicas})
		return err
	}
	for deadline := time.Now().Add(electionTimeout); ; {
		err := m.runSetupStep(ctx, ensureStore)
		if err == nil {
			break
		}
		isTransient := store.HasCode(err, wire.CodeUnavailable) || errors.Is(err, context.DeadlineExceeded)
		if !isTransient || time.Now().After(deadline) {
			return err
		}
		options.Log.Warn().Err(err).Msg("waiting for JetStream")
		select {
		case <-ctx.Done():
			return err
		case <-time.After(jetStreamRetryInterval):
		}
	}
	return nil
}

// jetStreamRetryInterval is the delay between attempts while JetStream is unavailable.
const jetStreamRetryInterval = 500 * time.Millisecond

// ensureOptionalResources creates the fragment stream and the snapshot bucket. A worker can serve without them, so
// failures are only logged.
func (m *Member) ensureOptionalResources(ctx context.Context, log zerolog.Logger) {
	if err := m.runSetupStep(ctx, m.store.EnsureFragments); err != nil {
		log.Warn().Err(err).Msg("could not create the fragment stream; messages larger than max_payload will be rejected")
	}
	if err := m.runSetupStep(ctx, m.store.EnsureBucket); err != nil {
		log.Warn().Err(err).Msg("could not create the snapshot bucket; each session is replayed from its complete log")
	}
}

// runSetupStep runs step, and adds a remedy to the error if the NATS user lacks a permission.
func (m *Member) runSetupStep(ctx context.Context, step func(context.Context) error) error {
	ctx, stop := natsutil.WithPermissionCancel(ctx, m.nc)
	defer stop()
	err := step(ctx)
	if cause := context.Cause(ctx); err != nil && errors.Is(cause, nats.ErrPermissionViolation) {
		return fmt.Errorf("this NATS user has no permission to create the streams; run `secateur init` as an administrator, and check the worker's permissions: %w", cause)
	}
	return err
}

func (m *Member) logStoragePolicy(ctx context.Context, options Options) {
	storedContent := "full messages and pruning decisions"
	if options.DiscardBodies {
		storedContent = "sizes, digests, tool names and pruning decisions, but no message"
	}
	location := "JetStream at " + m.URL()
	if m.server != nil {
		location = m.server.DataDir()
	}
	retentionText := "indefinitely"
	retention, isKnown := m.store.ReadRetention(ctx)
	if !isKnown {
		retention = options.Retention
	}
	if retention > 0 {
		retentionText = "until a session has been idle for " + textfmt.FormatDuration(retention)
	}
	options.Log.Info().Int("shards", m.store.ShardCount()).Msgf("storing %s in %s, %s", storedContent, location, retentionText)
}

// URL returns the address of the NATS server, without credentials, or "" if it has no listener.
func (m *Member) URL() string {
	if m.server != nil {
		return m.server.URL()
	}
	address, err := url.Parse(m.nc.ConnectedUrl())
	if err != nil {
		return ""
	}
	address.User = nil
	return address.String()
}

// Conn returns the worker's connection, which a client may share.
func (m *Member) Conn() *nats.Conn { return m.nc }

// Reload replaces the worker's file settings.
func (m *Member) Reload(fileSettings settings.Defaults) { m.worker.Reload(fileSettings) }

// CheckReady returns the reason why the worker cannot serve requests, or nil.
func (m *Member) CheckReady() error { return m.worker.CheckReady() }

// Close drains the worker, and then stops the embedded server.
func (m *Member) Close() error {
	m.closeOnce.Do(func() {
		if m.worker != nil {
			m.worker.Close()
		}
		if m.store != nil {
			m.store.Close()
		}
		if m.server != nil {
			m.nc.Close()
			m.closeErr = m.server.Close()
		}
	})
	return m.closeErr
}
