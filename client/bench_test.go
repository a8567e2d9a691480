package client_test

import (
	"bytes"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/nats-io/nuid"

	"github.com/secateur/secateur/client"
	"github.com/secateur/secateur/internal/synthetic"
)

// runPerSession runs a benchmark on synthetic sessions of three sizes, or on the files in SECATEUR_BENCH_FILES, a
// PATH-style list. Each file has one message per line.
func runPerSession(b *testing.B, runBenchmark func(b *testing.B, gateway *testGateway)) {
	runOnHistory := func(name string, history [][]byte) {
		b.Run(name, func(b *testing.B) {
			gateway := newTestGateway(b, 0)
			gateway.Messages, gateway.ContextWindow = slices.Clip(history), int64(countBytes(history)/5)
			b.ReportAllocs()
			runBenchmark(b, gateway)
		})
	}
	files := filepath.SplitList(os.Getenv("SECATEUR_BENCH_FILES"))
	for _, file := range files {
		text, err := os.ReadFile(file)
		if err != nil {
			b.Fatal(err)
		}
		runOnHistory(filepath.Base(file), bytes.Split(bytes.TrimSpace(text), []byte("\n")))
	}
	if len(files) == 0 {
		runOnHistory("100KB", synthetic.GenerateSession(2, 100_000))
		runOnHistory("1MB", synthetic.GenerateSession(2, 1_000_000))
		runOnHistory("10MB", synthetic.GenerateSession(2, 10_000_000))
	}
}

func BenchmarkWarm(b *testing.B) {
	runPerSession(b, func(b *testing.B, gateway *testGateway) { benchmarkTurns(b, gateway, gateway.mustProject) })
}

func BenchmarkAppend(b *testing.B) {
	runPerSession(b, func(b *testing.B, gateway *testGateway) { benchmarkTurns(b, gateway, gateway.mustAppend) })
}

// benchmarkTurns starts a new session whenever the history has grown by a quarter.
func benchmarkTurns(b *testing.B, gateway *testGateway, call func(client.Reason) *client.View) {
	history := gateway.Messages
	var turns [][]byte
	for remainingBytes := countBytes(history) / 4; remainingBytes > 0; {
		turn := gateway.generator.GenerateTurn()
		turns, remainingBytes = append(turns, turn...), remainingBytes-countBytes(turn)
	}
	extendedHistory := slices.Concat(history, turns)
	gateway.Messages = extendedHistory
	for b.Loop() {
		if len(gateway.Messages) == len(extendedHistory) {
			b.StopTimer()
			gateway.Session, gateway.Messages = nuid.Next(), history
			gateway.runFirstRound()
			b.StartTimer()
		}
		gateway.Messages = extendedHistory[:len(gateway.Messages)+2]
		call(client.ReasonWarm)
	}
}

func BenchmarkUpload(b *testing.B) {
	runPerSession(b, func(b *testing.B, gateway *testGateway) {
		for b.Loop() {
			gateway.Session = nuid.Next()
			gateway.mustProject("no-clock")
		}
	})
}

// BenchmarkRound uploads a session for each round, so run it with a fixed iteration count: -benchtime 20x.
func BenchmarkRound(b *testing.B) {
	runPerSession(b, func(b *testing.B, gateway *testGateway) {
		for b.Loop() {
			b.StopTimer()
			gateway.Session = nuid.Next()
			gateway.reportSuccess(gateway.mustProject("no-clock"))
			gateway.advanceClock(time.Hour)
			b.StartTimer()
			gateway.mustProject(client.ReasonPruned)
		}
	})
}
