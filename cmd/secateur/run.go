package main

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"log"
	"maps"
	"net"
	"net/http"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/secateur/secateur/cmd/secateur/internal/launcher"
	"github.com/secateur/secateur/cmd/secateur/internal/launcher/userpool"
	"github.com/secateur/secateur/internal/cli"
	"github.com/secateur/secateur/internal/dashboard"
	"github.com/secateur/secateur/internal/gateway/provider"
	"github.com/secateur/secateur/internal/proxy"
	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/textfmt"
	"github.com/secateur/secateur/internal/usageerr"
)

// agentRunner runs one agent process behind a dedicated proxy. runAgent starts the proxy, launches the agent with its
// base URLs set to the proxy, waits for the agent to exit, drains the proxy and prints the savings. If the proxy cannot
// start, the agent runs with direct routes to its providers.
type agentRunner struct {
	proxyRunner
	storage          userpool.StorageConfig
	stderr           io.Writer
	logPath          string
	startTime        time.Time
	privateDashboard dashboardFlags

	// lease is nil with --nats-url.
	lease    *userpool.Lease
	frontend launcher.Frontend
	// stopServing drains the proxy and waits until it has stopped.
	stopServing func()
	// closers release the resources acquired at startup. close calls them in reverse order.
	closers []func() error
}

func newRunCommand() *cobra.Command {
	var runner agentRunner
	command := &cobra.Command{
		Use:   "run [flags] -- claude|codex|gemini|opencode|pi|COMMAND ...",
		Short: "Start an agent through a dedicated proxy, with the recall tool",
		Long: `Start an agent through a proxy in auto mode, without modifying the agent's files. Claude Code, Codex, Gemini CLI and
opencode also get the recall tool. Any other command gets ANTHROPIC_BASE_URL and OPENAI_BASE_URL.

A base URL already configured for the agent becomes the upstream. Without --nats-url, all of a user's
runs share one pool, which stops after the last run exits. The exit code is the agent's exit code.`,
		Example: `  secateur run -- claude
  secateur run -- codex resume --last
  secateur run --store-bodies=false --data-dir ~/private -- python agent.py`,
		Args: func(command *cobra.Command, args []string) error {
			if len(args) == 0 {
				return usageerr.Errorf("the agent's command is missing; example: %s -- claude", command.CommandPath())
			}
			return nil
		},
		DisableFlagsInUseLine: true,
	}
	flags := command.Flags()
	flags.SetInterspersed(false)
	runner.addFlags(flags, "127.0.0.1:0")
	runner.privateDashboard.registerFlags(flags, "dashboard-", "127.0.0.1:0")
	runner.storage.RecordFlags(runner.embeddedPoolFlags)
	flags.Lookup("data-dir").Usage = "`directory` of the pool's data (default: the per-user data directory)"
	flags.Lookup("nats-listen").Usage = "listen `address` of the pool (default: a free port on loopback)"
	// Use a short drain timeout: after the agent exits, the user is waiting for the shell prompt.
	drainFlag := flags.Lookup("drain-timeout")
	runner.drainTimeout, drainFlag.DefValue = agentDrainTimeout, agentDrainTimeout.String()
	command.RunE = func(command *cobra.Command, args []string) error {
		runner.stderr, runner.startTime = command.ErrOrStderr(), time.Now()
		return runner.runAgent(command.Context(), flags, args)
	}
	return command
}

const agentDrainTimeout = 3 * time.Second

func (r *agentRunner) runAgent(ctx context.Context, flags *pflag.FlagSet, agentArgs []string) error {
	agent := launcher.New(agentArgs)
	if exitCode, err := agent.CheckProgram(); err != nil {
		return cli.Exit(exitCode, err)
	}
	defer func() {
		if err := agent.Close(); err != nil {
			r.printNotice(err.Error())
		}
	}()
	defer r.close()
	recallConfig, err := r.configureRecall()
	if err != nil {
		return err
	}
	proxyURL, routes, err := r.startProxy(ctx, flags, agent)
	switch {
	case usageerr.Is(err), ctx.Err() != nil:
		return cmp.Or(ctx.Err(), err)
	case err != nil:
		r.close()
		r.printNotice(fmt.Sprintf("running %s directly, since the proxy cannot start: %v", agentArgs[0], err))
		routes = agent.ResolveDirectRoutes(func(host *provider.Provider) string {
			if !flags.Changed(host.URLFlag()) {
				return ""
			}
			return *r.proxyOptions.FindURLOption(host)
		})
	default:
		r.printStartupNotice(proxyURL)
		r.startDashboard()
	}
	isProxied := err == nil
	if err := agent.Prepare(proxyURL, routes, recallConfig); err != nil {
		return err
	}
	exitCode, err := agent.Run()
	if isProxied && err == nil {
		r.stopServing()
		r.printSavingsSummary()
	}
	return cli.Exit(exitCode, err)
}

