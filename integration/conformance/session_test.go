// Package conformance_test checks Secateur against test vectors recorded from OpenClaw. Each scenario runs on a
// session, in process and over NATS; the table tests check single functions. The vector structs are decoded by their Go
// field names.
package conformance_test

import (
	"encoding/json"
	"testing"
	"time"

	"github.com/secateur/secateur/internal/engine"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/pipeline"
)

type jsonObject = map[string]any

// session is the interface that a JSON gateway has to one session.
type session interface {
	sendRequest(t *testing.T, body jsonObject) wire.Answer
	sendOutcome(t *testing.T, body jsonObject)
	reset(t *testing.T)
	// restart discards all in-memory state.
	restart(t *testing.T)
	// readCacheClock returns the stored time of the last cache access, in milliseconds.
	readCacheClock(t *testing.T) int64
}

// inProcessSession implements session by calling the engine directly.
type inProcessSession struct {
	engine engine.Engine
	state  *pipeline.State
}

func newInProcessSession() *inProcessSession { return &inProcessSession{state: new(pipeline.State)} }

func (s *inProcessSession) sendRequest(t *testing.T, body jsonObject) wire.Answer {
	var request wire.Request
	check.NoError(t, wire.JSON.Unmarshal(marshalJSON(t, body), &request))
	step, err := s.engine.DecideRequest(s.state, &request, 0, time.Now().UnixMilli())
	check.NoError(t, err)
	s.state = step.NextState
	return step.Answer
}

func (s *inProcessSession) sendOutcome(t *testing.T, body jsonObject) {
	var outcome wire.Outcome
	check.NoError(t, wire.JSON.Unmarshal(marshalJSON(t, body), &outcome))
	step, err := s.engine.DecideOutcome(s.state, &outcome, time.Now().UnixMilli())
	check.NoError(t, err)
	s.state = step.NextState
}

func (s *inProcessSession) reset(*testing.T) {
	s.state = s.engine.DecideReset(s.state, time.Now().UnixMilli()).NextState
}

func (s *inProcessSession) restart(t *testing.T) {
	snapshot, err := s.state.MarshalBinary()
	check.NoError(t, err)
	s.state = new(pipeline.State)
	check.NoError(t, s.state.UnmarshalBinary(snapshot))
}

func (s *inProcessSession) readCacheClock(*testing.T) int64 {
	return s.state.Summarize().LastCacheAccessMs
}

func marshalJSON(t *testing.T, value any) []byte {
	t.Helper()
	data, err := json.Marshal(value)
	check.NoError(t, err)
	return data
}
