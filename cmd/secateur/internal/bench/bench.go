// Package bench measures the latency and throughput of the public client against workers and servers in child
// processes. Run takes Options and returns a Result; RunHost is the entry point of the child processes.
//
// The "floor" in Result is a lower bound for comparison: a bare NATS request whose handler makes one compare-and-set
// append.
package bench

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/nats-io/nats.go"
	"golang.org/x/sync/errgroup"

	"github.com/secateur/secateur/client"
	"github.com/secateur/secateur/internal/synthetic"
)

const (
	// callSampleCount is the number of timed calls in the phases that can reuse a session.
	callSampleCount = 1000
	// Throughput is measured in bursts that alternate between appends and floor requests, so both run under the same
	// machine load.
	burstCount, callsPerBurst = 5, 60
	// callTimeout replaces the client's default deadline, so a slow call is measured instead of returning a degraded
	// view.
	callTimeout = time.Minute
)

// Options configures the pool and the load of a benchmark.
type Options struct {
	// Command is the argv of a child process that calls RunHost.
	Command []string
	// CallerCount is the number of sessions. Each session provides one sample for the upload, round and cold worker
	// phases.
	CallerCount                           int
	WorkerCount, ShardCount, ReplicaCount int
	SyncAlways                            bool
	// IsolateFirstWorker runs the first worker in a separate process, like the other workers, instead of the server's
	// process.
	IsolateFirstWorker bool
	// OnPhase is called with the name of each phase before it starts.
	OnPhase func(phase string)
}

// Result holds the measurements in a flat structure, for scripts. Latencies are medians unless the field name contains
// P99.
type Result struct {
	HistoryBytes     int     `json:"bytes"`
	MessageCount     int     `json:"messages"`
	ContextWindow    int64   `json:"contextWindow"`
	EditCount        int     `json:"edits"`
	UploadMs         float64 `json:"uploadMs"`
	UploadP99Ms      float64 `json:"uploadP99Ms"`
	RoundMs          float64 `json:"roundMs"`
	RoundP99Ms       float64 `json:"roundP99Ms"`
	ColdWorkerMs     float64 `json:"coldWorkerMs"`
	ColdWorkerP99Ms  float64 `json:"coldWorkerP99Ms"`
	WarmMs           float64 `json:"warmMs"`
	WarmP99Ms        float64 `json:"warmP99Ms"`
	AppendMs         float64 `json:"appendMs"`
	AppendP99Ms      float64 `json:"appendP99Ms"`
	FloorMs          float64 `json:"floorMs"`
	FloorP99Ms       float64 `json:"floorP99Ms"`
	AppendsPerSecond float64 `json:"perSecond"`
	FloorPerSecond   float64 `json:"floorPerSecond"`
	// The ShortSession and LongSession fields measure one agent turn with its outcome, in sessions of 300 and 3,000
	// turns.
	ShortSessionTurnMs    float64 `json:"youngTurnMs"`
	ShortSessionTurnP99Ms float64 `json:"youngTurnP99Ms"`
	ShortSessionTurnBytes uint64  `json:"youngTurnBytes"`
	LongSessionTurnMs     float64 `json:"oldTurnMs"`
	LongSessionTurnP99Ms  float64 `json:"oldTurnP99Ms"`
	LongSessionTurnBytes  uint64  `json:"oldTurnBytes"`
	// CPUMsPerRequest and RecordsReadPerRequest are per call of the throughput phase, summed over callers, workers and
	// servers.
	CPUMsPerRequest       float64 `json:"cpuMsPerRequest"`
	RecordsReadPerRequest float64 `json:"recordsReadPerRequest"`
}

// benchmark holds the state of one Run. Its measure methods are the phases. They run in order on the same sessions, and
// each fills its fields of result.
type benchmark struct {
	Options
	*workload
	hosts    *hostGroup
	conn     *nats.Conn
	sessions []*session
	result   Result
}

// Run benchmarks history, which must be in the openclaw format. It also returns the pruned view of history from the
// pool.
func Run(ctx context.Context, history [][]byte, options Options) (_ Result, view [][]byte, err error) {
	benchRun := &benchmark{Options: options}
	if benchRun.workload, err = newWorkload(history); err != nil {
		return Result{}, nil, err
	}
	benchRun.result = Result{HistoryBytes: benchRun.historyBytes, MessageCount: len(history), ContextWindow: benchRun.windowTokens, EditCount: len(benchRun.editsAfterRound)}
	if benchRun.hosts, err = startHosts(ctx, options); err != nil {
		return Result{}, nil, err
	}
	defer func() { err = errors.Join(err, benchRun.hosts.stop()) }()
	if benchRun.conn, err = nats.Connect(benchRun.hosts.url); err != nil {
		return Result{}, nil, err
	}
	defer benchRun.conn.Close()
	gateway := client.New(benchRun.conn, client.Options{Deadline: callTimeout, MaxMemory: math.MaxInt})
	for i := range options.CallerCount {
		benchRun.sessions = append(benchRun.sessions, benchRun.newSession(gateway, fmt.Sprint("bench-", i)))
	}
	for _, phase := range []struct {
		name    string
		measure func(context.Context) error
	}{
		{"uploads", benchRun.measureUploads}, {"rounds", benchRun.measureRounds}, {"cold workers", benchRun.measureColdWorkers},
		{"warm requests", benchRun.measureWarmRequests}, {"appends", benchRun.measureAppends}, {"throughput", benchRun.measureThroughput}, {"an agent's turns", benchRun.measureAgentTurns},
	} {
		options.OnPhase(phase.name)
		if err := phase.measure(ctx); err != nil {
			return Result{}, nil, fmt.Errorf("%s: %w", phase.name, err)
		}
	}
	return benchRun.result, benchRun.sessions[0].view.Messages()[:len(history)], nil
}