// printNotice writes line to stderr. Call it only before the agent starts or after it exits, because the running agent
// owns the terminal.
func (r *agentRunner) printNotice(line string) {
	fmt.Fprintln(r.stderr, "secateur: "+textfmt.EscapeLine(line))
}

// printStartupNotice prints the mode, the proxy URL and the storage location before the agent starts.
func (r *agentRunner) printStartupNotice(proxyURL string) {
	storageLocation := "the pool at --nats-url"
	if r.lease != nil {
		storageLocation = r.lease.DataDir()
	}
	r.printNotice(fmt.Sprintf("mode %s through %s; sessions are kept in %s", cmp.Or(r.proxyOptions.Settings.Mode, r.proxyOptions.Settings.DefaultMode), proxyURL, storageLocation))
}

// startDashboard starts the private dashboard unless --dashboard-listen is empty. It only opens a listener: the pool is
// first read on a page request.
func (r *agentRunner) startDashboard() {
	if r.privateDashboard.listenAddress == "" {
		return
	}
	dashboardServer, err := r.privateDashboard.startServer(dashboard.Options{Conn: r.proxyOptions.Conn, IsPrivate: true, Log: r.proxyOptions.Log})
	if err != nil {
		r.printNotice("this run has no dashboard: " + err.Error())
		return
	}
	r.closers = append(r.closers, dashboardServer.Close)
	r.printNotice("dashboard at " + dashboardServer.URL)
}

// printSavingsSummary prints the savings of this run. Call it after the agent has exited and the proxy has delivered
// its outcomes, and before the pool connection is closed.
func (r *agentRunner) printSavingsSummary() {
	sessionIDs := r.frontend.ListSessionIDs()
	switch {
	case len(sessionIDs) == 0:
		r.printNotice("saved nothing: the proxy received no conversation on a supported API path")
	case !r.proxyOptions.Conn.IsConnected():
		r.printNotice("the pool is unreachable, so requests may have been forwarded unpruned; see " + r.logPath)
	default:
		r.printNotice(summarizeSavings(r.proxyOptions.Conn, r.startTime, sessionIDs))
	}
}

// configureRecall generates the secret that restricts the agent's searches to its own sessions, and returns the launch
// configuration of the MCP server.
func (r *agentRunner) configureRecall() (recallConfig launcher.RecallServer, err error) {
	r.proxyOptions.RecallSecret = rand.Text()
	recallConfig = launcher.RecallServer{Args: []string{"mcp"}, Env: map[string]string{launcher.SecretVariable: r.proxyOptions.RecallSecret}}
	if r.natsOptions.URL != "" {
		maps.Copy(recallConfig.Env, cli.ListNATSVariables(r.natsOptions))
	} else if dir, err := userpool.ResolveDataDir(r.poolOptions.DataDir); err == nil { // On error, joinPool reports the cause later.
		recallConfig.Args = append(recallConfig.Args, "--"+runPoolFlagName, dir)
	}
	recallConfig.Program, err = os.Executable()
	return recallConfig, err
}

// startProxy returns the proxy URL and the agent's routes once the proxy accepts connections, which may be before the
// pool has opened its store.
func (r *agentRunner) startProxy(ctx context.Context, flags *pflag.FlagSet, agent *launcher.Agent) (string, []launcher.Route, error) {
	r.openLog()
	r.defaultMode, r.proxyOptions.AddsTools = settings.ModeAuto, agent.HasRecall()
	if err := r.configure(flags); err != nil {
		return "", nil, err
	}
	configureGCPercent()
	r.proxyOptions.RejectWebSockets = true
	routes, err := agent.ResolveRoutes(ctx, &r.proxyOptions, r.upstreams.shouldSignBedrock, r.printNotice)
	if err == nil {
		err = r.loadSigner(ctx)
	}
	if err != nil {
		return "", nil, err
	}
	listener, err := net.Listen("tcp", r.listenAddress)
	if err != nil {
		return "", nil, err
	}
	r.closers = append(r.closers, listener.Close)
	if err := r.connectPool(ctx); err != nil {
		return "", nil, err
	}
	address, err := r.serveInBackground(listener)
	if err != nil {
		return "", nil, err
	}
	if !address.IP.IsLoopback() {
		r.printNotice("listening on a non-loopback address without authentication")
	}
	if address.IP.IsUnspecified() {
		address.IP = net.IPv4(127, 0, 0, 1)
	}
	return "http://" + address.String(), routes, nil
}

// openLog directs the proxy's log to the user's log file. The file stays open until process exit, because connections
// write log entries as they close.
func (r *agentRunner) openLog() {
	// Discard the standard logger: net/http would write to the agent's terminal, and its messages quote response
	// content, which must not be logged.
	log.SetOutput(io.Discard)
	r.proxyOptions.Log = r.newLogger().Output(io.Discard)
	if file, err := userpool.OpenLog(); err != nil {
		r.printNotice("logging is disabled for this run: " + err.Error())
	} else {
		r.proxyOptions.Log, r.logPath = r.newLogger().Output(file).With().Int("pid", os.Getpid()).Logger(), file.Name()
	}
}

