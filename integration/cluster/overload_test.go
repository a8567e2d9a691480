//go:build unix

package cluster

import (
	"bytes"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/secateur/secateur/integration/cluster/internal/checker"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/testenv"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/subjects"
)

const (
	floodSessionCount = 2000
	floodDuration     = 10 * time.Second
)

// floodBody is a request that commits one record each time that it is sent.
var floodBody = []byte(`{"messages":[{"role":"user","content":"Go on."}]}`)

func formatFloodSubject(requestIndex int) string {
	return subjects.Token(fmt.Sprint("flood-", requestIndex%floodSessionCount)).PreRequest()
}

const defaultDeadline = 250 * time.Millisecond

// TestOverload_ExcessRequestsAreRejected floods the pool with open-loop NATS requests at ten times its throughput, while agents use a proxy.
func TestOverload_ExcessRequestsAreRejected(t *testing.T) {
	skipUnlessLong(t)
	natsCluster := startCluster(t)
	natsCluster.provisionStreams()
	var workers []process
	for _, natsNode := range natsCluster.nodes {
		workers = append(workers, natsCluster.startWorker(natsNode.formatDirectURL()))
	}
	nc := natsCluster.connect("gateway", natsCluster.nodes[0].formatDirectURL())
	measureThroughput(t, nc) // This first run loads the sessions.
	baselineRate := measureThroughput(t, nc)

	agentLoad := startWorkload(t, []*proxy{natsCluster.startProxy(natsCluster.nodes[1].formatDirectURL(), defaultDeadline)}, 20, 2*defaultDeadline)
	time.Sleep(3 * time.Second)
	floodStart := time.Now()
	stats, sentCount := sendFlood(t, nc, 10*baselineRate)
	floodEnd := time.Now()
	testenv.WaitUntil(t, "a request is answered in time again", func() bool {
		reply, err := nc.Request(formatFloodSubject(0), floodBody, defaultDeadline)
		return err == nil && !isRejection(reply)
	})
	time.Sleep(5 * time.Second)
	sessions := agentLoad.stopAgents(t)
	recoveredRate := measureThroughput(t, nc)

	var floodCallCount, degradedCount int
	lastDegradedTime := floodEnd
	for _, session := range sessions {
		for _, call := range session.Calls {
			if call.StartTime.After(floodStart) && call.StartTime.Before(floodEnd) {
				if floodCallCount++; call.IsDegraded() {
					degradedCount++
				}
			}
			if call.IsDegraded() && call.StartTime.After(lastDegradedTime) {
				lastDegradedTime = call.StartTime
			}
		}
		for _, violation := range checker.CheckCalls(session.Session, cacheTTL) {
			t.Error(violation)
		}
	}
	stats.Lock()
	defer stats.Unlock()
	offeredRate := float64(sentCount) / floodEnd.Sub(floodStart).Seconds()
	t.Logf("sustained %.0f requests/s before and %.0f after; offered %.0f/s: %d served, %d rejected, %d unanswered",
		baselineRate, recoveredRate, offeredRate, stats.servedCount, len(stats.rejectionLatencies), sentCount-stats.servedCount-len(stats.rejectionLatencies))
	t.Logf("%d of the agents' %d requests were degraded, the last %s after the flood", degradedCount, floodCallCount, lastDegradedTime.Sub(floodEnd).Round(100*time.Millisecond))
	if offeredRate < 9*baselineRate || len(stats.rejectionLatencies) == 0 || degradedCount == 0 {
		t.Fatalf("pool was not overloaded tenfold: offered %.0f requests/s against a baseline of %.0f, with %d rejections and %d degraded calls", offeredRate, baselineRate, len(stats.rejectionLatencies), degradedCount)
	}
	slices.Sort(stats.rejectionLatencies)
	median, p99 := stats.rejectionLatencies[len(stats.rejectionLatencies)/2], stats.rejectionLatencies[len(stats.rejectionLatencies)*99/100]
	t.Logf("rejections took %s at the median and %s at the 99th percentile", median.Round(time.Millisecond), p99.Round(time.Millisecond))
	if median > defaultDeadline || recoveredRate < baselineRate/2 {
		t.Errorf("median rejection latency = %s and recovered rate = %.0f/s, expected at most %s and at least %.0f/s", median, recoveredRate, defaultDeadline, baselineRate/2)
	}
	for _, worker := range workers {
		if peakBytes := worker.PeakRSS(); peakBytes >= memoryLimitBytes {
			t.Errorf("worker's peak RSS = %d MB, expected under %d MB", peakBytes/1e6, memoryLimitBytes/1_000_000)
		}
	}
}

func isRejection(reply *nats.Msg) bool { return bytes.HasPrefix(reply.Data, []byte(`{"error"`)) }

// measureThroughput returns the requests per second that the pool serves to 64 closed-loop callers.
func measureThroughput(t *testing.T, nc *nats.Conn) float64 {
	const period = 4 * time.Second
	var servedCount, requestIndex atomic.Int64
	var callers sync.WaitGroup
	startTime := time.Now()
	for range 64 {
		callers.Go(func() {
			for time.Since(startTime) < period {
				if reply, err := nc.Request(formatFloodSubject(int(requestIndex.Add(1))), floodBody, period); err == nil && !isRejection(reply) {
					servedCount.Add(1)
				}
			}
		})
	}
	callers.Wait()
	if servedCount.Load() == 0 {
		t.Fatal("served request count = 0, expected at least 1")
	}
	return float64(servedCount.Load()) / time.Since(startTime).Seconds()
}

// floodStats counts the replies to a flood. Replies keep arriving after sendFlood returns.
type floodStats struct {
	sync.Mutex
	servedCount        int
	rejectionLatencies []time.Duration
}

func sendFlood(t *testing.T, nc *nats.Conn, rate float64) (stats *floodStats, sentCount int) {
	stats = &floodStats{}
	inbox, startTime := nc.NewInbox()+".", time.Now()
	_, err := nc.Subscribe(inbox+"*", func(reply *nats.Msg) {
		sendOffsetNs, _ := strconv.ParseInt(strings.TrimPrefix(reply.Subject, inbox), 10, 64)
		stats.Lock()
		defer stats.Unlock()
		if !isRejection(reply) {
			stats.servedCount++
		} else if bytes.Contains(reply.Data, []byte(wire.CodeOverloaded)) {
			stats.rejectionLatencies = append(stats.rejectionLatencies, time.Since(startTime)-time.Duration(sendOffsetNs))
		}
	})
	check.NoError(t, err)
	for ; time.Since(startTime) < floodDuration; time.Sleep(time.Millisecond) {
		for dueCount := int(rate * time.Since(startTime).Seconds()); sentCount < dueCount; sentCount++ {
			check.NoError(t, nc.PublishRequest(formatFloodSubject(sentCount), fmt.Sprint(inbox, int64(time.Since(startTime))), floodBody))
		}
	}
	return stats, sentCount
}
