package client_test

import (
	"slices"
	"testing"
	"time"

	"github.com/secateur/secateur/client"
	"github.com/secateur/secateur/internal/testkit/check"
)

// projectAndRelease returns a released, degraded view of a copy of the gateway's history. It zeroes the copy
// afterwards, to detect any reference that the client retains.
func (g *testGateway) projectAndRelease(session string) *client.View {
	request := g.Request
	request.Session, request.Messages = session, nil
	for _, message := range g.Messages {
		request.Messages = append(request.Messages, slices.Clone(message))
	}
	view := g.assertReason(client.ReasonDegraded, g.client.Project(g.t.Context(), request))
	g.client.Release(view)
	for _, message := range request.Messages {
		clear(message)
	}
	return view
}

func TestRelease_BackfillsRequestsWithinMaxBacklog(t *testing.T) {
	gateway := newTestGateway(t, 100_000)
	gateway.Branches = new(client.Branches)
	gateway.client = client.New(gateway.conn, client.Options{Deadline: longTimeoutOptions.Deadline, MaxBacklog: countBytes(gateway.Messages) * 3 / 2})
	runDuringOutage := func(action func()) {
		gateway.pool.RestartWorkers(0)
		action()
		gateway.pool.RestartWorkers(1)
		check.NoError(t, gateway.client.Flush(t.Context()))
	}
	var unreportedView *client.View
	runDuringOutage(func() { unreportedView = gateway.projectAndRelease("failed") })
	check.NoError(t, gateway.client.Report(t.Context(), unreportedView, client.Outcome{}))
	runDuringOutage(func() {
		gateway.reportSuccess(gateway.projectAndRelease("first"))
		gateway.reportSuccess(gateway.projectAndRelease("past the limit"))
	})
	runDuringOutage(func() { gateway.reportSuccess(gateway.projectAndRelease("later")) })

	gateway.advanceClock(time.Minute)
	for session, expected := range map[string]client.Reason{"failed": "no-clock", "first": "warm", "past the limit": "no-clock", "later": "warm"} {
		gateway.Session = session
		check.Equal(t, session, gateway.client.Project(t.Context(), gateway.Request).Reason, expected)
	}
}
