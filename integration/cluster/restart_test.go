//go:build unix

package cluster

import (
	"net/http"
	"testing"

	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/testenv"
)

// testRollingRestart connects one worker and one proxy to each node, so that requests must cross the cluster while a
// node's worker is down.
func testRollingRestart(t *testing.T, natsCluster *cluster) {
	var workers []process
	var proxies []*proxy
	for _, natsNode := range natsCluster.nodes {
		workers = append(workers, natsCluster.startWorker(natsNode.formatDirectURL()))
		proxies = append(proxies, natsCluster.startProxy(natsNode.formatDirectURL(), longDeadlineOptions.Deadline))
	}
	restartCount := len(workers)
	if *longFlag {
		restartCount *= 30
	}
	agentLoad := startWorkload(t, proxies, 12, 0)
	waitForRequests := func() {
		targetCount := agentLoad.requestCount.Load() + 50
		testenv.WaitUntil(t, "requests are served", func() bool { return agentLoad.requestCount.Load() >= targetCount })
	}
	for restartIndex := range restartCount {
		waitForRequests()
		i := restartIndex % len(workers)
		if exitCode := workers[i].Stop(); exitCode != 0 {
			t.Errorf("worker exit code = %d, expected 0:\n%s", exitCode, workers[i].Stderr())
		}
		workers[i] = natsCluster.startWorker(natsCluster.nodes[i].formatDirectURL())
	}
	waitForRequests()
	for _, agentSession := range agentLoad.stopAgents(t) {
		for callIndex, call := range agentSession.Calls {
			if call.IsDegraded() || call.Failure != "" {
				t.Errorf("call %d of session %s is degraded or failed: %s", callIndex, agentSession.ID, call)
			}
		}
	}
	t.Logf("%d requests during %d restarts", agentLoad.requestCount.Load(), restartCount)
}

func TestProxy_StartsDegradedBehindBalancerWithoutServers(t *testing.T) {
	natsCluster := &cluster{t: t, tlsFiles: generateCertificates(t)}
	proxySlot := natsCluster.startProxy("tls://"+startRelay(t, func() string { return "" }), proxyDeadline)
	path, body := (&conversation{route: chatRoute}).appendUserMessage("Hello.").buildRequest()
	response := check.Must(proxySlot.postRequest(newSessionProvider(), "s", path, body, ""))
	check.Equal(t, "the status", response.status, http.StatusOK)
	check.Equal(t, "the reason", response.reason, "degraded")
}
