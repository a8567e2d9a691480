//go:build unix

package cluster

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"syscall"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/secateur/secateur/integration/cluster/internal/checker"
	"github.com/secateur/secateur/internal/store"
	"github.com/secateur/secateur/kv"
)

// fault is an injectable failure. inject returns a function that heals the fault, or nil if the fault could not be
// injected.
type fault struct {
	name   string
	inject func(*faultFixture) (heal func())
}

var serverFaults = []fault{
	{"kill a node", func(fixture *faultFixture) func() {
		return fixture.stopNodes(syscall.SIGKILL, pickRandom(fixture.random, fixture.nodes))
	}},
	{"restart a node", func(fixture *faultFixture) func() {
		return fixture.stopNodes(syscall.SIGTERM, pickRandom(fixture.random, fixture.nodes))
	}},
	{"pause a node", func(fixture *faultFixture) func() { return pickRandom(fixture.random, fixture.nodes).pause() }},
}

var clusterFaults = []fault{
	{"kill a stream's leader", func(fixture *faultFixture) func() { return fixture.stopNodes(syscall.SIGKILL, fixture.findLeader()...) }},
	{"cut a node's routes", func(fixture *faultFixture) func() {
		return pickRandom(fixture.random, fixture.nodes).routeLink.cut(fixture.t)
	}},
	{"freeze a leader's routes", func(fixture *faultFixture) func() {
		for _, natsNode := range fixture.findLeader() {
			return natsNode.routeLink.freeze()
		}
		return nil
	}},
	{"kill all nodes", func(fixture *faultFixture) func() { return fixture.stopNodes(syscall.SIGKILL, fixture.nodes...) }},
}

var workerFaults = []fault{
	{"pause a worker", func(fixture *faultFixture) func() { return pickRandom(fixture.random, fixture.workers).pause() }},
	{"kill a worker", func(fixture *faultFixture) func() { return fixture.stopWorker(syscall.SIGKILL) }},
	{"freeze a proxy's link", func(fixture *faultFixture) func() { return pickRandom(fixture.random, fixture.proxies).link.freeze() }},
	{"freeze a worker's link", func(fixture *faultFixture) func() { return pickRandom(fixture.random, fixture.workers).link.freeze() }},
	{"restart a worker", func(fixture *faultFixture) func() { return fixture.stopWorker(syscall.SIGTERM) }},
	{"cut a worker's link", func(fixture *faultFixture) func() {
		return pickRandom(fixture.random, fixture.workers).link.cut(fixture.t)
	}},
	{"cut a proxy's link", func(fixture *faultFixture) func() {
		return pickRandom(fixture.random, fixture.proxies).link.cut(fixture.t)
	}},
	{"kill a proxy", func(fixture *faultFixture) func() {
		return pickRandom(fixture.random, fixture.proxies).replaceInstance()
	}},
}

var bucketFaults = []fault{
	{"delete the bucket, then replay", func(fixture *faultFixture) func() {
		if fixture.deleteBucket() != nil {
			return nil
		}
		return func() { fixture.startReplayer() }
	}},
}

func pickRandom[T any](random *rand.Rand, choices []T) T { return choices[random.IntN(len(choices))] }

// findLeader returns the node that leads a random log stream, or no node during an election.
func (f *faultFixture) findLeader() []*node {
	ctx, cancel := context.WithTimeout(f.t.Context(), time.Second)
	defer cancel()
	stream, err := f.adminJS.Stream(ctx, store.FormatLogStreamName(f.random.IntN(shardCount)))
	if err != nil {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(f.nodes), func(natsNode *node) bool { return !isLeader(natsNode, stream) })
}

func isLeader(natsNode *node, stream jetstream.Stream) bool {
	raftGroup := stream.CachedInfo().Cluster
	return raftGroup != nil && raftGroup.Leader == natsNode.name
}

func (f *faultFixture) stopNodes(signal syscall.Signal, nodes ...*node) (heal func()) {
	if len(nodes) == 0 {
		return nil
	}
	if signal == syscall.SIGKILL {
		f.run.KillTimes = append(f.run.KillTimes, time.Now())
	}
	for _, natsNode := range nodes {
		f.stopNode(natsNode, signal)
	}
	return func() {
		for _, natsNode := range nodes {
			f.startNode(natsNode)
		}
	}
}

func (f *faultFixture) stopWorker(signal syscall.Signal) (heal func()) {
	worker := pickRandom(f.random, f.workers)
	if worker.command.Process.Signal(signal) != nil {
		return nil
	}
	worker.isStopped = true
	return func() { worker.isStopped = false }
}

