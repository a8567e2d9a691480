package integration

import (
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/secateur/secateur/internal/store"
	"github.com/secateur/secateur/internal/synthetic"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/testenv"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/kv"
	"github.com/secateur/secateur/subjects"
)

const requestTimeout = 15 * time.Second

// rawSession implements the gateway side of the wire protocol directly, so that no retry or fallback in package client
// hides a worker's behaviour.
type rawSession struct {
	t           testing.TB
	nc          *nats.Conn
	token       subjects.Token
	generator   *synthetic.Generator
	history     [][]byte
	timestampMs int64
}

func newRawSession(t testing.TB, nc *nats.Conn, token subjects.Token, sizeBytes int) *rawSession {
	generator := synthetic.New(7)
	return &rawSession{t: t, nc: nc, token: token, generator: generator, history: generator.GenerateHistory(sizeBytes), timestampMs: synthetic.StartTimeMs}
}

func connectNATS(t testing.TB, url string) *nats.Conn {
	t.Helper()
	nc, err := nats.Connect(url)
	check.NoError(t, err)
	t.Cleanup(nc.Close)
	return nc
}

func newJetStream(t testing.TB, nc *nats.Conn) jetstream.JetStream {
	t.Helper()
	js, err := jetstream.New(nc)
	check.NoError(t, err)
	return js
}

func lookupStream(t testing.TB, nc *nats.Conn, name string) jetstream.Stream {
	t.Helper()
	stream, err := newJetStream(t, nc).Stream(t.Context(), name)
	check.NoError(t, err)
	return stream
}

func openStore(t testing.TB, nc *nats.Conn) *store.Store {
	t.Helper()
	sessionStore, err := store.Open(t.Context(), nc)
	check.NoError(t, err)
	return sessionStore
}

// sendRawRequest sends body to subject and decodes the reply. A rejection is returned as a *wire.Error.
func sendRawRequest(nc *nats.Conn, subject string, encoding wire.Encoding, body []byte) (*wire.Answer, error) {
	request := nats.NewMsg(subject)
	if request.Data = body; encoding == wire.Msgpack {
		request.Header.Set(wire.HeaderContentType, wire.ContentTypeMsgpack)
	}
	reply, err := nc.RequestMsg(request, requestTimeout)
	if err != nil {
		return nil, err
	}
	var errorReply wire.ErrorReply
	var answer wire.Answer
	if err := errors.Join(encoding.Unmarshal(reply.Data, &errorReply), encoding.Unmarshal(reply.Data, &answer)); err != nil {
		return nil, err
	}
	if errorReply.Error != nil {
		return nil, errorReply.Error
	}
	return &answer, nil
}

func (s *rawSession) sendRequest(request wire.Request) (*wire.Answer, error) {
	body, err := wire.Msgpack.Marshal(&request)
	if err != nil {
		return nil, err
	}
	return sendRawRequest(s.nc, s.token.PreRequest(), wire.Msgpack, body)
}

// buildRequest returns a request with the history from startIndex onward, and a base for the preceding messages. The
// context window is small enough for the history to fill it.
func (s *rawSession) buildRequest(startIndex int) wire.Request {
	request := wire.Request{
		TimestampMs: s.timestampMs, Messages: s.history[startIndex:], ContextWindow: new(int64(30_000)),
		Config: &wire.Config{Mode: "cache-ttl", TTL: "5m"},
	}
	if startIndex > 0 {
		var digest wire.Digest
		for _, message := range s.history[:startIndex] {
			digest = digest.Extend(wire.ComputeDigest(message))
		}
		request.Base = &wire.Base{Count: startIndex, Digest: digest.String()}
	}
	return request
}

func (s *rawSession) expectReason(expectedReason wire.Reason, request wire.Request) *wire.Answer {
	s.t.Helper()
	answer, err := s.sendRequest(request)
	check.NoError(s.t, err)
	if answer.Reason != expectedReason {
		s.t.Fatalf("answer.Reason = %q, expected %q", answer.Reason, expectedReason)
	}
	return answer
}

