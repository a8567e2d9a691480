//go:build unix

package cluster

import (
	"fmt"
	"io"
	"net/http"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"golang.org/x/sync/errgroup"

	"github.com/secateur/secateur/client"
	"github.com/secateur/secateur/internal/store/replay"
	"github.com/secateur/secateur/internal/synthetic"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/testenv"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/kv"
)

const (
	memoryLimitBytes = 512_000_000
	// The states of longSessionCount sessions of longMessageCount messages take about twice the default cache size.
	longSessionCount, longMessageCount = 1200, 2000
)

// TestScale_WorkerMemoryIsBounded uses the single server of nats.conf, since replicas do not affect a worker's memory.
func TestScale_WorkerMemoryIsBounded(t *testing.T) {
	skipUnlessLong(t)
	testenv.BuildProgram(t, "replayer") // Building first excludes the build from the measured time.
	command := exec.Command(buildNATSServer(t), "-c", filepath.Join(testenv.ModuleRoot(), "nats.conf"), "--port", "-1")
	command.Dir = t.TempDir() // The server stores its data in the working directory.
	server := testenv.StartCommand(t, command)
	url := "nats://" + server.WaitForLog(`Listening for client connections on (\S+)`)[1]
	worker, _ := testenv.StartWorker(t, "--nats-url", url, "--metrics-listen", "127.0.0.1:0")
	nc, err := nats.Connect(url)
	check.NoError(t, err)
	defer nc.Close()
	gateway := client.New(nc, longDeadlineOptions)
	projectSessions := func(prefix string, startIndex, endIndex int, buildHistory func(sessionIndex int) [][]byte) {
		group, ctx := errgroup.WithContext(t.Context())
		group.SetLimit(32)
		for sessionIndex := startIndex; sessionIndex < endIndex && ctx.Err() == nil; sessionIndex++ {
			group.Go(func() error {
				return gateway.Project(ctx, client.Request{Session: fmt.Sprint(prefix, sessionIndex), Messages: buildHistory(sessionIndex)}).Degraded
			})
		}
		check.NoError(t, group.Wait())
	}
	checkMemory := func(sessionCount int) (cachedCount int) {
		cachedCount, peakBytes := int(readMetric(t, worker, "secateur_worker_cached_sessions")), worker.PeakRSS()
		t.Logf("%d sessions, %d of them in memory: the worker's peak is %d MB", sessionCount, cachedCount, peakBytes/1e6)
		if peakBytes >= memoryLimitBytes {
			t.Errorf("worker's peak RSS = %d MB, expected under %d MB", peakBytes/1e6, memoryLimitBytes/1_000_000)
		}
		return cachedCount
	}
	buildShortHistory := func(sessionIndex int) [][]byte {
		generator := synthetic.New(uint64(sessionIndex))
		return slices.Concat([][]byte{generator.GenerateUserMessage(80)}, generator.GenerateToolCall(500), generator.GenerateToolCall(500))
	}

	projectSessions("short-", 0, 10_000, buildShortHistory)
	smallReplayTime := measureReplay(t, nc, 10_000)
	projectSessions("short-", 10_000, 100_000, buildShortHistory)
	checkMemory(100_000)
	largeReplayTime := measureReplay(t, nc, 100_000)
	t.Logf("the replayer takes %s for 10,000 sessions and %s for 100,000: %.1f times as long", smallReplayTime, largeReplayTime, float64(largeReplayTime)/float64(smallReplayTime))
	if largeReplayTime > 20*smallReplayTime { // quadratic growth would give 100
		t.Errorf("replay of 100,000 sessions took %s, expected at most 20 times the %s for 10,000", largeReplayTime, smallReplayTime)
	}

	generator := synthetic.New(0)
	history := [][]byte{generator.GenerateUserMessage(80)}
	for len(history) < longMessageCount {
		history = append(history, generator.GenerateToolCall(20)...)
	}
	for range 2 { // the second pass loads each session again
		projectSessions("long-", 0, longSessionCount, func(int) [][]byte { return history })
	}
	if checkMemory(100_000+longSessionCount) >= longSessionCount {
		t.Errorf("cached session count is at least %d, expected eviction of some long sessions", longSessionCount)
	}
}

// measureReplay deletes the bucket and returns the time that the replayer takes to rebuild it.
func measureReplay(t *testing.T, nc *nats.Conn, sessionCount int) time.Duration {
	js, err := jetstream.New(nc)
	check.NoError(t, err)
	check.NoError(t, js.DeleteKeyValue(t.Context(), kv.Bucket))
	startTime := time.Now()
	replayer := startProcess(t, testenv.BuildProgram(t, "replayer"), nil, "--nats-url", nc.ConnectedUrl(), "--json")
	for replayer.isRunning() { // The replay can exceed the timeout of Wait.
		time.Sleep(10 * time.Millisecond)
	}
	elapsed := time.Since(startTime).Round(10 * time.Millisecond)
	var report replay.Report
	if replayer.Wait() != 0 || wire.JSON.Unmarshal([]byte(replayer.Stdout()), &report) != nil || report.WrittenCount != sessionCount {
		t.Fatalf("replayer failed or did not write the expected %d snapshots: %s%s", sessionCount, replayer.Stdout(), replayer.Stderr())
	}
	return elapsed
}

func readMetric(t *testing.T, worker *testenv.Process, name string) float64 {
	response, err := http.Get(worker.WaitForLog(`metrics on (http://[^\s"]+)`)[1])
	check.NoError(t, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	check.NoError(t, err)
	match := regexp.MustCompile(`(?m)^` + name + ` (\S+)$`).FindSubmatch(body)
	if match == nil {
		t.Fatalf("metric %s not found", name)
	}
	value, err := strconv.ParseFloat(string(match[1]), 64)
	check.NoError(t, err)
	return value
}
