package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"runtime/debug"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/rs/zerolog"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/secateur/secateur/internal/bootstrap"
	"github.com/secateur/secateur/internal/cli"
	"github.com/secateur/secateur/internal/cli/metrics"
	"github.com/secateur/secateur/internal/cli/poolflags"
	"github.com/secateur/secateur/internal/dashboard"
	"github.com/secateur/secateur/internal/httpauth"
	"github.com/secateur/secateur/internal/natsutil"
	"github.com/secateur/secateur/internal/proxy"
	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/settings/configfile"
	"github.com/secateur/secateur/internal/usageerr"
	"github.com/secateur/secateur/internal/wire"
)

const defaultEmbeddedPoolAddress = "127.0.0.1:4222"

// proxyRunner holds the flags and runtime state of a proxy, for the `proxy` and `run` commands. configure validates the
// flags and loads the files that they name. start connects to the pool at --nats-url or starts an embedded pool. serve
// handles requests until its context is canceled, and then calls drain.
type proxyRunner struct {
	listenAddress, metricsAddress string
	drainDelay, drainTimeout      time.Duration

	configFlags  configfile.Flags
	mcp          mcpFlags
	natsOptions  natsutil.Options
	poolOptions  bootstrap.Options
	proxyOptions proxy.Options
	authFiles    httpauth.Files
	// dashboard holds the dashboard flags of the `proxy` command. agentRunner has separate flags for its private
	// dashboard.
	dashboard dashboardFlags
	// reloadSignals is nil if SIGHUP should terminate the command. embeddedPool is nil if the command connects to an
	// external pool.
	reloadSignals cli.ReloadSignals
	embeddedPool  *bootstrap.Member

	upstreams upstreamFlags

	// embeddedPoolFlags holds the flags that apply only to a pool that the command starts.
	embeddedPoolFlags *pflag.FlagSet
	newLogger         func() zerolog.Logger
	// defaultMode, if not empty, applies when neither --mode nor --config sets a mode.
	defaultMode string
	// wrapHandler, if not nil, returns the middleware that is served in place of the proxy handler.
	wrapHandler func(*proxy.Proxy) http.Handler
	// onListening is called with the listen address after the last startup step that can fail.
	onListening func(net.TCPAddr)
}

func newProxyCommand() *cobra.Command {
	var runner proxyRunner
	command := &cobra.Command{
		Use:   "proxy",
		Short: "Run an HTTP proxy that prunes the requests of any agent that uses its base URL",
		Long: `Forward requests to Anthropic, OpenAI, Gemini, Vertex AI and Bedrock, with old tool results pruned.

Without --nats-url, the proxy runs an embedded pool in --data-dir. If --mode and
--config are also omitted, it prunes whenever the prompt cache is cold.`,
		Example: `  secateur proxy
  secateur proxy --mode payback
  secateur proxy --openai-url http://127.0.0.1:8000/v1 --context-window 64000
  secateur proxy --nats-url nats://pool.internal:4222 --config pruning.json5`,
		Args: cli.Args(),
	}
	runner.addFlags(command.Flags(), proxy.DefaultAddress)
	cli.AddAuthFlags(command.Flags(), &runner.authFiles)
	runner.dashboard.registerFlags(command.Flags(), "dashboard-", "")
	command.RunE = func(command *cobra.Command, _ []string) error {
		runner.proxyOptions.Log, runner.reloadSignals = runner.newLogger(), cli.CatchReloadSignals()
		runner.onListening = func(address net.TCPAddr) {
			printProxyAddress(address, runner.proxyOptions.Authenticator, runner.proxyOptions.Log, command.OutOrStdout())
		}
		if err := runner.configure(command.Flags()); err != nil {
			return err
		}
		configureGCPercent()
		return runner.start(command.Context())
	}
	return command
}

// addFlags declares the flags shared by `proxy` and `run`.
func (r *proxyRunner) addFlags(flags *pflag.FlagSet, defaultAddress string) {
	flags.StringVar(&r.listenAddress, "listen", defaultAddress, "`address` to listen on")
	r.addUpstreamFlags(flags)
	r.configFlags.Register(flags)
	flags.BoolVar(&r.proxyOptions.TrustTenant, "trust-tenant", false, "trust /t/NAME as authenticated by a front end, so session ids under it survive an API key change")
	flags.Int64Var(&r.proxyOptions.ContextWindow, "context-window", 0, "context window in `tokens` (default: by model)")
	flags.DurationVar(&r.proxyOptions.Deadline, "deadline", proxy.DefaultDeadline, "timeout for the pool's answer to each request")
	r.proxyOptions.BodyBudget = proxy.DefaultBodyBudget
	flags.Var((*cli.ByteLimit)(&r.proxyOptions.BodyBudget), "body-budget", "memory limit for request bodies; requests that exceed it get status 503")
	flags.DurationVar(&r.proxyOptions.BodyTimeout, "body-timeout", proxy.DefaultBodyTimeout, "idle timeout for reading the body of a model request")
	flags.DurationVar(&r.drainDelay, "drain-delay", 0, "duration for which new requests are still accepted after a signal, while /readyz fails")
	flags.DurationVar(&r.drainTimeout, "drain-timeout", 30*time.Second, "timeout for in-flight responses after --drain-delay has elapsed")
	flags.StringVar(&r.metricsAddress, "metrics-listen", "", "`address` for /metrics, /healthz and /readyz (default: none)")
	r.mcp.registerFlags(flags)
	poolFlags := pflag.NewFlagSet("embedded pool", pflag.ContinueOnError)
	poolFlags.StringVar(&r.poolOptions.Listen, "nats-listen", "",
		"listen `address` of the embedded pool, for the other commands (default: from --nats-config, else "+defaultEmbeddedPoolAddress+")")
	poolflags.Add(poolFlags, &r.poolOptions)
	flags.AddFlagSet(poolFlags)
	cli.AddNATSFlags(flags, &r.natsOptions, "")
	r.embeddedPoolFlags, r.newLogger = poolFlags, cli.AddLogFlags(flags)
}