// expectRejection sends request, requires a rejection with expectedCode, and returns the error text.
func (s *rawSession) expectRejection(expectedCode wire.Code, request wire.Request) string {
	s.t.Helper()
	_, err := s.sendRequest(request)
	if !store.HasCode(err, expectedCode) {
		s.t.Fatalf("sendRequest() error = %v, expected code %s", err, expectedCode)
	}
	return err.Error()
}

func (s *rawSession) reportSuccess(outcome wire.Outcome) {
	s.t.Helper()
	outcome.Success, outcome.StartedAtMs = new(true), s.timestampMs
	body, err := wire.JSON.Marshal(&outcome)
	check.NoError(s.t, err)
	_, err = sendRawRequest(s.nc, s.token.Outcome(), wire.JSON, body)
	check.NoError(s.t, err)
}

// expireCache uploads the history and advances the clock past the cache TTL, so that the next request starts a round.
func (s *rawSession) expireCache() {
	s.t.Helper()
	s.expectReason(wire.ReasonNoClock, s.buildRequest(0))
	s.reportSuccess(wire.Outcome{})
	s.timestampMs += (6 * time.Minute).Milliseconds()
}

// runFirstRound takes a new session through its first round and returns the pruned view.
func (s *rawSession) runFirstRound() [][]byte {
	s.t.Helper()
	s.expireCache()
	answer := s.expectReason(wire.ReasonPruned, s.buildRequest(0))
	s.reportSuccess(wire.Outcome{})
	s.timestampMs += 1000
	return s.applyEdits(answer)
}

// sendTurn appends one turn to the history and sends it within the cache TTL.
func (s *rawSession) sendTurn() *wire.Answer {
	s.t.Helper()
	startIndex := len(s.history)
	s.history = append(s.history, s.generator.GenerateTurn()...)
	return s.expectReason(wire.ReasonWarm, s.buildRequest(startIndex))
}

func (s *rawSession) applyEdits(answer *wire.Answer) [][]byte {
	s.t.Helper()
	view, err := wire.ApplyEdits(s.history, answer.Edits)
	check.NoError(s.t, err)
	return view
}

// expectWarmView sends a request without a config and requires a warm answer whose view starts with expectedView. That
// result shows that the session's settings, clock and replacements were preserved.
func (s *rawSession) expectWarmView(expectedView [][]byte) {
	s.t.Helper()
	request := s.buildRequest(len(s.history))
	request.Config = nil
	view := s.applyEdits(s.expectReason(wire.ReasonWarm, request))
	if !slices.EqualFunc(view[:len(expectedView)], expectedView, slices.Equal) {
		s.t.Fatalf("view differs from the expected view in its first %d messages", len(expectedView))
	}
}

func (s *rawSession) waitForSnapshot() kv.Snapshot {
	s.t.Helper()
	snapshotStore := kv.New(newJetStream(s.t, s.nc))
	var snapshot kv.Snapshot
	testenv.WaitUntil(s.t, "the session has a snapshot", func() bool {
		var err error
		snapshot, err = snapshotStore.Get(s.t.Context(), s.token)
		return err == nil && snapshot.Sequence > 0
	})
	return snapshot
}

// buildFragmentRequests appends message to the history and returns the requests that upload message in fragments of 700
// KiB.
func (s *rawSession) buildFragmentRequests(message []byte) []wire.Request {
	var requests []wire.Request
	offset := 0
	for chunk := range slices.Chunk(message, 700<<10) {
		request := s.buildRequest(len(s.history))
		request.HasMore = true
		request.Fragment = &wire.Fragment{Digest: wire.ComputeDigest(message).String(), Size: len(message), Offset: offset, Data: chunk}
		requests, offset = append(requests, request), offset+len(chunk)
	}
	s.history = append(s.history, message)
	return requests
}

func (s *rawSession) uploadMessage(message []byte) {
	s.t.Helper()
	for _, request := range s.buildFragmentRequests(message) {
		s.expectReason(wire.ReasonPage, request)
	}
}