func (f *faultFixture) deleteBucket() error {
	ctx, cancel := context.WithTimeout(f.t.Context(), 2*time.Second)
	defer cancel()
	startTime := time.Now()
	err := f.adminJS.DeleteKeyValue(ctx, kv.Bucket)
	if err == nil {
		f.run.DataFaults = append(f.run.DataFaults, checker.DataFault{Stream: checker.BucketStream, InjectedAt: startTime})
	}
	// An earlier attempt that timed out may have succeeded.
	if errors.Is(err, jetstream.ErrBucketNotFound) {
		return nil
	}
	return err
}

// startReplayer first kills any replayer that is still running, which also tests that an interrupted replay corrupts
// nothing.
func (f *faultFixture) startReplayer(args ...string) {
	for _, previousReplayer := range f.replayers {
		previousReplayer.Kill()
	}
	f.lastReplayCheck = time.Now()
	f.replayers = append(f.replayers, f.startProgram("admin", f.url, "replayer", append(args, "--json")...))
}

// restartReplayerIfNeeded starts a replayer if a fault ended the previous one before it created the bucket. It checks
// at most every 10 seconds. Restarting every interrupted replayer would keep one running permanently once a replay
// takes longer than the interval between faults.
func (f *faultFixture) restartReplayerIfNeeded() {
	if len(f.replayers) == 0 || time.Since(f.lastReplayCheck) < 10*time.Second || f.replayers[len(f.replayers)-1].isRunning() {
		return
	}
	f.lastReplayCheck = time.Now()
	ctx, cancel := context.WithTimeout(f.t.Context(), 300*time.Millisecond)
	defer cancel()
	if _, err := f.adminJS.KeyValue(ctx, kv.Bucket); errors.Is(err, jetstream.ErrBucketNotFound) {
		f.startReplayer()
	}
}

// faultSchedule injects its faults in round-robin order, one at a time. Faults of different schedules overlap.
type faultSchedule struct {
	faults []fault
	// faultDuration is the mean duration of a fault, and faultInterval the mean time until the next one.
	faultDuration, faultInterval time.Duration
	// isAllowed, if set, delays the next fault until it returns true for injectedCount.
	isAllowed func(injectedCount int) bool

	injectedCount  int
	nextActionTime time.Time
	heal           func()
}

// injectFaults runs the schedules until each has injected all its faults and isTargetReached returns true, or until
// timeLimit. It returns the count of each fault, after all faults are healed.
func (f *faultFixture) injectFaults(schedules []*faultSchedule, timeLimit time.Duration, isTargetReached func(faultCount int) bool) map[string]int {
	countByFault, totalCount := map[string]int{}, 0
	computeJitteredTime := func(delay time.Duration) time.Time {
		return time.Now().Add(delay/2 + time.Duration(f.random.Int64N(int64(delay))))
	}
	for _, schedule := range schedules {
		schedule.nextActionTime = time.Now().Add(time.Second)
	}
	deadline := time.Now().Add(timeLimit)
	isDone := func() bool {
		hasPendingFault := func(schedule *faultSchedule) bool { return schedule.injectedCount < len(schedule.faults) }
		return time.Now().After(deadline) || isTargetReached(totalCount) && !slices.ContainsFunc(schedules, hasPendingFault)
	}
	for hasActiveFault := false; hasActiveFault || !isDone(); time.Sleep(20 * time.Millisecond) {
		f.superviseProcesses()
		for _, schedule := range schedules {
			switch {
			case time.Now().Before(schedule.nextActionTime):
			case schedule.heal != nil:
				schedule.heal()
				schedule.heal, schedule.nextActionTime = nil, computeJitteredTime(schedule.faultInterval)
			case !isDone() && (schedule.isAllowed == nil || schedule.isAllowed(schedule.injectedCount)):
				nextFault := schedule.faults[schedule.injectedCount%len(schedule.faults)]
				if schedule.heal, schedule.nextActionTime = nextFault.inject(f), computeJitteredTime(schedule.faultDuration); schedule.heal != nil {
					fmt.Fprintln(&f.faultLog, time.Now().Format(time.StampMilli), nextFault.name)
					countByFault[nextFault.name]++
					schedule.injectedCount++
					totalCount++
				}
			}
		}
		hasActiveFault = slices.ContainsFunc(schedules, func(schedule *faultSchedule) bool { return schedule.heal != nil })
	}
	return countByFault
}
