//go:build unix

package integration

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/nats-io/nats.go"
	"golang.org/x/sync/errgroup"

	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/testenv"
	"github.com/secateur/secateur/internal/wire"
)

// startTurns runs turnCount turns of every agent concurrently, and returns a function that waits for all turns.
func (f *affinityFixture) startTurns(turnCount int) (waitForTurns func()) {
	var agentGroup errgroup.Group
	agentGroup.SetLimit(32) // Under the race detector, the server cannot serve hundreds of concurrent requests within the deadline.
	for sessionIndex := range f.agents {
		agentGroup.Go(func() (err error) {
			for turnIndex := 0; turnIndex < turnCount && err == nil; turnIndex++ {
				err = f.sendTurn(sessionIndex)
			}
			return err
		})
	}
	return func() { check.NoError(f.t, agentGroup.Wait()) }
}

func (f *affinityFixture) runTurns(turnCount int) { f.startTurns(turnCount)() }

// distributeMemberList sends requests through both proxies, so that each proxy receives the member list with an answer.
func (f *affinityFixture) distributeMemberList() {
	f.waitForMemberList()
	for range 4 {
		check.NoError(f.t, f.sendTurn(0))
	}
}

func (f *affinityFixture) expectNoneDegraded() {
	f.t.Helper()
	degradedCount, _ := f.countDegraded()
	check.Equal(f.t, "degraded requests", degradedCount, 0)
}

func readRolesConfig(t *testing.T, path string) string {
	rolesConfig, err := os.ReadFile(path)
	check.NoError(t, err)
	return string(rolesConfig)
}

func readShippedRoles(t *testing.T) string {
	return readRolesConfig(t, filepath.Join(testenv.ModuleRoot(), "deploy", "roles.conf"))
}

func TestAffinity_AvoidsLogReadsAndCachesSessionsOnce(t *testing.T) {
	const sessionCount, turnCount = 32, 12
	fixture := startAffinityFixture(t, readShippedRoles(t), 8)
	fixture.startProxiesAndAgents(sessionCount, "20s")
	fixture.distributeMemberList()
	fixture.runTurns(turnCount)
	testenv.WaitUntil(t, "all outcomes are processed", func() bool { return fixture.sumMetric(`requests_total{operation="outcome"`) >= sessionCount*turnCount })
	readCount := fixture.sumMetric("records_read_total")
	t.Logf("%d records read in %d requests and their outcomes", readCount, sessionCount*turnCount)
	if 10*readCount >= sessionCount*turnCount {
		t.Errorf("records read = %d in %d requests, expected fewer than 0.1 per request", readCount, sessionCount*turnCount)
	}
	fixture.waitUntilCachedOnce()
	fixture.expectNoneDegraded()
}

func TestAffinity_FifthWorkerTakesOneFifthOfSessions(t *testing.T) {
	const sessionCount = 300
	fixture := startAffinityFixture(t, "", 4)
	fixture.startProxiesAndAgents(sessionCount, "20s")
	fixture.distributeMemberList()
	fixture.runTurns(1)
	fixture.waitUntilCachedOnce()
	initialWorkers, initialLoadCount := fixture.workers, fixture.sumMetric("loads_total")
	fixture.addWorker()
	fixture.distributeMemberList()
	fixture.runTurns(2)
	fixture.waitUntilCachedOnce()
	movedCount, reloadCount := fixture.sumMetric("cached_sessions", fixture.workers[4]), fixture.sumMetric("loads_total", initialWorkers...)-initialLoadCount
	t.Logf("%d of %d sessions moved to the fifth worker; the others loaded %d", movedCount, sessionCount, reloadCount)
	// The range is five standard deviations wide on each side, because workers have random names.
	if movedCount < 25 || movedCount > 95 || reloadCount > sessionCount/20 {
		t.Errorf("moved sessions = %d and reloads = %d, expected 25 to 95 and at most %d", movedCount, reloadCount, sessionCount/20)
	}
	fixture.expectNoneDegraded()
}

func TestAffinity_RollingRestartDegradesNoRequest(t *testing.T) {
	fixture := startAffinityFixture(t, readShippedRoles(t), 3)
	fixture.startProxiesAndAgents(24, "20s")
	fixture.distributeMemberList()
	for range 3 { // Replace all three initial workers.
		servedCount := fixture.sumMetric("requests_total")
		waitForTurns := fixture.startTurns(8)
		testenv.WaitUntil(t, "requests are in flight", func() bool { return fixture.sumMetric("requests_total") > servedCount })
		check.Equal(t, "exit code", fixture.detachWorker().Stop(), 0)
		waitForTurns()
		fixture.addWorker()
	}
	fixture.expectNoneDegraded()
}

