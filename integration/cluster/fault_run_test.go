//go:build unix

package cluster

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/secateur/secateur/integration/cluster/internal/checker"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/testenv"
)

var (
	nodeCountFlag     = flag.Int("nodes", 3, "number of servers in the long fault run: 3, or 1, where a corrupted file has no replica")
	requestCountFlag  = flag.Int64("requests", 200_000, "number of requests after which the long fault run ends, once it has also injected its faults")
	faultCountFlag    = flag.Int("faults", 200, "number of faults in the long fault run")
	timeLimitFlag     = flag.Duration("limit", 20*time.Minute, "time after which the long fault run stops and is verified, even if it has not reached -requests and -faults")
	requestRateFlag   = flag.Int("rate", 1000, "maximum requests per second in the long fault run")
	agentCountFlag    = flag.Int("agents", 16, "number of agents in the long fault run; too many for the CPU make every response miss the deadline")
	deadlineFlag      = flag.Duration("deadline", proxyDeadline, "the proxies' deadline in a fault run; a request whose response misses it is sent twice")
	faultIntervalFlag = flag.Duration("fault-interval", 500*time.Millisecond, "approximate minimum interval between worker faults in the long fault run")
)

const (
	// proxyDeadline is twice the default, since all processes share a few cores.
	proxyDeadline = 500 * time.Millisecond
	agentInterval = 150 * time.Millisecond
)

func TestShortFaultRun_ViolatesNoCheckerRule(t *testing.T) {
	const shortDuration = 300 * time.Millisecond
	for name, testCase := range map[string]struct {
		nodeCount int
		faults    []fault
	}{
		// The run has time for only one node fault, since an election takes up to ten seconds.
		"cluster": {3, clusterFaults[:1]},
		"server":  {1, diskFaults[:3]},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			fixture := startFaultFixture(t, testCase.nodeCount)
			agentLoad := startWorkload(t, fixture.proxies, 12, agentInterval/2)
			figures := fixture.verifyRun(agentLoad, fixture.injectFaults([]*faultSchedule{
				{faults: testCase.faults, faultDuration: shortDuration, faultInterval: time.Duration(testCase.nodeCount*testCase.nodeCount) * 2 * time.Second},
				{faults: bucketFaults, faultDuration: shortDuration, faultInterval: time.Hour},
				{faults: workerFaults, faultDuration: 2 * shortDuration, faultInterval: shortDuration},
			}, time.Minute, func(int) bool { return agentLoad.requestCount.Load() >= 1000 }))
			requireScenarioCoverage(t, figures)
		})
	}
}

func TestLongFaultRun_ViolatesNoCheckerRule(t *testing.T) {
	skipUnlessLong(t)
	fixture := startFaultFixture(t, *nodeCountFlag)
	agentLoad := startWorkload(t, fixture.proxies, *agentCountFlag, time.Second*time.Duration(*agentCountFlag)/time.Duration(*requestRateFlag))
	// Faults are paced by the request count, so that slow and fast machines send the same number of requests between
	// two faults.
	newFaultQuota := func(fraction float64) func(int) bool {
		return func(injectedCount int) bool {
			return float64(injectedCount)+0.5 <= fraction*float64(*faultCountFlag)*float64(agentLoad.requestCount.Load())/float64(*requestCountFlag)
		}
	}
	nodeSchedule := &faultSchedule{faults: slices.Concat(diskFaults, serverFaults), faultDuration: 300 * time.Millisecond, faultInterval: 3 * *faultIntervalFlag, isAllowed: newFaultQuota(0.28)}
	if *nodeCountFlag > 1 {
		nodeSchedule = &faultSchedule{faults: slices.Concat(nodeSchedule.faults, clusterFaults), faultDuration: 2 * time.Second, faultInterval: 4 * *faultIntervalFlag, isAllowed: newFaultQuota(0.23)}
	}
	figures := fixture.verifyRun(agentLoad, fixture.injectFaults([]*faultSchedule{
		nodeSchedule,
		{faults: bucketFaults, faultDuration: time.Second, faultInterval: 10 * *faultIntervalFlag, isAllowed: newFaultQuota(0.02)},
		{faults: workerFaults, faultDuration: 700 * time.Millisecond, faultInterval: *faultIntervalFlag, isAllowed: newFaultQuota(0.75)},
	}, *timeLimitFlag, func(faultCount int) bool {
		return faultCount >= *faultCountFlag && agentLoad.requestCount.Load() >= *requestCountFlag
	}))
	requireScenarioCoverage(t, figures)
	requireCapabilityAndRouteCoverage(t, figures)
	fixture.logCPUTime(figures.Counts["requests"])
}

// faultFixture is a cluster with three workers and two proxies, each connected through its own link.
type faultFixture struct {
	*cluster
	random    *rand.Rand
	adminJS   jetstream.JetStream
	workers   []*supervisedWorker
	proxies   []*proxy
	replayers []process
	// lastReplayCheck is the time at which a replayer was last started, or the bucket last checked.
	lastReplayCheck time.Time
	faultLog        strings.Builder
	// corruptedSizeByPath holds the size of each file at its last corruption.
	corruptedSizeByPath map[string]int64
	run                 checker.Run
}

