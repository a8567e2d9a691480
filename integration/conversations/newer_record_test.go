package conversations

import (
	"strings"
	"testing"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/vmihailenco/msgpack/v5"

	"github.com/secateur/secateur/internal/store"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/testenv"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/subjects"
)

func TestNewerRecord_ErrorAdvisesUpgrade(t *testing.T) {
	for name, envelope := range map[string]map[string]any{
		"version": {"v": 3, "n": "anything"},
		"field":   {"v": 2, "n": 9, "later": true},
	} {
		testFixture := newFixture(t, wire.Config{})
		testProxy := testFixture.startProxy()
		testAgent := testFixture.newAgent(testSessionID, nonBindingModel, "Do the task.")
		testAgent.runSteps(testProxy.url, "log", 2)
		testProxy.waitForOutcomes()
		conn := testFixture.pool.Connect()
		check.Must(check.Must(jetstream.New(conn)).Publish(t.Context(), store.FormatLogSubject(0, testSessionID), check.Must(msgpack.Marshal(envelope))))

		check.Equal(t, name+": reason", testAgent.runSteps(testProxy.url, "log", 1).reason, "degraded")
		rejection := string(check.Must(conn.RequestWithContext(t.Context(), subjects.Token(testSessionID).PreRequest(), []byte(`{"messages":[]}`))).Data)
		_, sessionStderr, _ := testenv.Run(t, "secateur", "session", testSessionID, "--nats-url", testFixture.pool.URL())
		_, verifyStderr, _ := testenv.Run(t, "replayer", "--verify", "--nats-url", testFixture.pool.URL())
		for _, output := range []string{rejection, sessionStderr, verifyStderr} {
			if !strings.Contains(output, "upgrade this worker") || strings.Contains(output, "damaged") {
				t.Errorf("%s: output = %s; expected advice to upgrade and no report of damage", name, output)
			}
		}
	}
}
