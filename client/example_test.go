package client_test

import (
	"context"
	"fmt"
	"log"
	"strings"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/secateur/secateur/client"
	"github.com/secateur/secateur/internal/bootstrap"
)

// A gateway calls Project before each model request and Report after it.
func Example() {
	ctx := context.Background()
	nc, stop := connectToPool()
	defer stop()
	pruner := client.New(nc, client.Options{Deadline: 10 * time.Second})

	request := client.Request{
		Session:       "agent:main",
		Messages:      buildToolLoop(),
		Config:        &client.Config{Mode: "cache-ttl", TTL: "5m"},
		ContextWindow: 50_000,
		At:            time.Now(),
	}
	for _, idleTime := range []time.Duration{0, time.Minute, time.Hour, time.Minute} {
		request.At = request.At.Add(idleTime)
		view := pruner.Project(ctx, request)
		fmt.Println(view.Reason, view.CharsAfter)

		// Send view.Messages() to the model here.

		if err := pruner.Report(ctx, view, client.Outcome{Success: true}); err != nil {
			log.Print(err)
		}
	}
	// Output:
	// no-clock 90036
	// warm 90036
	// pruned 54297
	// warm 54297
}

// When the pool is unavailable, the view is degraded but still valid to send.
func ExampleView_degraded() {
	ctx := context.Background()
	nc, stop := connectToPool()
	pruner := client.New(nc, client.Options{})
	stop()

	view := pruner.Append(ctx, client.Request{Session: "agent:main", Messages: buildToolLoop()})
	fmt.Println(view.Reason, view.Degraded != nil, len(view.Messages()))
	// Output: degraded true 13
}

// buildToolLoop returns a history of one user message and six tool calls that each read a long file.
func buildToolLoop() [][]byte {
	history := [][]byte{[]byte(`{"role":"user","content":"Why does the build fail?"}`)}
	for callIndex := range 6 {
		history = append(history,
			fmt.Appendf(nil, `{"role":"assistant","content":[{"type":"toolCall","id":"c%d","name":"read","arguments":{}}]}`, callIndex),
			fmt.Appendf(nil, `{"role":"toolResult","toolCallId":"c%d","toolName":"read","content":[{"type":"text","text":"%s"}]}`,
				callIndex, strings.Repeat("some text ", 1500)))
	}
	return history
}

// connectToPool replaces nats.Connect in the examples: it starts a temporary pool and returns a connection to it.
func connectToPool() (nc *nats.Conn, stop func()) {
	pool, err := bootstrap.Start(context.Background(), bootstrap.Options{})
	if err != nil {
		log.Fatal(err)
	}
	return pool.Conn(), func() { _ = pool.Close() }
}
