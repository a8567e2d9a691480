package integration

import (
	"bytes"
	"path/filepath"
	"testing"
	"time"

	"github.com/secateur/secateur/client"
	"github.com/secateur/secateur/internal/agentlog"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/testenv"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/kv"
	"github.com/secateur/secateur/subjects"
)

func TestPool_RealTranscriptKeepsItsViewAfterReplay(t *testing.T) {
	session := check.Must(agentlog.Read(testenv.FindCorpusFile(t, "transcripts/pi/refactor-two-compactions.jsonl.gz")))[0]
	dataDirectory, serverConfig := t.TempDir(), filepath.Join(testenv.ModuleRoot(), "nats.conf")
	firstWorker, url := startEmbeddedWorker(t, dataDirectory, "--nats-config", serverConfig)
	secondWorker, _ := testenv.StartWorker(t, "--nats-url", url)
	nc := connectNATS(t, url)
	const token = subjects.Token("real")
	projectedEvents, clearedEvents := check.Must(nc.SubscribeSync(token.Projected())), check.Must(nc.SubscribeSync(subjects.Cleared))

	// Send the recorded requests up to the first round.
	gateway := client.New(nc, client.Options{Deadline: requestTimeout})
	request := client.Request{Session: string(token), Format: wire.Format(session.Format), Config: &client.Config{Mode: "cache-ttl", TTL: "5m"}}
	var view *client.View
	for recordedRequest, history := range session.Histories() {
		request.Messages, request.At = history, time.UnixMilli(recordedRequest.StartedAtMs)
		view = gateway.Project(t.Context(), request)
		check.NoError(t, view.Degraded)
		check.NoError(t, gateway.Report(t.Context(), view, client.Outcome{Success: !recordedRequest.HasFailed}))
		if view.Reason == client.ReasonPruned {
			break
		}
	}
	expectedView, originalBytes := bytes.Join(view.Messages(), nil), len(bytes.Join(request.Messages, nil))
	if view.Reason != client.ReasonPruned || len(expectedView) >= originalBytes {
		t.Fatalf("reason %s with a view of %d bytes, expected a round that shortens %d bytes", view.Reason, len(expectedView), originalBytes)
	}
	t.Logf("the round changed %d messages from %d to %d bytes", len(request.Messages), originalBytes, len(expectedView))

	var clearedEvent wire.Event
	check.NoError(t, wire.JSON.Unmarshal(check.Must(clearedEvents.NextMsg(requestTimeout)).Data, &clearedEvent))
	check.Equal(t, "request of the cleared event", clearedEvent.RequestID, view.RequestID)
	var projectedAnswer wire.Answer
	for projectedAnswer.Reason != wire.ReasonPruned {
		projectedAnswer = wire.Answer{}
		check.NoError(t, wire.Msgpack.Unmarshal(check.Must(projectedEvents.NextMsg(requestTimeout)).Data, &projectedAnswer))
	}
	check.Equal(t, "request of the projected event", projectedAnswer.ID, view.RequestID)

	(&rawSession{t: t, nc: nc, token: token}).waitForSnapshot()
	check.NoError(t, newJetStream(t, nc).DeleteKeyValue(t.Context(), kv.Bucket))
	report := runReplayer(t, url, 0)
	check.Equal(t, "missing and written snapshots", [2]int{report.MissingCount, report.WrittenCount}, [2]int{1, 1})

	check.Equal(t, "snapshots that equal the log", runReplayer(t, url, 0, "--verify").CurrentCount, 1)

	// New workers and a new client have nothing cached, so the view comes from storage.
	secondWorker.Kill()
	firstWorker.Kill()
	_, url = startEmbeddedWorker(t, dataDirectory, "--nats-config", serverConfig)
	testenv.StartWorker(t, "--nats-url", url)
	request.At = request.At.Add(time.Second)
	view = client.New(connectNATS(t, url), client.Options{Deadline: requestTimeout}).Project(t.Context(), request)
	check.Equal(t, "reason after the replay", view.Reason, wire.ReasonWarm)
	if actualView := bytes.Join(view.Messages(), nil); !bytes.Equal(actualView, expectedView) {
		t.Errorf("view after the replay (%d bytes) differs from the view before the replay (%d bytes)", len(actualView), len(expectedView))
	}
}
