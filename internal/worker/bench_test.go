package worker_test

import (
	"bytes"
	"context"
	"fmt"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/secateur/secateur/internal/bootstrap"
	"github.com/secateur/secateur/internal/store"
	"github.com/secateur/secateur/internal/store/replay"
	"github.com/secateur/secateur/internal/synthetic"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/testpool"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/subjects"
)

// benchClient appends distinct turns to one session with minimal client-side overhead.
type benchClient struct {
	token         subjects.Token
	turn          [][]byte
	base          wire.Base
	historyDigest wire.Digest
}

func newBenchClient(sessionIndex int) *benchClient {
	return &benchClient{token: subjects.Token(fmt.Sprint("s", sessionIndex)), turn: synthetic.New(1).GenerateTurn(), base: wire.Base{Digest: wire.Digest(0).String()}}
}

func (c *benchClient) appendTurn(nc *nats.Conn, subject string) {
	request := wire.Request{Base: &c.base, Config: &wire.Config{Mode: "cache-ttl"}}
	for _, message := range c.turn {
		message = fmt.Appendf(nil, `{"n":%d,%s`, c.base.Count, message[1:])
		request.Messages, c.historyDigest = append(request.Messages, message), c.historyDigest.Extend(wire.ComputeDigest(message))
	}
	reply := check.Must(nc.RequestMsg(&nats.Msg{
		Subject: subject, Data: check.Must(wire.Msgpack.Marshal(&request)),
		Header: nats.Header{wire.HeaderContentType: {wire.ContentTypeMsgpack}},
	}, 10*time.Second))
	if !bytes.Contains(reply.Data, []byte(wire.ReasonNoClock)) {
		panic(string(reply.Data))
	}
	c.base = wire.Base{Count: c.base.Count + len(c.turn), Digest: c.historyDigest.String()}
}

// startBaselineResponder replies to each request after one compare-and-set append of its body.
func startBaselineResponder(nc *nats.Conn) {
	js := check.Must(jetstream.New(nc))
	var lastSequenceBySubject sync.Map
	check.Must(nc.Subscribe("floor.*", func(msg *nats.Msg) {
		go func() {
			expectedSequence, _ := lastSequenceBySubject.LoadOrStore(msg.Subject, uint64(0))
			ack := check.Must(js.PublishMsg(context.Background(), &nats.Msg{Subject: store.FormatLogSubject(0, subjects.Token(msg.Subject[6:])), Data: msg.Data},
				jetstream.WithExpectLastSequencePerSubject(expectedSequence.(uint64))))
			lastSequenceBySubject.Store(msg.Subject, ack.Sequence)
			_ = msg.Respond([]byte(wire.ReasonNoClock))
		}()
	}))
	_ = nc.Flush()
}

func runInParallel(clientCount, callCount int, newCall func(clientIndex int) func(callIndex int)) {
	var callCounter atomic.Int64
	var wg sync.WaitGroup
	for clientIndex := range clientCount {
		wg.Go(func() {
			for runCall, i := newCall(clientIndex), 0; ; {
				if i = int(callCounter.Add(1)); i > callCount {
					return
				}
				runCall(i)
			}
		})
	}
	wg.Wait()
}

// BenchmarkAppend compares the cost of appending a turn with the minimum cost of a durable answer.
func BenchmarkAppend(b *testing.B) {
	for _, clientCount := range []int{1, 64} {
		for _, target := range []string{"floor", "worker"} {
			b.Run(fmt.Sprintf("%s/callers=%d", target, clientCount), func(b *testing.B) {
				pool := testpool.Start(b, bootstrap.Options{})
				startBaselineResponder(pool.Connect())
				nc := pool.Connect()
				b.ReportAllocs()
				b.ResetTimer()
				runInParallel(clientCount, b.N, func(clientIndex int) func(int) {
					client := newBenchClient(clientIndex)
					subject := client.token.PreRequest()
					if target == "floor" {
						subject = "floor." + string(client.token)
					}
					return func(int) { client.appendTurn(nc, subject) }
				})
				b.StopTimer()
			})
		}
	}
}

// BenchmarkReplay rebuilds the snapshots of sessions of one record each. Use -benchtime 1x.
func BenchmarkReplay(b *testing.B) {
	for _, sessionCount := range []int{10_000, 100_000} {
		b.Run(strconv.Itoa(sessionCount), func(b *testing.B) {
			nc := testpool.Start(b, bootstrap.Options{}).Connect()
			runInParallel(64, sessionCount, func(int) func(int) {
				return func(sessionIndex int) {
					client := newBenchClient(sessionIndex)
					client.appendTurn(nc, client.token.PreRequest())
				}
			})
			sessionStore := check.Must(store.Open(b.Context(), nc))
			for b.Loop() {
				if report := check.Must(replay.Run(b.Context(), sessionStore, replay.Options{})); report.SessionCount != sessionCount {
					b.Fatalf("replay report = %+v, expected %d sessions", report, sessionCount)
				}
			}
		})
	}
}