// configureGCPercent lowers the GC target to 50% unless GOGC is set, so the heap does not grow to twice the body
// budget. Request bodies contain no pointers, so the additional collections cost little CPU.
func configureGCPercent() {
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(50)
	}
}

func (r *proxyRunner) configure(flags *pflag.FlagSet) (err error) {
	if r.natsOptions.URL != "" {
		r.embeddedPoolFlags.VisitAll(func(flag *pflag.Flag) {
			if flag.Changed {
				r.proxyOptions.Log.Warn().Msgf("--%s has no effect with --nats-url: the workers of that pool control the storage settings", flag.Name)
			}
		})
	}
	if err := r.configureUpstreams(flags); err != nil {
		return err
	}
	if r.proxyOptions.ContextWindow < 0 || r.proxyOptions.ContextWindow > wire.MaxSafeInteger {
		return usageerr.Errorf("--context-window must be a number of tokens, such as 200000, got %d", r.proxyOptions.ContextWindow)
	}
	if r.proxyOptions.Deadline <= 0 {
		return usageerr.Errorf("--deadline must be longer than 0, such as 250ms, got %s", r.proxyOptions.Deadline)
	}
	if flags.Changed("body-timeout") && (r.proxyOptions.BodyTimeout <= 0 || r.proxyOptions.BodyTimeout > 24*time.Hour) {
		return usageerr.Errorf("--body-timeout must be longer than 0 and at most 24h, such as 20s, got %s", r.proxyOptions.BodyTimeout)
	}
	if r.drainDelay < 0 || r.drainTimeout < 0 {
		return usageerr.Errorf("--drain-delay and --drain-timeout must not be negative, got %s and %s", r.drainDelay, r.drainTimeout)
	}
	if r.proxyOptions.Settings, err = r.loadSettings(); err != nil {
		return err
	}
	if r.proxyOptions.Authenticator, err = r.authFiles.Open(); err != nil {
		return err
	}
	r.proxyOptions.Metrics, r.proxyOptions.LogClearings = metrics.NewRegistry(), r.natsOptions.URL != ""
	return nil
}

func (r *proxyRunner) loadSettings() (settings.Defaults, error) {
	if r.natsOptions.URL != "" {
		return r.configFlags.Load(r.proxyOptions.Log, r.defaultMode, "the pool's settings decide")
	}
	fallbackMode := r.defaultMode
	if fallbackMode == "" && r.configFlags.Path == "" {
		fallbackMode = settings.ModeCacheTTL
	}
	defaults, err := r.configFlags.Load(r.proxyOptions.Log, fallbackMode, "each request's route decides")
	if err == nil && defaults.Mode+defaults.DefaultMode == "" {
		r.proxyOptions.Log.Warn().Msg(`the settings file has no mode, so only Anthropic requests are pruned; set mode to "cache-ttl" to prune OpenAI requests too`)
	}
	return defaults, err
}

func (r *proxyRunner) start(ctx context.Context) (err error) {
	if err := r.loadSigner(ctx); err != nil {
		return err
	}
	listener, err := net.Listen("tcp", r.listenAddress)
	if err != nil {
		return fmt.Errorf("%w; set --listen to an unused address, such as 127.0.0.1:8788", err)
	}
	defer listener.Close()
	if r.natsOptions.URL != "" {
		if r.proxyOptions.Conn, err = r.connect(ctx); err != nil {
			return err
		}
		defer r.proxyOptions.Conn.Close()
		return r.serve(ctx, listener)
	}
	r.poolOptions.Defaults, r.poolOptions.Log, r.poolOptions.Metrics = r.proxyOptions.Settings, r.proxyOptions.Log, r.proxyOptions.Metrics
	r.poolOptions.DefaultListen, r.poolOptions.Login = defaultEmbeddedPoolAddress, r.natsOptions
	embeddedPool, err := bootstrap.Start(ctx, r.poolOptions)
	if err != nil {
		return fmt.Errorf("start embedded pool (see --nats-listen and --data-dir, or join a pool with --nats-url): %w", err)
	}
	r.embeddedPool, r.proxyOptions.Conn = embeddedPool, embeddedPool.Conn()
	r.proxyOptions.Log.Info().Msg("embedded pool listening on " + embeddedPool.URL())
	return errors.Join(r.serve(ctx, listener), embeddedPool.Close())
}

