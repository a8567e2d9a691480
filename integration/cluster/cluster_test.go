//go:build unix

package cluster

import (
	"context"
	"crypto/rand"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/rs/zerolog"

	"github.com/secateur/secateur/internal/natsutil"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/testenv"
)

const shardCount = 3

var roles = []string{"gateway", "worker", "auditor", "support", "admin"}

// cluster is three nodes that run deploy/cluster.conf, or one node without routes. Nodes listen on ephemeral ports, and
// TCP relays give them addresses that are stable across restarts.
type cluster struct {
	t              *testing.T
	tlsFiles       certificateFiles
	passwordByRole map[string]string
	nodes          []*node
	// url reaches the nodes through relays that no fault affects.
	url string
	// processes holds every process that was started, so that its log can be read.
	processes []process
}

type node struct {
	process
	name, dir string
	args      []string
	env       []string
	// routeLink carries the node's route connections.
	routeLink                   *link
	clientAddress, routeAddress atomicAddress
}

// atomicAddress holds a node's listen address, or "" while the node is down.
type atomicAddress struct{ atomic.Value }

func (a *atomicAddress) loadString() string {
	text, _ := a.Load().(string)
	return text
}

// process extends testenv.Process with access to the OS process, for signals and CPU time.
type process struct {
	*testenv.Process
	command *exec.Cmd
}

func startProcess(t *testing.T, path string, env []string, args ...string) process {
	t.Helper()
	command := exec.Command(path, args...)
	command.Env = append(os.Environ(), env...)
	return process{testenv.StartCommand(t, command), command}
}

func (c *cluster) startTrackedProcess(path string, env []string, args ...string) process {
	c.t.Helper()
	child := startProcess(c.t, path, env, args...)
	c.processes = append(c.processes, child)
	return child
}

func (p process) isRunning() bool { return p.command.Process.Signal(syscall.Signal(0)) == nil }

func (p process) pause() (resume func()) {
	// The signal may fail, because a worker exits if it starts while the cluster is down.
	_ = p.command.Process.Signal(syscall.SIGSTOP)
	return func() { _ = p.command.Process.Signal(syscall.SIGCONT) }
}

func startCluster(t *testing.T) *cluster { return startNodes(t, 3) }

// prepareConfig returns the path of deploy/cluster.conf, or for a single server the path of a copy without the cluster
// block.
func prepareConfig(t *testing.T, nodeCount int) string {
	deployDir := filepath.Join(testenv.ModuleRoot(), "deploy")
	if nodeCount > 1 {
		return filepath.Join(deployDir, "cluster.conf")
	}
	dir := t.TempDir()
	for _, change := range []struct{ file, pattern, replacement string }{
		{"cluster.conf", `(?ms)^cluster \{.*?^\}`, ""},
		// After a single server restarts, a worker must recreate this stream; see docs/storage.md.
		{"roles.conf", `(?s)user: worker\b.*?publish.*?\[`, `$0 "$$JS.API.STREAM.CREATE.SECATEUR_FRAGMENTS", `},
	} {
		text := check.Must(os.ReadFile(filepath.Join(deployDir, change.file)))
		text = regexp.MustCompile(change.pattern).ReplaceAll(text, []byte(change.replacement))
		check.NoError(t, os.WriteFile(filepath.Join(dir, change.file), text, 0o600))
	}
	return filepath.Join(dir, "cluster.conf")
}

func startNodes(t *testing.T, nodeCount int) *cluster {
	t.Helper()
	natsCluster := &cluster{t: t, nodes: make([]*node, nodeCount), tlsFiles: generateCertificates(t), passwordByRole: map[string]string{}}
	sharedEnv := []string{
		`NATS_LISTEN="127.0.0.1:-1"`, `NATS_ROUTE_LISTEN="127.0.0.1:-1"`,
		"NATS_TLS_CA=" + natsCluster.tlsFiles.caPath, "NATS_TLS_CERT=" + natsCluster.tlsFiles.certPath, "NATS_TLS_KEY=" + natsCluster.tlsFiles.keyPath,
	}
	for _, role := range roles {
		natsCluster.passwordByRole[role] = "p" + rand.Text()
		sharedEnv = append(sharedEnv, "NATS_"+strings.ToUpper(role)+"_PASSWORD="+natsCluster.passwordByRole[role])
	}
	for i := range natsCluster.nodes {
		natsCluster.nodes[i] = &node{name: fmt.Sprint("nats-", i+1), dir: t.TempDir(), routeLink: newLink(t)}
	}
	// Nodes also dial the address that a peer advertises, so that address must not bypass the relays.
	unreachableAddress := startRelay(t, func() string { return "" })
	for _, natsNode := range natsCluster.nodes {
		var routeURLs []string
		for _, peer := range natsCluster.nodes {
			routeURLs = append(routeURLs, "nats://"+startRelay(t, peer.routeAddress.loadString, natsNode.routeLink, peer.routeLink))
		}
		natsNode.env = append([]string{"NATS_NODE=" + natsNode.name, "NATS_STORE_DIR=" + natsNode.dir, "NATS_ROUTES=[" + strings.Join(routeURLs, ",") + "]"}, sharedEnv...)
		if natsNode.args = []string{"-c", prepareConfig(t, nodeCount)}; nodeCount > 1 {
			natsNode.args = append(natsNode.args, "--cluster_advertise", unreachableAddress)
		}
	}
	for _, natsNode := range natsCluster.nodes {
		natsCluster.startNode(natsNode)
	}
	natsCluster.url = natsCluster.newRelayedURL()
	adminJS := natsCluster.connectJetStream()
	retryUntilSuccess(t, "wait for a leader election", func() error {
		ctx, cancel := context.WithTimeout(t.Context(), 300*time.Millisecond)
		defer cancel()
		_, err := adminJS.AccountInfo(ctx)
		return err
	})
	return natsCluster
}