func TestAffinity_StoppedWorkerHandsOffSessions(t *testing.T) {
	const sessionCount, turnCount = 32, 8
	fixture := startAffinityFixture(t, "", 2)
	fixture.startProxiesAndAgents(sessionCount, "20s")
	fixture.distributeMemberList()
	fixture.runTurns(turnCount)
	fixture.waitUntilCachedOnce()
	stoppedWorker := fixture.detachWorker()
	handoffCount, readCount := fixture.sumMetric("cached_sessions", stoppedWorker), fixture.sumMetric("records_read_total")
	stoppedWorker.Stop()
	fixture.runTurns(1)
	readCount = fixture.sumMetric("records_read_total") - readCount
	t.Logf("%d sessions of %d records each were handed off; the new preferred worker read %d records", handoffCount, 2*turnCount, readCount)
	if handoffCount == 0 || readCount > handoffCount { // Allow one record per session: an outcome may arrive after the snapshot.
		t.Errorf("handed-off sessions = %d and records read = %d, expected at least one session and at most one record per session", handoffCount, readCount)
	}
	fixture.waitUntilCachedOnce()
	fixture.expectNoneDegraded()
}

func TestAffinity_WorkerFailureDegradesAtMostOneRequestPerSessionAndProxy(t *testing.T) {
	for name, signal := range map[string]syscall.Signal{"killed": syscall.SIGKILL, "paused": syscall.SIGSTOP} {
		t.Run(name, func(t *testing.T) {
			fixture := startAffinityFixture(t, "", 3)
			fixture.startProxiesAndAgents(32, "3s")
			fixture.distributeMemberList()
			fixture.runTurns(2)
			failedWorker := fixture.detachWorker()
			servedCount := fixture.sumMetric("requests_total", failedWorker)
			waitForTurns := fixture.startTurns(12)
			testenv.WaitUntil(t, "the worker is serving requests", func() bool { return fixture.sumMetric("requests_total", failedWorker) > servedCount })
			failedWorker.Signal(signal)
			waitForTurns()
			fixture.runTurns(2)
			fixture.waitForMemberList()
			fixture.runTurns(2)
			degradedCount, maxDegradedCount := fixture.countDegraded()
			t.Logf("%d requests were degraded", degradedCount)
			if maxDegradedCount > 1 {
				t.Errorf("max degraded requests per session and proxy = %d, expected at most 1", maxDegradedCount)
			}
			if signal == syscall.SIGSTOP {
				failedWorker.Signal(syscall.SIGCONT)
				fixture.workers = append(fixture.workers, failedWorker)
				fixture.distributeMemberList()
				fixture.runTurns(2)
			}
			fixture.waitUntilCachedOnce()
		})
	}
}

func TestAffinity_DeniedByRolesDegradesNoRequest(t *testing.T) {
	for name, rolesConfig := range map[string]string{
		"format version 1 roles": readRolesConfig(t, testenv.FindTestdata(t, "roles-v1.conf")),
		// Simulates a node that has not received the new roles file yet.
		"denied to gateways only": strings.Replace(readShippedRoles(t), `"secateur.home.>"`, "", 1),
	} {
		t.Run(name, func(t *testing.T) {
			fixture := startAffinityFixture(t, rolesConfig, 3)
			fixture.startProxiesAndAgents(8, "20s")
			fixture.runTurns(12)
			fixture.expectNoneDegraded()
			if cachedCount := fixture.sumMetric("cached_sessions"); cachedCount <= len(fixture.agents) {
				t.Errorf("cached sessions = %d, expected more than one copy per session without affinity", cachedCount)
			}
			testenv.RunSecateur(t, append([]string{"play"}, fixture.buildConnectionArgs("gateway")...)...)
		})
	}
}

func TestAffinity_UnawareClientSessionIsCachedByEveryWorker(t *testing.T) {
	fixture := startAffinityFixture(t, "", 3)
	fixture.waitForMemberList()
	nc := connectNATS(t, fixture.url)
	unawareSession := newRawSession(t, nc, "plain", 200<<10)
	view := unawareSession.runFirstRound()
	testenv.WaitUntil(t, "each worker has served both kinds of client", func() bool {
		unawareSession.expectWarmView(view)
		affinityRequest := &nats.Msg{Subject: "session.guest.pre-request", Header: nats.Header{wire.HeaderMemberListTag: {wire.EmptyMemberListTag}}, Data: []byte(`{"messages":[]}`)}
		check.Must(nc.RequestMsg(affinityRequest, requestTimeout))
		return fixture.sumMetric("cached_sessions") == 6
	})
	testenv.WaitUntil(t, "only the non-owned sessions are evicted", func() bool { return fixture.sumMetric("cached_sessions") == 4 })
	initialLoadCount := fixture.sumMetric("loads_total")
	for range 20 {
		unawareSession.expectWarmView(view)
	}
	check.Equal(t, "loads", fixture.sumMetric("loads_total"), initialLoadCount)
}