type supervisedWorker struct {
	process
	link      *link
	url       string
	isStopped bool
}

func startFaultFixture(t *testing.T, nodeCount int) *faultFixture {
	t.Logf("seed %d", *seedFlag)
	testenv.BuildProgram(t, "replayer") // Building the replayer later would delay the faults.
	fixture := &faultFixture{cluster: startNodes(t, nodeCount), random: rand.New(rand.NewPCG(*seedFlag, 2)), corruptedSizeByPath: map[string]int64{}}
	fixture.run.CacheTTL = cacheTTL
	fixture.provisionStreams()
	fixture.adminJS = fixture.connectJetStream()
	for range 3 {
		worker := &supervisedWorker{link: newLink(t)}
		worker.url = fixture.newRelayedURL(worker.link)
		worker.process = fixture.startWorker(worker.url)
		fixture.workers = append(fixture.workers, worker)
	}
	for range 2 {
		proxyLink := newLink(t)
		proxySlot := fixture.startProxy(fixture.newRelayedURL(proxyLink), *deadlineFlag)
		proxySlot.link, fixture.proxies = proxyLink, append(fixture.proxies, proxySlot)
	}
	return fixture
}

// superviseProcesses restarts exited workers, as a service manager would, and the replayer if needed. A worker exits if
// it starts while all nodes are down.
func (f *faultFixture) superviseProcesses() {
	f.restartReplayerIfNeeded()
	for _, worker := range f.workers {
		if worker.isStopped || worker.isRunning() {
			continue
		}
		if logText := worker.Stderr(); strings.Contains(logText, "panic") || strings.Contains(logText, "fatal error") {
			f.t.Errorf("a worker crashed:\n%s", logText)
		}
		worker.process = f.startProgram("worker", worker.url, "worker")
	}
}

// verifyRun stops the workload, collects the observations and fails the test on each violation, up to 5 per rule.
func (f *faultFixture) verifyRun(agentLoad *workload, countByFault map[string]int) *checker.Figures {
	t := f.t
	defer f.saveLogs()
	faultCount := 0
	for _, count := range countByFault {
		faultCount += count
	}
	retryUntilSuccess(t, "start all workers", func() error {
		f.superviseProcesses()
		for _, worker := range f.workers {
			if logText := worker.Stderr(); !strings.Contains(logText, "ready on") || strings.Contains(logText, "draining") || !worker.isRunning() {
				return fmt.Errorf("a worker is not ready; its log:\n%s", logText)
			}
		}
		return nil
	})
	sessions := agentLoad.stopAgents(t)
	f.collectObservations(sessions)
	for _, agentSession := range sessions {
		f.run.Sessions = append(f.run.Sessions, agentSession.Session)
	}
	figures, violations := f.run.Check()
	countByRule := map[checker.Rule]int{}
	for _, violation := range violations {
		if countByRule[violation.Rule]++; countByRule[violation.Rule] <= 5 {
			t.Error(violation)
		}
	}
	figures.Counts["faults"], figures.Counts["violations"] = faultCount, len(violations)
	for name, count := range countByFault {
		figures.Counts["faults: "+name] = count
	}
	t.Logf("%s\nviolations: %v", figures, countByRule)
	if figures.Counts[checker.CountRounds] == 0 {
		t.Error("round count = 0, expected at least 1")
	}
	return figures
}

// saveLogs writes the processes' logs to the test's artifact directory, which -artifacts preserves.
func (f *faultFixture) saveLogs() {
	logByProgram := map[string]string{}
	for _, child := range f.processes {
		logByProgram[filepath.Base(child.command.Path)] += fmt.Sprintf("process %d %q\n%s", child.PID(), child.command.Args[1:], child.Stderr())
	}
	logByProgram["faults"] = f.faultLog.String()
	for name, logText := range logByProgram {
		check.NoError(f.t, os.WriteFile(filepath.Join(f.t.ArtifactDir(), name+".log"), []byte(logText), 0o600))
	}
}

// requireScenarioCoverage fails the test unless each scenario occurred. It applies only to runs that disconnect
// proxies, since the loss of one node may cause no degraded call.
func requireScenarioCoverage(t *testing.T, figures *checker.Figures) {
	requireNonzeroCounts(t, figures, checker.CountDegraded, checker.CountRecovered, "fork", "retry", "sub-agent", "compaction", checker.CountLedgerMatches)
}

func requireCapabilityAndRouteCoverage(t *testing.T, figures *checker.Figures) {
	countKeys := []string{checker.CountBreakpoints, checker.CountTTLSelections, checker.CountServerClearing}
	for _, route := range routes {
		countKeys = append(countKeys, checker.FormatRoundCountKey(route.name, false), checker.FormatRoundCountKey(route.name, true))
	}
	requireNonzeroCounts(t, figures, countKeys...)
}

func requireNonzeroCounts(t *testing.T, figures *checker.Figures, countKeys ...string) {
	for _, key := range countKeys {
		if figures.Counts[key] == 0 {
			t.Errorf("Counts[%q] = 0, expected at least 1", key)
		}
	}
}
