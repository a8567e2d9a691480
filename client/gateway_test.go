package client_test

import (
	"bytes"
	"slices"
	"testing"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/secateur/secateur/client"
	"github.com/secateur/secateur/internal/bootstrap"
	"github.com/secateur/secateur/internal/synthetic"
	"github.com/secateur/secateur/internal/testkit/testpool"
)

// longTimeoutOptions prevents degraded views from a healthy pool on a heavily loaded machine.
var longTimeoutOptions = client.Options{Deadline: 20 * time.Second}

// testGateway drives one session with a simulated clock.
type testGateway struct {
	t         testing.TB
	pool      *testpool.Pool
	conn      *nats.Conn
	client    *client.Client
	generator *synthetic.Generator
	client.Request
}

func newTestGateway(t testing.TB, historyBytes int) *testGateway {
	t.Helper()
	return newGatewayForPool(t, testpool.Start(t, bootstrap.Options{}), historyBytes)
}

func newGatewayForPool(t testing.TB, pool *testpool.Pool, historyBytes int) *testGateway {
	t.Helper()
	gateway := &testGateway{t: t, pool: pool, conn: pool.Connect(), generator: synthetic.New(1)}
	gateway.client = client.New(gateway.conn, longTimeoutOptions)
	gateway.Request = client.Request{
		Session:       "agent:main",
		Messages:      gateway.generator.GenerateHistory(historyBytes),
		At:            time.UnixMilli(synthetic.StartTimeMs),
		Config:        &client.Config{Mode: "cache-ttl", TTL: "5m"},
		ContextWindow: int64(historyBytes / 5),
	}
	return gateway
}

// copyWithNewClient simulates a restart: it returns a gateway with the same history and a client without cached state.
func (g *testGateway) copyWithNewClient() *testGateway {
	gatewayCopy := *g
	gatewayCopy.client, gatewayCopy.Messages = client.New(g.conn, longTimeoutOptions), slices.Clone(g.Messages)
	return &gatewayCopy
}

func (g *testGateway) addMessages(messages ...[]byte) { g.Messages = append(g.Messages, messages...) }

func (g *testGateway) advanceClock(duration time.Duration) { g.At = g.At.Add(duration) }

func (g *testGateway) mustProject(expected client.Reason) *client.View {
	g.t.Helper()
	return g.assertReason(expected, g.client.Project(g.t.Context(), g.Request))
}

func (g *testGateway) mustAppend(expected client.Reason) *client.View {
	g.t.Helper()
	return g.assertReason(expected, g.client.Append(g.t.Context(), g.Request))
}

func (g *testGateway) assertReason(expected client.Reason, view *client.View) *client.View {
	g.t.Helper()
	if view.Reason != expected || (view.Degraded != nil) != (expected == client.ReasonDegraded) {
		g.t.Fatalf("view.Reason = %s (Degraded: %v), expected %s", view.Reason, view.Degraded, expected)
	}
	return view
}

func (g *testGateway) reportSuccess(view *client.View) {
	g.t.Helper()
	if err := g.client.Report(g.t.Context(), view, client.Outcome{Success: true}); err != nil {
		g.t.Fatal(err)
	}
}

// runFirstRound takes a new session through its first round and leaves the cache warm.
func (g *testGateway) runFirstRound() *client.View {
	g.t.Helper()
	g.reportSuccess(g.mustProject("no-clock"))
	g.advanceClock(time.Hour)
	view := g.mustProject(client.ReasonPruned)
	g.reportSuccess(view)
	if countBytes(view.Messages()) >= countBytes(g.Messages) {
		g.t.Fatalf("the pruned view has %d bytes, expected fewer than the history's %d", countBytes(view.Messages()), countBytes(g.Messages))
	}
	return view
}

// measureTraffic returns the number of bytes that the connection sends and receives during call.
func (g *testGateway) measureTraffic(call func()) (sentBytes, receivedBytes int) {
	statsBefore := g.conn.Stats()
	call()
	statsAfter := g.conn.Stats()
	return int(statsAfter.OutBytes - statsBefore.OutBytes), int(statsAfter.InBytes - statsBefore.InBytes)
}

func countBytes(messages [][]byte) int {
	totalBytes := 0
	for _, message := range messages {
		totalBytes += len(message)
	}
	return totalBytes
}

func assertMessages(t testing.TB, view *client.View, expectedParts ...[][]byte) {
	t.Helper()
	actual, expected := view.Messages(), slices.Concat(expectedParts...)
	if len(actual) != len(expected) {
		t.Fatalf("the view has %d messages, expected %d", len(actual), len(expected))
	}
	for i := range actual {
		if !bytes.Equal(actual[i], expected[i]) {
			t.Fatalf("message %d:\n  actual %.200s\nexpected %.200s", i, actual[i], expected[i])
		}
	}
}
