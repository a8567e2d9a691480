//go:build unix

// Package cluster tests a deployment: real NATS servers started from the shipped configuration, and the real programs,
// each authenticated as its role. A cluster runs the servers, a faultFixture adds workers and proxies and injects
// faults, and a workload simulates agents. Package checker verifies the results.
package cluster

import (
	"flag"
	"fmt"
	"os/exec"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/testenv"
)

var (
	longFlag = flag.Bool("long", false, "also run the tests that take minutes or use all CPU cores")
	seedFlag = flag.Uint64("seed", 1, "seed of the workload, and of the targets and times of faults")
)

func TestMain(m *testing.M) { testenv.Main(m) }

func skipUnlessLong(t *testing.T) {
	t.Helper()
	if !*longFlag {
		t.Skip("needs -long")
	}
}

var serverBuild struct {
	sync.Once
	err error
}

// buildNATSServer builds nats-server once, at the version in go.mod, and returns its path.
func buildNATSServer(t *testing.T) string {
	t.Helper()
	path := filepath.Join(filepath.Dir(testenv.BuildProgram(t, "worker")), "nats-server")
	serverBuild.Do(func() {
		command := exec.Command("go", "build", "-ldflags=-s -w", "-o", path, "github.com/nats-io/nats-server/v2")
		if output, err := command.CombinedOutput(); err != nil {
			serverBuild.err = fmt.Errorf("build nats-server: %w\n%s", err, output)
		}
	})
	check.NoError(t, serverBuild.err)
	return path
}

// retryUntilSuccess calls runAttempt until it returns nil, for up to 90 seconds. The timeout allows for elections,
// which take ten seconds on an idle machine.
func retryUntilSuccess(t *testing.T, operation string, runAttempt func() error) {
	t.Helper()
	deadline := time.Now().Add(90 * time.Second)
	for err := runAttempt(); err != nil; err = runAttempt() {
		if time.Now().After(deadline) {
			t.Fatalf("%s: retries timed out: %v", operation, err)
		}
		time.Sleep(100 * time.Millisecond)
	}
}
