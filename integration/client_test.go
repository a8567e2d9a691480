//go:build unix

package integration

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/secateur/secateur/client"
	"github.com/secateur/secateur/internal/bootstrap"
	"github.com/secateur/secateur/internal/synthetic"
	"github.com/secateur/secateur/internal/testkit/testenv"
	"github.com/secateur/secateur/internal/testkit/testpool"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/subjects"
)

// clientDeadline is long enough for a healthy pool on a heavily loaded machine.
const clientDeadline = 1500 * time.Millisecond

// clientSession is a session driven through package client. Its first request has succeeded, and its next request is
// timestamped one hour later.
type clientSession struct {
	t       *testing.T
	client  *client.Client
	request client.Request
}

func startClientSession(t *testing.T, nc *nats.Conn, history [][]byte) *clientSession {
	t.Helper()
	session := &clientSession{t, client.New(nc, client.Options{Deadline: clientDeadline}), client.Request{
		Session: "go", Messages: history, At: time.UnixMilli(synthetic.StartTimeMs), Config: &client.Config{Mode: "cache-ttl", TTL: "5m"},
	}}
	session.reportSuccess(session.expectReason("no-clock"))
	session.request.At = session.request.At.Add(time.Hour)
	return session
}

func (s *clientSession) expectReason(expectedReason client.Reason) *client.View {
	s.t.Helper()
	view := s.client.Project(s.t.Context(), s.request)
	if view.Reason != expectedReason {
		s.t.Fatalf("view.Reason = %s (degraded: %v), expected %s", view.Reason, view.Degraded, expectedReason)
	}
	return view
}

func (s *clientSession) reportSuccess(view *client.View) {
	s.t.Helper()
	if err := s.client.Report(s.t.Context(), view, client.Outcome{Success: true}); err != nil {
		s.t.Fatal(err)
	}
}

func encodeJSONLines(messages [][]byte) []byte {
	return append(bytes.Join(messages, []byte("\n")), '\n')
}

func startClientPool(t *testing.T) (*testenv.Process, *nats.Conn) {
	t.Helper()
	worker, url := testenv.StartWorker(t, "--listen", "127.0.0.1:0", "--data-dir", t.TempDir())
	nc, err := nats.Connect(url)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		worker.Kill() // nc.Close would block on a suspended server.
		nc.Close()
	})
	return worker, nc
}

// suspendWorker sends SIGSTOP to worker and returns once requests time out.
func suspendWorker(t *testing.T, worker *testenv.Process, nc *nats.Conn) {
	t.Helper()
	worker.Signal(syscall.SIGSTOP)
	testenv.WaitUntil(t, "the worker is suspended", func() bool {
		_, err := nc.Request(subjects.Token("probe").PreRequest(), nil, 100*time.Millisecond)
		return errors.Is(err, nats.ErrTimeout)
	})
}

func TestClient_KeepsViewWhenPoolIsKilled(t *testing.T) {
	worker, nc := startClientPool(t)
	generator := synthetic.New(1)
	session := startClientSession(t, nc, generator.GenerateHistory(1_000_000))
	prunedView := session.expectReason(client.ReasonPruned).Messages()
	worker.Kill()
	testenv.WaitUntil(t, "the connection is lost", nc.IsReconnecting)

	turnMessages := generator.GenerateTurn()
	session.request.Messages = append(session.request.Messages, turnMessages...)
	sentCount, startTime := nc.Stats().OutMsgs, time.Now()
	view := session.expectReason(client.ReasonDegraded)
	t.Logf("degraded after %v: %v", time.Since(startTime), view.Degraded)
	if !slices.EqualFunc(view.Messages(), slices.Concat(prunedView, turnMessages), bytes.Equal) {
		t.Error("degraded view differs from the previous view plus the new turn")
	}
	if !errors.Is(view.Degraded, nats.ErrDisconnected) || nc.Stats().OutMsgs != sentCount {
		t.Errorf("view.Degraded = %v, expected nats.ErrDisconnected and no published message", view.Degraded)
	}
}

func TestClient_MeetsDeadlineWhenPoolIsSuspended(t *testing.T) {
	worker, nc := startClientPool(t)
	generator := synthetic.New(1)
	session := startClientSession(t, nc, generator.GenerateHistory(1_000_000))
	view := session.expectReason(client.ReasonPruned)
	session.reportSuccess(view)
	turnMessages := generator.GenerateTurn()
	session.request.Messages = append(session.request.Messages, turnMessages...)
	expectedView := slices.Concat(view.Messages(), turnMessages)

	// The filler calls fill the socket buffer until a write blocks while holding the connection's lock.
	suspendWorker(t, worker, nc)
	const fillerCallCount = 600
	fillerMessages := [][]byte{generator.GenerateUserMessage(60_000)}
	initialGoroutineCount, startTime := runtime.NumGoroutine(), time.Now()
	var wg sync.WaitGroup
	for i := range fillerCallCount {
		wg.Go(func() {
			session.client.Project(t.Context(), client.Request{Session: string(rune('A' + i)), Messages: fillerMessages})
		})
	}
	for range 20 {
		wg.Go(func() {
			view := session.client.Project(t.Context(), session.request)
			if !errors.Is(view.Degraded, context.DeadlineExceeded) || !slices.EqualFunc(view.Messages(), expectedView, bytes.Equal) {
				t.Errorf("view.Degraded = %v, expected context.DeadlineExceeded and the previous view", view.Degraded)
			}
		})
	}
	wg.Wait()
	// A blocked connection write would take one minute to time out, and serialized calls would take thirty seconds.
	elapsed := time.Since(startTime)
	t.Logf("all calls returned after %v, with a deadline of %v", elapsed, clientDeadline)
	if elapsed > 5*clientDeadline {
		t.Errorf("calls returned after %v, expected at most %v", elapsed, 5*clientDeadline)
	}
	testenv.WaitUntil(t, "the goroutine count is below its limit", func() bool { return runtime.NumGoroutine() < initialGoroutineCount+fillerCallCount/2 })

	worker.Signal(syscall.SIGCONT)
	testenv.WaitUntil(t, "the pool answers again", func() bool {
		view = session.client.Append(t.Context(), session.request)
		return view.Degraded == nil
	})
	if view.Reason != client.ReasonWarm || !slices.EqualFunc(view.Messages(), expectedView, bytes.Equal) {
		t.Errorf("view.Reason = %s, expected warm and an unchanged view", view.Reason)
	}
}