// connect connects to --nats-url. If the pool is unreachable, connect returns a connection that retries in the
// background, because model requests must not block on the pool.
func (r *proxyRunner) connect(ctx context.Context) (*nats.Conn, error) {
	const connectionName = "secateur proxy"
	conn, err := r.natsOptions.Connect(ctx, connectionName, r.proxyOptions.Log)
	if !isUnreachable(err) {
		return conn, err
	}
	r.proxyOptions.Log.Warn().Err(err).Msg("pool is unreachable; forwarding requests unpruned until the connection succeeds")
	return r.natsOptions.Connect(ctx, connectionName, r.proxyOptions.Log, nats.RetryOnFailedConnect(true))
}

func isUnreachable(err error) bool {
	_, isNetworkError := errors.AsType[*net.OpError](err)
	// io.EOF occurs when a load balancer with no backend accepts the connection and then closes it.
	return isNetworkError || errors.Is(err, nats.ErrNoServers) || errors.Is(err, io.EOF)
}

func (r *proxyRunner) serve(ctx context.Context, listener net.Listener) error {
	r.proxyOptions.MCP, r.proxyOptions.Version = r.mcp.buildAccessPolicy(listener.Addr()), cli.Version()
	handler, err := proxy.New(r.proxyOptions)
	if err != nil {
		return err
	}
	logger := r.proxyOptions.Log
	if r.metricsAddress != "" {
		metricsCtx, stopMetrics := context.WithCancel(context.WithoutCancel(ctx))
		defer stopMetrics()
		// The proxy still forwards requests without its pool, so /readyz fails only during shutdown.
		address, err := metrics.Serve(metricsCtx, r.metricsAddress, r.proxyOptions.Metrics, func() error {
			if ctx.Err() != nil {
				return errors.New("the proxy is draining")
			}
			return nil
		})
		if err != nil {
			return err
		}
		logger.Info().Msg("serving metrics on http://" + address)
	}
	if r.dashboard.listenAddress != "" {
		dashboardServer, err := r.dashboard.startServer(dashboard.Options{Conn: r.proxyOptions.Conn, Authenticator: r.proxyOptions.Authenticator, Log: logger})
		if err != nil {
			return err
		}
		defer dashboardServer.Close()
		logger.Info().Msg("dashboard listening on " + dashboardServer.URL)
	}
	defer r.watchSettings(handler)()
	r.onListening(*listener.Addr().(*net.TCPAddr))

	server := &http.Server{Handler: handler, ReadHeaderTimeout: time.Minute, ErrorLog: log.New(logger, "", 0)}
	server.DisableGeneralOptionsHandler = true // Pass "OPTIONS *" requests to the handler, for proxy.Probe.
	if r.wrapHandler != nil {
		server.Handler = r.wrapHandler(handler)
	}
	// The AWS JavaScript client uses HTTP/2 even without TLS.
	server.Protocols = new(http.Protocols)
	server.Protocols.SetHTTP1(true)
	server.Protocols.SetHTTP2(true)
	server.Protocols.SetUnencryptedHTTP2(true)
	serveErrors := make(chan error, 1)
	go func() { serveErrors <- server.Serve(r.proxyOptions.Authenticator.WrapListener(listener)) }()
	select {
	case err := <-serveErrors:
		return err
	case <-ctx.Done():
	}
	return r.drain(server, handler)
}

// drain shuts down gracefully after /readyz has started to fail. It waits drainDelay so that a load balancer can detect
// the failure, and then waits up to drainTimeout for in-flight responses and for pending deliveries to the pool.
func (r *proxyRunner) drain(server *http.Server, handler *proxy.Proxy) error {
	logger := r.proxyOptions.Log
	logger.Info().Msg("draining")
	time.Sleep(r.drainDelay)
	drainCtx, cancel := context.WithTimeout(context.Background(), r.drainTimeout)
	defer cancel()
	if server.Shutdown(drainCtx) != nil {
		logger.Warn().Msg("--drain-timeout expired; aborting the responses that are still streaming")
		return server.Close()
	}
	deliveryDone := make(chan struct{})
	go func() {
		handler.Wait()
		close(deliveryDone)
	}()
	select {
	case <-deliveryDone:
	case <-drainCtx.Done():
		logger.Warn().Msg("--drain-timeout expired; dropping pending deliveries to the pool")
	}
	return nil
}

func printProxyAddress(address net.TCPAddr, authenticator *httpauth.Authenticator, logger zerolog.Logger, stdout io.Writer) {
	if warning := authenticator.DescribeExposure(address.IP); warning != "" {
		logger.Warn().Msg(warning)
	}
	if address.IP.IsUnspecified() {
		address.IP = net.IPv4(127, 0, 0, 1)
	}
	baseURL := authenticator.Scheme() + "://" + address.String()
	fmt.Fprintf(stdout, "export ANTHROPIC_BASE_URL=%[1]s\nexport OPENAI_BASE_URL=%[1]s/v1\n", baseURL)
	logger.Info().Msg("proxy listening on " + baseURL)
}
