//go:build unix

package cluster

import (
	"syscall"
	"testing"

	"github.com/secateur/secateur/internal/store"
	"github.com/secateur/secateur/internal/testkit/testenv"
)

// TestNode_KeepsStreamsAfterRepeatedCrashes reproduces the sequence in which nats-server 2.15.3 corrupts a compressed stream: a
// clean stop leaves a Raft snapshot, recovery from the first crash truncates the stream to that snapshot, and recovery
// from the second crash reads the messages appended since.
func TestNode_KeepsStreamsAfterRepeatedCrashes(t *testing.T) {
	skipUnlessLong(t)
	fixture := startFaultFixture(t, 3)
	agentLoad := startWorkload(t, fixture.proxies, 24, agentInterval)
	for _, signal := range []syscall.Signal{syscall.SIGTERM, syscall.SIGKILL, syscall.SIGKILL} {
		for shard := range shardCount {
			retryUntilSuccess(t, "wait for current replicas", func() error { return fixture.checkReplicasCurrent(store.FormatLogStreamName(shard)) })
		}
		targetCount := agentLoad.requestCount.Load() + 200
		testenv.WaitUntil(t, "200 more requests are sent", func() bool { return agentLoad.requestCount.Load() >= targetCount })
		fixture.stopNodes(signal, fixture.nodes[0])()
	}
	fixture.verifyRun(agentLoad, map[string]int{"restart a node": 1, "kill a node": 2})
}