type latencySamples []time.Duration

func (s *latencySamples) addSample(latency time.Duration, err error) error {
	*s = append(*s, latency)
	return err
}

func (s latencySamples) computeMedianAndP99() (medianMs, p99Ms float64) {
	slices.Sort(s)
	getSampleMs := func(i int) float64 { return float64(s[i].Microseconds()) / 1000 }
	return getSampleMs(len(s) / 2), getSampleMs(len(s) * 99 / 100)
}

// measureEachSession takes one sample from every session, and stores the statistics in medianMs and p99Ms.
func (b *benchmark) measureEachSession(medianMs, p99Ms *float64, measureCall func(*session) (time.Duration, error)) error {
	var latencies latencySamples
	for _, benchSession := range b.sessions {
		if err := latencies.addSample(measureCall(benchSession)); err != nil {
			return err
		}
	}
	*medianMs, *p99Ms = latencies.computeMedianAndP99()
	return nil
}

func (b *benchmark) measureUploads(ctx context.Context) error {
	return b.measureEachSession(&b.result.UploadMs, &b.result.UploadP99Ms, func(benchSession *session) (time.Duration, error) { return benchSession.measureUpload(ctx) })
}

func (b *benchmark) measureRounds(ctx context.Context) error {
	return b.measureEachSession(&b.result.RoundMs, &b.result.RoundP99Ms, func(benchSession *session) (time.Duration, error) { return benchSession.measureRound(ctx) })
}

func (b *benchmark) measureColdWorkers(ctx context.Context) error {
	if err := b.hosts.replaceWorkers(); err != nil {
		return err
	}
	var counterDeltas processCounters
	err := b.hosts.accumulateCounters(&counterDeltas, func() error {
		return b.measureEachSession(&b.result.ColdWorkerMs, &b.result.ColdWorkerP99Ms, func(benchSession *session) (time.Duration, error) { return benchSession.measureWarmRequest(ctx) })
	})
	if err == nil && int(counterDeltas.LoadCount) < len(b.sessions) {
		return fmt.Errorf("workers loaded %.0f sessions, expected at least %d", counterDeltas.LoadCount, len(b.sessions))
	}
	return err
}

// measureWarmRequests, like measureAppends, uses the sessions round-robin, so no session grows far beyond the size
// under test.
func (b *benchmark) measureWarmRequests(ctx context.Context) error {
	var latencies latencySamples
	for i := range callSampleCount {
		if err := latencies.addSample(b.sessions[i%len(b.sessions)].measureWarmRequest(ctx)); err != nil {
			return err
		}
	}
	b.result.WarmMs, b.result.WarmP99Ms = latencies.computeMedianAndP99()
	return nil
}

func (b *benchmark) measureAppends(ctx context.Context) error {
	var appendLatencies, bareAppendLatencies latencySamples
	for i := range callSampleCount {
		benchSession := b.sessions[i%len(b.sessions)]
		if err := errors.Join(appendLatencies.addSample(benchSession.measureAppend(ctx)), bareAppendLatencies.addSample(benchSession.measureFloor(ctx, b.conn))); err != nil {
			return err
		}
	}
	b.result.AppendMs, b.result.AppendP99Ms = appendLatencies.computeMedianAndP99()
	b.result.FloorMs, b.result.FloorP99Ms = bareAppendLatencies.computeMedianAndP99()
	return nil
}

func (b *benchmark) measureThroughput(ctx context.Context) error {
	var appendDuration, floorDuration time.Duration
	var counterDeltas processCounters
	runBurst := func(totalDuration *time.Duration, measureCall func(*session) (time.Duration, error)) error {
		var callers errgroup.Group
		startTime := time.Now()
		for _, benchSession := range b.sessions {
			callers.Go(func() (err error) {
				for i := 0; i < callsPerBurst && err == nil; i++ {
					_, err = measureCall(benchSession)
				}
				return err
			})
		}
		err := callers.Wait()
		*totalDuration += time.Since(startTime)
		return err
	}
	for range burstCount {
		if err := errors.Join(
			b.hosts.accumulateCounters(&counterDeltas, func() error {
				return runBurst(&appendDuration, func(benchSession *session) (time.Duration, error) { return benchSession.measureAppend(ctx) })
			}),
			runBurst(&floorDuration, func(benchSession *session) (time.Duration, error) { return benchSession.measureFloor(ctx, b.conn) }),
		); err != nil {
			return err
		}
	}
	callCount := float64(burstCount * callsPerBurst * len(b.sessions))
	b.result.AppendsPerSecond, b.result.FloorPerSecond = math.Round(callCount/appendDuration.Seconds()), math.Round(callCount/floorDuration.Seconds())
	b.result.CPUMsPerRequest, b.result.RecordsReadPerRequest = math.Round(1e6*counterDeltas.CPUSeconds/callCount)/1000, counterDeltas.RecordsReadCount/callCount
	return nil
}

// generateTurns returns enough turns for any one session. The turns are distinct, so the store cannot deduplicate them.
func generateTurns() [][][]byte {
	generator := synthetic.New(0)
	turns := make([][][]byte, 1+2*callSampleCount+burstCount*callsPerBurst)
	for i := range turns {
		turns[i] = generator.GenerateTurn()
	}
	return turns
}