func TestClient_LateRoundIsRolledBack(t *testing.T) {
	pool := testpool.Start(t, bootstrap.Options{})
	pool.RestartWorkers(0)
	worker, _ := testenv.StartWorker(t, "--nats-url", pool.URL())
	nc := pool.Connect()
	auditEvents, err := nc.SubscribeSync(subjects.Cleared)
	if err != nil {
		t.Fatal(err)
	}
	readEvent := func() (event wire.Event) {
		t.Helper()
		msg, err := auditEvents.NextMsg(20 * time.Second)
		if err == nil {
			err = json.Unmarshal(msg.Data, &event)
		}
		if err != nil {
			t.Fatal(err)
		}
		return event
	}
	session := startClientSession(t, nc, synthetic.GenerateSession(1, 1_000_000))

	suspendWorker(t, worker, nc)
	degradedView := session.expectReason(client.ReasonDegraded)
	worker.Signal(syscall.SIGCONT)
	roundEvent := readEvent()
	if roundEvent.RequestID != degradedView.RequestID || roundEvent.IsRollback {
		t.Fatalf("late request %s produced event %+v, expected a round for that request", degradedView.RequestID, roundEvent)
	}
	session.reportSuccess(degradedView)
	if event := readEvent(); !event.IsRollback || event.Round != roundEvent.Round {
		t.Fatalf("event after round %d = %+v, expected a rollback of that round", roundEvent.Round, event)
	}
	if !slices.EqualFunc(session.expectReason(client.ReasonWarm).Messages(), degradedView.Messages(), bytes.Equal) {
		t.Error("warm view differs from the degraded view that was sent to the provider")
	}
	session.request.At = session.request.At.Add(time.Hour)
	session.expectReason(client.ReasonPruned)
}

func TestNodeExample_ViewEqualsGoClientView(t *testing.T) {
	exampleDir := filepath.Join(testenv.ModuleRoot(), "examples", "node")
	if _, err := exec.LookPath("node"); err != nil {
		testenv.SkipMissing(t, err)
	}
	if _, err := os.Stat(filepath.Join(exampleDir, "node_modules")); err != nil {
		testenv.SkipMissing(t, errors.New("run npm ci in examples/node"))
	}
	pool := testpool.Start(t, bootstrap.Options{})
	sampleProcess := testenv.StartCommand(t, exec.Command("node", filepath.Join(exampleDir, "prune.mjs"), pool.URL(), "demo"))
	if sampleProcess.Wait() != 0 || !strings.HasPrefix(sampleProcess.Stderr(), "pruned: ") {
		t.Errorf("prune.mjs stderr for the built-in sample = %s, expected exit code 0 and a round", sampleProcess.Stderr())
	}
	generator := synthetic.New(1)
	var toolMessages [][]byte
	for range 12_000 {
		toolMessages = append(toolMessages, generator.GenerateToolCall(100)...)
	}
	for name, history := range map[string][][]byte{
		"3 MB":                        synthetic.GenerateSession(1, 3_000_000),
		"fragments and a long answer": slices.Concat(generator.GenerateHistory(0), generator.GenerateScreenshot(2_000_000), toolMessages, generator.GenerateHistory(100_000)),
	} {
		t.Run(name, func(t *testing.T) {
			sessionPath := filepath.Join(t.TempDir(), "session.jsonl")
			if err := os.WriteFile(sessionPath, encodeJSONLines(history), 0o600); err != nil {
				t.Fatal(err)
			}
			nodeProcess := testenv.StartCommand(t, exec.Command("node", filepath.Join(exampleDir, "prune.mjs"), pool.URL(), "nöde:"+name, sessionPath))
			if nodeProcess.Wait() != 0 {
				t.Fatalf("prune.mjs failed: %s", nodeProcess.Stderr())
			}
			nc := pool.Connect()
			if err := client.New(nc, client.Options{Deadline: clientDeadline}).Reset(t.Context(), "go"); err != nil {
				t.Fatal(err)
			}
			expectedView := encodeJSONLines(startClientSession(t, nc, history).expectReason(client.ReasonPruned).Messages())
			t.Logf("pruned %d bytes to %d; %s", len(encodeJSONLines(history)), len(expectedView), nodeProcess.Stderr())
			if nodeProcess.Stdout() != string(expectedView) {
				t.Errorf("Node example printed %d bytes that differ from the Go client's %d bytes", len(nodeProcess.Stdout()), len(expectedView))
			}
		})
	}
}
