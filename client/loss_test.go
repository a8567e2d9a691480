package client_test

import (
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/secateur/secateur/client"
	"github.com/secateur/secateur/internal/store"
	"github.com/secateur/secateur/internal/testkit/check"
)

// otherGateway advances the session to the revisions that the first gateway has observed, so no revision check detects
// the data loss.
func TestProject_VersionReusedAfterDataLossGetsCurrentEdits(t *testing.T) {
	for _, hasLaterRound := range []bool{false, true} {
		gateway := newTestGateway(t, 200_000)
		gateway.reportSuccess(gateway.mustProject("no-clock"))
		logStream := check.Must(check.Must(jetstream.New(gateway.conn)).Stream(t.Context(), store.FormatLogStreamName(0)))
		lastKeptSequence := logStream.CachedInfo().State.LastSeq
		gateway.advanceClock(time.Hour)
		gateway.reportSuccess(gateway.mustProject(client.ReasonPruned))

		gateway.pool.RestartWorkers(0)
		for sequence := check.Must(logStream.Info(t.Context())).State.LastSeq; sequence > lastKeptSequence; sequence-- {
			check.NoError(t, logStream.DeleteMsg(t.Context(), sequence))
		}
		gateway.pool.RestartWorkers(1)
		gateway.Config.HardClear, gateway.Config.SoftTrim = &client.HardClear{Placeholder: new("[gone]")}, &client.SoftTrim{HeadChars: new(10), TailChars: new(10)}
		otherGateway := gateway.copyWithNewClient()
		otherGateway.reportSuccess(otherGateway.mustProject(client.ReasonPruned))

		expectedReason := client.ReasonWarm
		if hasLaterRound {
			for range 8 {
				gateway.addMessages(gateway.generator.GenerateToolCall(9000)...)
			}
			gateway.advanceClock(time.Hour)
			expectedReason = client.ReasonPruned
		}
		view := gateway.mustProject(expectedReason)
		gateway.reportSuccess(view)
		assertMessages(t, view, gateway.copyWithNewClient().mustProject(client.ReasonWarm).Messages())
	}
}