func (r *agentRunner) connectPool(ctx context.Context) (err error) {
	poolOpened := make(chan struct{})
	r.frontend.PoolOpened = poolOpened
	if r.natsOptions.URL != "" {
		close(poolOpened)
		if r.poolOptions.DiscardBodies {
			return errors.New("--store-bodies=false cannot be enforced on the pool at --nats-url, so this run does not join it")
		}
		if ignoredFlags := slices.Sorted(maps.Keys(r.storage.Flags)); len(ignoredFlags) > 0 {
			r.printNotice("the pool at --nats-url uses its own settings, and ignores --" + strings.Join(ignoredFlags, ", --"))
		}
		if r.proxyOptions.Conn, err = r.connect(ctx); err == nil && !r.proxyOptions.Conn.IsConnected() {
			r.printNotice("the pool at --nats-url is unreachable; requests are forwarded unpruned until the connection succeeds")
		}
	} else if err = r.joinPool(ctx); err == nil {
		r.proxyOptions.Conn, err = r.lease.Connect(ctx, "secateur run", r.proxyOptions.Log)
	}
	if err != nil {
		return err
	}
	conn, lease, logger := r.proxyOptions.Conn, r.lease, r.proxyOptions.Log
	r.closers = append(r.closers, func() error { conn.Close(); return nil })
	if lease != nil {
		go func() {
			defer close(poolOpened)
			// Ctrl-C cancels ctx but is meant for the agent, so it must not cancel this wait.
			if err := lease.WaitUntilConnected(context.WithoutCancel(ctx), conn); err != nil {
				logger.Warn().Err(err).Msg("pool is unreachable; forwarding requests unpruned until the connection succeeds")
			}
		}()
	}
	return nil
}

func (r *agentRunner) joinPool(ctx context.Context) (err error) {
	r.storage.Models = r.proxyOptions.Settings.Models
	if r.lease, err = userpool.AcquireLease(ctx, r.poolOptions.DataDir, &r.storage); err != nil {
		return err
	}
	r.closers = append(r.closers, r.lease.Close)
	if len(r.lease.IgnoredSettings) > 0 {
		r.printNotice("the pool is already running, and keeps its current " + strings.Join(r.lease.IgnoredSettings, ", "))
	}
	switch otherDir, err := r.lease.RegisterAsShared(); {
	case err != nil:
		r.printNotice(fmt.Sprintf("other commands will need --%s to find this pool: %v", runPoolFlagName, err))
	case otherDir != "":
		r.printNotice(fmt.Sprintf("--data-dir differs from the shared pool's directory %s, so this run does not join that pool; other commands need --%s to use this run's pool",
			otherDir, runPoolFlagName))
	}
	return nil
}

// serveInBackground serves the proxy in a goroutine until stopServing is called, independently of signals. It returns
// the listen address once the proxy is serving.
func (r *agentRunner) serveInBackground(listener net.Listener) (net.TCPAddr, error) {
	addresses, serveErrors := make(chan net.TCPAddr, 1), make(chan error, 1)
	r.onListening = func(address net.TCPAddr) { addresses <- address }
	r.wrapHandler = func(proxyHandler *proxy.Proxy) http.Handler {
		r.frontend.Proxy = proxyHandler
		return &r.frontend
	}
	ctx, stop := context.WithCancel(context.Background())
	go func() { serveErrors <- r.serve(ctx, listener) }()
	r.stopServing = func() {
		stop()
		if err := <-serveErrors; err != nil {
			r.printNotice("the proxy failed: " + err.Error())
		}
	}
	select {
	case address := <-addresses:
		return address, nil
	case err := <-serveErrors:
		stop()
		return net.TCPAddr{}, err
	}
}

func (r *agentRunner) close() {
	for _, closeResource := range slices.Backward(r.closers) {
		if err := closeResource(); err != nil && !errors.Is(err, net.ErrClosed) {
			r.proxyOptions.Log.Warn().Err(err).Msg("release resource at end of run")
		}
	}
	r.closers = nil
}

// newRunPoolCommand returns the hidden command for the background pool process that `run` starts and other runs share.
func newRunPoolCommand() *cobra.Command {
	command := &cobra.Command{Use: userpool.Command + " DIRECTORY", Hidden: true, Args: cli.Args("DIRECTORY")}
	newLogger := cli.AddLogFlags(command.Flags())
	command.RunE = func(command *cobra.Command, args []string) error {
		return userpool.Serve(command.Context(), args[0], command.OutOrStdout(), newLogger().With().Int("pid", os.Getpid()).Logger())
	}
	return command
}
