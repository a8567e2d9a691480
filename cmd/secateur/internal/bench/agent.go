package bench

import (
	"context"
	"errors"
	"fmt"
	"math"
	"strings"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/secateur/secateur/client"
	"github.com/secateur/secateur/internal/format"
	"github.com/secateur/secateur/internal/store"
)

const (
	shortSessionTurns, longSessionTurns = 300, 3000
	agentSampleCount                    = 200
)

// agent simulates the traffic of Claude Code: a tool loop in payback mode, with a cache breakpoint on the newest result
// and an outcome for every request.
type agent struct {
	gateway     *client.Client
	request     client.Request
	latencies   latencySamples
	storedBytes uint64
}

func (a *agent) addTurn() {
	messageCount := len(a.request.Messages)
	var output strings.Builder
	// The primes make the 60 lines of output vary deterministically between lines and turns.
	for line := range 60 {
		fmt.Fprintf(&output, `%d: request %x took %d ms\n`, line, messageCount*7919+line*104729, (messageCount+line*31)%997)
	}
	// Extract the cache breakpoint as the proxy does, so this message has the same bytes in the next request.
	resultMessage, _ := format.ExtractBreakpoints(fmt.Appendf(nil,
		`{"role":"user","content":[{"type":"tool_result","tool_use_id":"toolu_%d","content":"%s","cache_control":{"type":"ephemeral"}}]}`, messageCount, output.String()))
	a.request.Messages = append(a.request.Messages,
		fmt.Appendf(nil, `{"role":"assistant","content":[{"type":"tool_use","id":"toolu_%d","name":"Read","input":{"file_path":"%d.log"}}]}`, messageCount, messageCount), resultMessage)
}

// measureTurn adds a turn, and returns the view and the combined latency of the request and its outcome.
func (a *agent) measureTurn(ctx context.Context) (*client.View, time.Duration, error) {
	a.addTurn()
	a.request.At = a.request.At.Add(time.Second)
	startTime := time.Now()
	view := a.gateway.Append(ctx, a.request)
	err := a.gateway.Report(ctx, view, client.Outcome{Success: true, Usage: &client.Usage{PromptTokens: view.CharsAfter / 3}})
	return view, time.Since(startTime), errors.Join(view.Degraded, err)
}

func (b *benchmark) startAgent(ctx context.Context, gateway *client.Client, turnCount int) (*agent, error) {
	benchAgent := &agent{gateway: gateway, request: client.Request{
		Session: fmt.Sprint("agent-", turnCount), Format: client.FormatAnthropic, At: uploadTime, ContextWindow: 1_000_000,
		Config: &client.Config{Mode: "payback"}, Branches: &client.Branches{},
		Messages: [][]byte{[]byte(`{"role":"user","content":"Read the logs."}`)},
	}}
	for range turnCount {
		benchAgent.addTurn()
	}
	for range agentSampleCount {
		if view, _, err := benchAgent.measureTurn(ctx); err != nil || view.Reason == client.ReasonPruned {
			return benchAgent, err
		}
	}
	return nil, fmt.Errorf("payback committed no round in %d turns", agentSampleCount)
}

// measureAgentTurns measures the latency and the stored bytes per turn of a short and a long session, in alternating
// batches.
func (b *benchmark) measureAgentTurns(ctx context.Context) error {
	gateway := client.New(b.conn, client.Options{Deadline: callTimeout, MaxMemory: math.MaxInt})
	shortAgent, err := b.startAgent(ctx, gateway, shortSessionTurns)
	if err != nil {
		return err
	}
	longAgent, err := b.startAgent(ctx, gateway, longSessionTurns)
	if err != nil {
		return err
	}
	const turnsPerBatch = 20
	for range agentSampleCount / turnsPerBatch {
		for _, benchAgent := range []*agent{shortAgent, longAgent} {
			bytesBefore, err := b.readLogBytes(ctx)
			for i := 0; i < turnsPerBatch && err == nil; i++ {
				var latency time.Duration
				_, latency, err = benchAgent.measureTurn(ctx)
				benchAgent.latencies = append(benchAgent.latencies, latency)
			}
			bytesAfter, readErr := b.readLogBytes(ctx)
			if err = errors.Join(err, readErr); err != nil {
				return err
			}
			benchAgent.storedBytes += bytesAfter - bytesBefore
		}
	}
	b.result.ShortSessionTurnMs, b.result.ShortSessionTurnP99Ms = shortAgent.latencies.computeMedianAndP99()
	b.result.LongSessionTurnMs, b.result.LongSessionTurnP99Ms = longAgent.latencies.computeMedianAndP99()
	b.result.ShortSessionTurnBytes, b.result.LongSessionTurnBytes = shortAgent.storedBytes/agentSampleCount, longAgent.storedBytes/agentSampleCount
	return nil
}

// readLogBytes returns the total size of the log streams. Blob streams are ignored because the agent's turns are too
// small to write a blob.
func (b *benchmark) readLogBytes(ctx context.Context) (totalBytes uint64, err error) {
	js, err := jetstream.New(b.conn)
	if err != nil {
		return 0, err
	}
	for shard := range b.ShardCount {
		logStream, err := js.Stream(ctx, store.FormatLogStreamName(shard))
		if err != nil {
			return 0, err
		}
		totalBytes += logStream.CachedInfo().State.Bytes
	}
	return totalBytes, nil
}
