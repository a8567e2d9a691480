// Package natsserver runs an embedded NATS server with JetStream. Start returns a Server, configured by Options, that
// locks its data directory and restarts after a storage failure.
package natsserver

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gofrs/flock"
	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"github.com/rs/zerolog"
)

// startupTimeout bounds the wait for a started server to accept connections.
const startupTimeout = 30 * time.Second

// Options configures a Server. Listen, DataDir and Password override ConfigFile.
type Options struct {
	// ConfigFile is the path of a NATS server configuration file, or empty.
	ConfigFile string
	// Listen is host:port. Port 0 selects a free port.
	Listen  string
	DataDir string
	// Password, if set, is the token that every client must present.
	Password string
	// DefaultListen and DefaultDataDir apply if neither Listen and DataDir nor ConfigFile set a value. If they are
	// empty too, the server has no listener and uses a temporary directory.
	DefaultListen, DefaultDataDir string
	Log                           zerolog.Logger
}

// Server is a running embedded NATS server and its supervisor.
type Server struct {
	// server is the current instance, which a restart replaces.
	server      atomic.Pointer[server.Server]
	url         string
	dataDir     string
	isTemporary bool
	lock        *flock.Flock
	// authOption holds the configured user or token, for in-process connections.
	authOption nats.Option

	// storageErr is the write error that stopped the server's storage. failureSignal notifies supervise of it.
	storageErr      atomic.Pointer[error]
	failureSignal   chan struct{}
	stopSupervisor  context.CancelFunc
	supervisorGroup sync.WaitGroup
}

// Start starts a server and returns once it accepts connections.
func Start(options Options) (*Server, error) {
	config, err := options.buildServerOptions()
	if err != nil {
		return nil, err
	}
	s := &Server{dataDir: config.StoreDir, isTemporary: config.StoreDir == "", authOption: nats.UserInfo(config.Username, config.Password)}
	s.failureSignal = make(chan struct{}, 1)
	if config.Authorization != "" {
		s.authOption = nats.Token(config.Authorization)
	}
	if err = s.lockDataDir(); err == nil {
		config.StoreDir = s.dataDir
		err = s.startServer(config, options.Log)
	}
	if err != nil {
		return nil, errors.Join(err, s.Close())
	}
	if address := s.server.Load().Addr(); address != nil {
		// Pin the port that was bound, so that a restart listens on the same address.
		s.url, options.Listen = s.server.Load().ClientURL(), net.JoinHostPort(config.Host, strconv.Itoa(address.(*net.TCPAddr).Port))
	}
	options.DataDir = s.dataDir
	ctx, stopSupervisor := context.WithCancel(context.Background())
	s.stopSupervisor = stopSupervisor
	s.supervisorGroup.Go(func() { s.supervise(ctx, options) })
	return s, nil
}

func (o Options) buildServerOptions() (*server.Options, error) {
	config := &server.Options{}
	if o.ConfigFile != "" {
		var err error
		if config, err = server.ProcessConfigFile(o.ConfigFile); err != nil {
			return nil, fmt.Errorf("read the NATS configuration: %w", err)
		}
	}
	config.JetStream, config.NoSigs = true, true
	if o.Password != "" {
		config.Authorization = o.Password
	}
	if o.DataDir != "" {
		config.StoreDir = o.DataDir
	} else if config.StoreDir == "" {
		config.StoreDir = o.DefaultDataDir
	}
	listenAddress := o.Listen
	if listenAddress == "" {
		if config.Port != 0 {
			return config, nil
		}
		listenAddress = o.DefaultListen
	}
	if config.DontListen = listenAddress == ""; config.DontListen {
		return config, nil
	}
	host, portText, err := net.SplitHostPort(listenAddress)
	port, portErr := strconv.ParseUint(portText, 10, 16)
	if err != nil || portErr != nil {
		return nil, fmt.Errorf("invalid listen address %q: expected a host and a port, such as 127.0.0.1:4222", listenAddress)
	}
	if config.Host, config.Port = host, int(port); port == 0 {
		config.Port = server.RANDOM_PORT
	}
	return config, nil
}

// lockDataDir creates the data directory and takes a file lock in it. Two servers that share a directory corrupt it,
// and NATS does not check for that.
func (s *Server) lockDataDir() (err error) {
	if s.isTemporary {
		s.dataDir, err = os.MkdirTemp("", "secateur-")
	} else if s.dataDir, err = filepath.Abs(s.dataDir); err == nil {
		err = os.MkdirAll(s.dataDir, 0o700)
	}
	if err != nil {
		return fmt.Errorf("create the data directory: %w", err)
	}
	s.lock = flock.New(filepath.Join(s.dataDir, "secateur.lock"))
	isLocked, err := s.lock.TryLock()
	if err != nil {
		return fmt.Errorf("lock the data directory: %w", err)
	}
	if !isLocked {
		return fmt.Errorf("the data directory %s is in use by another process; join its pool with --nats-url, or choose another --data-dir", s.dataDir)
	}
	return nil
}

// CheckDataDir returns an error if dir cannot be created or locked as a data directory.
func CheckDataDir(dir string) error {
	s := &Server{dataDir: dir}
	return errors.Join(s.lockDataDir(), s.Close())
}

func (s *Server) startServer(config *server.Options, log zerolog.Logger) error {
	natsServer, err := server.NewServer(config)
	if err != nil {
		return fmt.Errorf("configure the NATS server: %w", err)
	}
	logger := &serverLogger{log: log.With().Str("component", "nats-server").Logger(), onWriteFailure: s.recordFailure}
	natsServer.SetLogger(logger, false, false)
	defer s.server.Store(natsServer)
	natsServer.Start() // blocks until JetStream has recovered and the listener is open, or startup has failed
	if err := logger.fatalError(); err != nil {
		return err
	}
	if !natsServer.ReadyForConnections(startupTimeout) {
		return errors.Join(fmt.Errorf("start the NATS server: not ready for connections after %s", startupTimeout), logger.fatalError())
	}
	return nil
}

func (s *Server) shutdown() {
	if natsServer := s.server.Load(); natsServer != nil {
		natsServer.Shutdown()
		natsServer.WaitForShutdown()
	}
}

// URL returns the client URL for other processes, or "" if the server has no listener.
func (s *Server) URL() string { return s.url }

// InProcessConn connects to the current server instance. It implements nats.InProcessConnProvider.
func (s *Server) InProcessConn() (net.Conn, error) { return s.server.Load().InProcessConn() }

// DataDir returns the directory that holds the streams.
func (s *Server) DataDir() string { return s.dataDir }

// InProcessOptions returns the options that connect a client without a socket. A client that has no user or token gets
// the configured one, if the configuration has a single one.
func (s *Server) InProcessOptions() []nats.Option {
	return []nats.Option{nats.InProcessServer(s), func(clientOptions *nats.Options) error {
		if clientOptions.User != "" || clientOptions.Token != "" {
			return nil
		}
		return s.authOption(clientOptions)
	}}
}

// Close stops the server and unlocks its data directory. A temporary directory is removed.
func (s *Server) Close() (err error) {
	if s.stopSupervisor != nil {
		s.stopSupervisor()
		s.supervisorGroup.Wait()
	}
	s.shutdown()
	if s.lock != nil {
		err = s.lock.Unlock()
	}
	if s.isTemporary {
		err = errors.Join(err, os.RemoveAll(s.dataDir))
	}
	return err
}
