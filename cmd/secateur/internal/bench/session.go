package bench

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/secateur/secateur/client"
	"github.com/secateur/secateur/internal/engine"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/pipeline"
)

// bytesPerWindowToken sizes the window so that a session of tool loops reaches a hard clear.
const bytesPerWindowToken = 5

var (
	sessionConfig = &wire.Config{Mode: "cache-ttl", TTL: "5m"}
	uploadTime    = time.UnixMilli(1_900_000_000_000)
	roundTime     = uploadTime.Add(time.Hour)
)

type editedMessage struct {
	index   int
	message []byte
}

// workload holds the messages that all sessions send, and the expected edits.
type workload struct {
	history      [][]byte
	turns        [][][]byte
	historyBytes int
	windowTokens int64
	// editsBeforeRound contains only aged images; editsAfterRound also contains the edits of the round.
	editsBeforeRound, editsAfterRound []editedMessage
}

// newWorkload computes the expected edits by calling the engine directly, without a client, server or store.
func newWorkload(history [][]byte) (*workload, error) {
	benchWorkload := &workload{history: history, turns: generateTurns()}
	for _, message := range history {
		benchWorkload.historyBytes += len(message) + len("\n")
	}
	benchWorkload.windowTokens = int64((benchWorkload.historyBytes + bytesPerWindowToken - 1) / bytesPerWindowToken)
	request := wire.Request{Messages: history, Config: sessionConfig, ContextWindow: &benchWorkload.windowTokens, IncludeView: true}
	var answer wire.Answer
	for _, edits := range []*[]editedMessage{&benchWorkload.editsBeforeRound, &benchWorkload.editsAfterRound} {
		step, err := new(engine.Engine).DecideRequest(new(pipeline.State), &request, 0, roundTime.UnixMilli())
		if err != nil {
			return nil, err
		}
		answer = step.Answer
		for _, edit := range answer.Edits {
			*edits = append(*edits, editedMessage{edit.Index, answer.Messages[edit.Index]})
		}
		request.Outcome = &wire.Outcome{Success: new(true), StartedAtMs: uploadTime.UnixMilli()}
	}
	if answer.Reason != wire.ReasonPruned {
		return nil, fmt.Errorf("history produces no round to measure (reason %s); expected messages in the openclaw format, with long tool results", answer.Reason)
	}
	return benchWorkload, nil
}

// session makes the timed calls of one caller, and verifies each view outside the timed interval.
type session struct {
	*workload
	gateway       *client.Client
	request       client.Request
	view          *client.View
	expectedEdits []editedMessage
	nextTurnIndex int
	payload       []byte
}

func (w *workload) newSession(gateway *client.Client, sessionID string) *session {
	return &session{workload: w, gateway: gateway, payload: slices.Concat(w.turns[0]...), request: client.Request{
		Session: sessionID, Messages: slices.Grow(slices.Clone(w.history), 2*len(w.turns)), Config: sessionConfig, ContextWindow: w.windowTokens,
	}}
}

func (s *session) measureUpload(ctx context.Context) (time.Duration, error) {
	s.request.At, s.expectedEdits = uploadTime, slices.Clone(s.editsBeforeRound)
	return s.projectAndReport(ctx, wire.ReasonNoClock)
}

func (s *session) measureRound(ctx context.Context) (time.Duration, error) {
	s.request.At, s.expectedEdits = roundTime, slices.Clone(s.editsAfterRound)
	return s.projectAndReport(ctx, wire.ReasonPruned)
}

func (s *session) measureWarmRequest(ctx context.Context) (time.Duration, error) {
	s.addTurn()
	return s.projectAndReport(ctx, wire.ReasonWarm)
}

func (s *session) projectAndReport(ctx context.Context, expectedReason wire.Reason) (time.Duration, error) {
	startTime := time.Now()
	s.view = s.gateway.Project(ctx, s.request)
	messages := s.view.Messages()
	latency := time.Since(startTime)
	if len(messages) != len(s.request.Messages) {
		return 0, fmt.Errorf("view has %d messages, expected %d", len(messages), len(s.request.Messages))
	}
	return latency, errors.Join(s.verifyView(expectedReason), s.gateway.Report(ctx, s.view, client.Outcome{Success: true}))
}

func (s *session) measureAppend(ctx context.Context) (time.Duration, error) {
	s.addTurn()
	previousChars, startTime := s.view.CharsAfter, time.Now()
	s.view = s.gateway.Append(ctx, s.request)
	latency := time.Since(startTime)
	if s.view.Degraded == nil && s.view.CharsAfter <= previousChars {
		return 0, fmt.Errorf("view has %d chars after an append, expected more than %d", s.view.CharsAfter, previousChars)
	}
	return latency, s.verifyView(wire.ReasonWarm)
}

func (s *session) addTurn() {
	s.request.Messages = append(s.request.Messages, s.turns[s.nextTurnIndex]...)
	s.nextTurnIndex++
}

func (s *session) verifyView(expectedReason wire.Reason) error {
	if s.view.Degraded != nil {
		return s.view.Degraded
	}
	if s.view.Reason != expectedReason {
		return fmt.Errorf("view reason is %s, expected %s", s.view.Reason, expectedReason)
	}
	editCount := 0
	for index, message := range s.view.Edited() {
		if editCount == len(s.expectedEdits) || s.expectedEdits[editCount].index != index || !bytes.Equal(s.expectedEdits[editCount].message, message) {
			return fmt.Errorf("view has an unexpected edit at message index %d", index)
		}
		// bytes.Equal returns immediately for identical slices, so storing message keeps the next comparison from
		// affecting the throughput.
		s.expectedEdits[editCount].message = message
		editCount++
	}
	if editCount != len(s.expectedEdits) {
		return fmt.Errorf("view has %d edits, expected %d", editCount, len(s.expectedEdits))
	}
	return nil
}

func (s *session) measureFloor(ctx context.Context, conn *nats.Conn) (time.Duration, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	startTime := time.Now()
	reply, err := conn.RequestWithContext(ctx, floorRequestPrefix+s.request.Session, s.payload)
	if err == nil && len(reply.Data) > 0 {
		err = fmt.Errorf("floor handler failed: %s", reply.Data)
	}
	return time.Since(startTime), err
}