func (c *cluster) startNode(natsNode *node) {
	natsNode.process = c.startTrackedProcess(buildNATSServer(c.t), natsNode.env, natsNode.args...)
	if recoveryError := natsNode.WaitForLog(`Server is ready|(Error recreating stream.*)`)[1]; recoveryError != "" {
		c.t.Fatalf("node %s failed to recover a stream: %s", natsNode.name, recoveryError)
	}
	if len(c.nodes) > 1 {
		natsNode.routeAddress.Store(natsNode.WaitForLog(`Listening for route connections on (\S+)`)[1])
	}
	natsNode.clientAddress.Store(natsNode.WaitForLog(`Listening for client connections on (\S+)`)[1])
}

// stopNode sends signal to a node and waits for it to exit. It clears the node's addresses first, because another
// process may reuse the ports.
func (c *cluster) stopNode(natsNode *node, signal os.Signal) {
	natsNode.clientAddress.Store("")
	natsNode.routeAddress.Store("")
	natsNode.Signal(signal)
	natsNode.Wait()
}

// newRelayedURL starts a relay over links for each node, and returns the relays' URLs as a comma-separated list.
func (c *cluster) newRelayedURL(links ...*link) string {
	var urls []string
	for _, natsNode := range c.nodes {
		urls = append(urls, "tls://"+startRelay(c.t, natsNode.clientAddress.loadString, links...))
	}
	return strings.Join(urls, ",")
}

// formatDirectURL returns a URL that bypasses the relays. The URL is valid until the node restarts.
func (n *node) formatDirectURL() string { return "tls://" + n.clientAddress.loadString() }

func (c *cluster) provisionStreams() {
	c.t.Helper()
	c.runUntilSuccess("admin", "secateur", "init", "--replicas", fmt.Sprint(len(c.nodes)), "--shards", fmt.Sprint(shardCount))
}

func (c *cluster) connect(role, url string) *nats.Conn {
	c.t.Helper()
	options := natsutil.Options{URL: url, User: role, Password: c.passwordByRole[role], CA: c.tlsFiles.caPath, InboxPrefix: "_INBOX_" + role}
	var nc *nats.Conn
	retryUntilSuccess(c.t, "connect as "+role, func() (err error) {
		nc, err = options.Connect(c.t.Context(), role, zerolog.Nop())
		return err
	})
	c.t.Cleanup(nc.Close)
	return nc
}

func (c *cluster) connectJetStream() jetstream.JetStream {
	js, err := jetstream.New(c.connect("admin", c.url))
	check.NoError(c.t, err)
	return js
}

// startProgram starts one of the product's programs with the credentials of role.
func (c *cluster) startProgram(role, url, program string, args ...string) process {
	c.t.Helper()
	return c.startTrackedProcess(testenv.BuildProgram(c.t, program), []string{
		"SECATEUR_NATS_URL=" + url, "SECATEUR_NATS_TLS_CA=" + c.tlsFiles.caPath, "SECATEUR_NATS_INBOX_PREFIX=_INBOX_" + role,
		"SECATEUR_NATS_USER=" + role, "SECATEUR_NATS_PASSWORD=" + c.passwordByRole[role],
	}, args...)
}

// runUntilSuccess retries a command until it exits with code 0, since the cluster may not be ready, and returns its
// stdout.
func (c *cluster) runUntilSuccess(role, program string, args ...string) (stdout string) {
	c.t.Helper()
	retryUntilSuccess(c.t, fmt.Sprint("run ", program, args, " as ", role), func() error {
		child := c.startProgram(role, c.url, program, args...)
		if exitCode := child.Wait(); exitCode != 0 {
			return fmt.Errorf("exit code %d: %s", exitCode, child.Stderr())
		}
		stdout = child.Stdout()
		return nil
	})
	return stdout
}

func (c *cluster) startWorker(url string, args ...string) process {
	c.t.Helper()
	child := c.startProgram("worker", url, "worker", args...)
	child.WaitForLog("ready on")
	return child
}
