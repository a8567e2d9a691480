package engine_test

import (
	"errors"
	"fmt"
	"runtime"
	"strings"
	"testing"

	"github.com/secateur/secateur/internal/engine"
	"github.com/secateur/secateur/internal/synthetic"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/pipeline"
)

const nowMs = 1_900_000_000_000

func TestDecideRequest_BadRequestErrorNamesCause(t *testing.T) {
	for body, expected := range map[string]string{
		`{}`:                                      "`messages` is missing",
		`{"messages":[],"format":"cohere"}`:       `format is "cohere"; it must be one of "openclaw"`,
		`{"messages":[],"config":{"mode":"on"}}`:  `config.mode is "on"`,
		`{"messages":[],"contextWindow":-1}`:      "contextWindow is -1",
		`{"messages":[],"route":{"auth":"key"}}`:  "route.auth",
		`{"messages":[],"outcome":{}}`:            "outcome.success is missing",
		`{"base":{"count":-1}}`:                   "base.count is -1",
		`{"base":{"count":0},"view":true}`:        "`view` requires the complete history",
		`{"messages":[],"peek":true,"more":true}`: "`peek` cannot be combined with `more`",
		`{"messages":[{},7]}`:                     "message 1 is not a JSON object",
	} {
		var request wire.Request
		if err := wire.JSON.Unmarshal([]byte(body), &request); err != nil {
			t.Fatal(err)
		}
		_, err := new(engine.Engine).DecideRequest(new(pipeline.State), &request, 0, nowMs)
		if rejection, ok := errors.AsType[*wire.Error](err); !ok || rejection.Code != wire.CodeBadRequest || !strings.Contains(rejection.Message, expected) {
			t.Errorf("DecideRequest(%s) error = %v, expected a bad-request error containing %q", body, err, expected)
		}
	}
}

// sessionFixture holds the state of an uploaded history whose cache has expired, and the next request.
type sessionFixture struct {
	testing.TB
	state       *pipeline.State
	nextRequest wire.Request
}

func uploadHistory(tb testing.TB, history [][]byte, sizeBytes int) *sessionFixture {
	fixture := &sessionFixture{TB: tb, state: new(pipeline.State), nextRequest: wire.Request{
		Config: &wire.Config{Mode: "cache-ttl"}, ContextWindow: new(int64(sizeBytes / 5)), Messages: history,
	}}
	fixture.applyStep(fixture.decideRequest())
	step, err := new(engine.Engine).DecideOutcome(fixture.state, &wire.Outcome{Success: new(true), StartedAtMs: 1}, nowMs)
	if err != nil {
		tb.Fatal(err)
	}
	fixture.state = step.NextState
	return fixture
}

func (s *sessionFixture) decideRequest() engine.Step {
	step, err := new(engine.Engine).DecideRequest(s.state, &s.nextRequest, 0, nowMs)
	if err != nil {
		s.Fatal(err)
	}
	return step
}

func (s *sessionFixture) applyStep(step engine.Step) {
	s.state = step.NextState
	s.nextRequest.Messages, s.nextRequest.Base = nil, &wire.Base{Count: s.state.Len(), Digest: step.Answer.Digest}
	s.nextRequest.Epoch, s.nextRequest.Version, s.nextRequest.IsIncremental = step.Answer.Epoch, new(step.Answer.Version), true
}

func measureHeapBytes() int {
	var stats runtime.MemStats
	runtime.GC()
	runtime.GC() // the second cycle empties each sync.Pool
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}

func TestState_Pruned10MBSessionUsesUnder1MB(t *testing.T) {
	const sizeBytes = 10_000_000
	initialHeapBytes := measureHeapBytes()
	fixture := uploadHistory(t, synthetic.GenerateSession(1, sizeBytes), sizeBytes)
	if fixture.applyStep(fixture.decideRequest()); len(fixture.state.Summarize().Replacements) < 500 {
		t.Fatal("the round made fewer than the expected 500 replacements")
	}
	retainedBytes, estimatedBytes := measureHeapBytes()-initialHeapBytes, fixture.state.EstimateMemoryBytes()
	// A worker also holds the 8-byte digest of each stored message.
	totalBytes := retainedBytes + 8*fixture.state.Len()
	t.Logf("%d messages retain %d bytes, estimated at %d; %d in a worker", fixture.state.Len(), retainedBytes, estimatedBytes, totalBytes)
	if totalBytes > 1_000_000 || retainedBytes > estimatedBytes*5/4 {
		t.Errorf("the state uses %d bytes (%d in a worker), expected at most 5/4 of the estimate %d (1000000 in a worker)", retainedBytes, totalBytes, estimatedBytes)
	}
}

func BenchmarkEngine(b *testing.B) {
	for _, sizeBytes := range []int{1e6, 1e7, 1e8} {
		b.Run(fmt.Sprint(sizeBytes/1e6, "MB"), func(b *testing.B) {
			generator := synthetic.New(1)
			history := generator.GenerateHistory(sizeBytes)
			b.Run("upload", func(b *testing.B) {
				for b.SetBytes(int64(sizeBytes)); b.Loop(); {
					uploadHistory(b, history, sizeBytes)
				}
			})
			fixture := uploadHistory(b, history, sizeBytes)
			b.Run("round", func(b *testing.B) {
				for b.Loop() {
					fixture.decideRequest()
				}
			})
			fixture.applyStep(fixture.decideRequest())
			snapshot, _ := fixture.state.MarshalBinary()
			b.Run("save", func(b *testing.B) {
				for b.Loop() {
					_, _ = fixture.state.MarshalBinary()
				}
				b.ReportMetric(float64(len(snapshot)), "snapshot-bytes")
			})
			b.Run("load", func(b *testing.B) {
				for b.Loop() {
					if err := new(pipeline.State).UnmarshalBinary(snapshot); err != nil {
						b.Fatal(err)
					}
				}
			})
			fixture.nextRequest.Messages = generator.GenerateTurn()
			b.Run("append", func(b *testing.B) {
				for b.Loop() {
					_, _ = fixture.decideRequest().Record.MarshalBinary()
				}
			})
		})
	}
}
