package client_test

import (
	"bytes"
	"context"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/secateur/secateur/client"
	"github.com/secateur/secateur/internal/bootstrap"
	"github.com/secateur/secateur/internal/testkit/testenv"
	"github.com/secateur/secateur/internal/testkit/testpool"
	"github.com/secateur/secateur/subjects"
)

func TestUpload_RestartedClientDoesNotResendHistory(t *testing.T) {
	gateway := newTestGateway(t, 3_000_000)
	prunedMessages := gateway.runFirstRound().Messages()
	gateway.pool.RestartWorkers(2)
	gateway = gateway.copyWithNewClient()
	turn := gateway.generator.GenerateTurn()
	gateway.addMessages(turn...)
	if sentBytes, _ := gateway.measureTraffic(func() { assertMessages(t, gateway.mustAppend(client.ReasonWarm), prunedMessages, turn) }); sentBytes > countBytes(turn)+1000 {
		t.Errorf("sent %d bytes for a turn of %d bytes, expected at most 1,000 bytes of overhead", sentBytes, countBytes(turn))
	}
}

func TestUpload_FiveMegabyteImageIsSentOnceAndPruned(t *testing.T) {
	gateway := newTestGateway(t, 100_000)
	gateway.pool.RestartWorkers(3) // so that the fragments reach different workers
	gateway.addMessages(gateway.generator.GenerateScreenshot(5_000_000)...)
	imageIndex := len(gateway.Messages) - 1
	view := gateway.mustProject("no-clock")
	if !bytes.Equal(view.Messages()[imageIndex], gateway.Messages[imageIndex]) {
		t.Fatal("the view changed the newest image, expected it to be unedited")
	}
	gateway.reportSuccess(view)

	gateway.addMessages(gateway.generator.GenerateHistory(100_000)...)
	gateway.advanceClock(time.Hour)
	sentBytes, _ := gateway.measureTraffic(func() { view = gateway.mustAppend(client.ReasonPruned) })
	if remainingBytes := len(view.Messages()[imageIndex]); remainingBytes > 1000 || sentBytes > 200_000 {
		t.Errorf("the image message has %d bytes and %d bytes were sent, expected at most 1,000 and 200,000", remainingBytes, sentBytes)
	}
	gateway.reportSuccess(view)
	assertMessages(t, gateway.copyWithNewClient().mustProject(client.ReasonWarm), view.Messages())
}

func TestUpload_ResumesAfterInterruption(t *testing.T) {
	gateway := newTestGateway(t, 6_000_000)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	pageCount := 0
	gateway.subscribe(subjects.AnySession.PreRequest(), func(msg *nats.Msg) {
		if pageCount += len(msg.Data) / 800_000; pageCount == 3 {
			cancel()
		}
	})
	gateway.assertReason(client.ReasonDegraded, gateway.client.Project(ctx, gateway.Request))
	if sentBytes, _ := gateway.measureTraffic(func() { gateway.mustProject("no-clock") }); sentBytes > countBytes(gateway.Messages)-1_800_000 {
		t.Errorf("the resumed upload sent %d of %d bytes, expected it to skip at least 1,800,000", sentBytes, countBytes(gateway.Messages))
	}
}

func TestProject_LongAnswerIsPaginated(t *testing.T) {
	gateway := newTestGateway(t, 1000)
	for range 16_000 {
		gateway.addMessages(gateway.generator.GenerateToolCall(100)...)
	}
	pageRequests := make(chan struct{}, 100)
	gateway.subscribe(subjects.AnySession.PreRequest(), func(msg *nats.Msg) {
		if bytes.Contains(msg.Data, []byte("editsFrom")) {
			pageRequests <- struct{}{}
		}
	})
	view := gateway.runFirstRound()
	testenv.WaitUntil(t, "the client requests another page of edits", func() bool { return len(pageRequests) > 0 })
	clearedCount := 0
	for _, message := range view.Edited() {
		clearedCount += bytes.Count(message, []byte("[Old tool result content cleared]"))
	}
	if clearedCount < 16_000-3 {
		t.Errorf("cleared result count = %d, expected at least 15,997", clearedCount)
	}
	peekGateway := gateway.copyWithNewClient()
	peekGateway.Peek = true
	assertMessages(t, peekGateway.mustProject("peek"), view.Messages())
}

func TestUpload_PagesFitServerMaxPayload(t *testing.T) {
	configPath := filepath.Join(t.TempDir(), "nats.conf")
	if err := os.WriteFile(configPath, []byte("max_payload: 256KB\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	gateway := newGatewayForPool(t, testpool.Start(t, bootstrap.Options{NATSConfig: configPath}), 700_000)
	if maxPayloadBytes := gateway.conn.MaxPayload(); maxPayloadBytes != 256<<10 {
		t.Fatalf("max_payload = %d, expected 256 KiB", maxPayloadBytes)
	}
	gateway.addMessages(gateway.generator.GenerateScreenshot(400_000)...)
	gateway.runFirstRound()
}

func (g *testGateway) subscribe(subject string, handler nats.MsgHandler) *nats.Subscription {
	g.t.Helper()
	conn := g.pool.Connect()
	subscription, err := conn.Subscribe(subject, handler)
	if err != nil {
		g.t.Fatal(err)
	}
	if err := conn.Flush(); err != nil {
		g.t.Fatal(err)
	}
	return subscription
}
