package conformance_test

import (
	"testing"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/secateur/secateur/internal/bootstrap"
	"github.com/secateur/secateur/internal/store"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/testpool"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/subjects"
)

const workerCount = 2

// natsSession implements session over NATS. The queue group picks the worker for each request.
type natsSession struct {
	pool  *testpool.Pool
	conn  *nats.Conn
	store *store.Store
	token subjects.Token
}

func TestScenarios_MatchVectorsThroughTwoWorkers(t *testing.T) {
	remoteSession := natsSession{pool: testpool.Start(t, bootstrap.Options{})}
	remoteSession.pool.RestartWorkers(workerCount)
	remoteSession.conn = remoteSession.pool.Connect()
	var err error
	remoteSession.store, err = store.Open(t.Context(), remoteSession.conn)
	check.NoError(t, err)
	for _, testScenario := range loadScenarios(t) {
		t.Run(testScenario.Name, func(t *testing.T) {
			remoteSession.token, err = subjects.Encode(testScenario.Name)
			check.NoError(t, err)
			testScenario.run(t, remoteSession)
		})
	}
}

func (s natsSession) roundTrip(t *testing.T, subject string, body jsonObject) []byte {
	reply, err := s.conn.Request(subject, marshalJSON(t, body), 30*time.Second)
	check.NoError(t, err)
	return reply.Data
}

func (s natsSession) sendRequest(t *testing.T, body jsonObject) (answer wire.Answer) {
	reply := s.roundTrip(t, s.token.PreRequest(), body)
	if check.NoError(t, wire.JSON.Unmarshal(reply, &answer)); answer.Reason == "" {
		t.Fatalf("reply on %s = %s, expected an answer with a reason", s.token.PreRequest(), reply)
	}
	return answer
}

func (s natsSession) requireAck(t *testing.T, subject string, body jsonObject) {
	if reply := s.roundTrip(t, subject, body); string(reply) != "{}" {
		t.Fatalf("reply on %s = %s, expected {}", subject, reply)
	}
}

func (s natsSession) sendOutcome(t *testing.T, body jsonObject) {
	s.requireAck(t, s.token.Outcome(), body)
}
func (s natsSession) reset(t *testing.T) { s.requireAck(t, s.token.Reset(), jsonObject{}) }
func (s natsSession) restart(*testing.T) { s.pool.RestartWorkers(workerCount) }

func (s natsSession) readCacheClock(t *testing.T) int64 {
	storedSession, err := s.store.Load(t.Context(), s.token)
	check.NoError(t, err)
	return storedSession.State.Summarize().LastCacheAccessMs
}
