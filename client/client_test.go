package client_test

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/zeebo/xxh3"

	"github.com/secateur/secateur/client"
	"github.com/secateur/secateur/internal/store"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/subjects"
)

func TestProject_SendsOnlyNewMessages(t *testing.T) {
	gateway := newTestGateway(t, 1_000_000)
	prunedView := gateway.runFirstRound()
	expected := prunedView.Messages()
	for _, call := range []func(client.Reason) *client.View{gateway.mustProject, gateway.mustAppend} {
		turn := gateway.generator.GenerateTurn()
		gateway.addMessages(turn...)
		expected = append(expected, turn...)
		var view *client.View
		sentBytes, receivedBytes := gateway.measureTraffic(func() { view = call(client.ReasonWarm) })
		if sentBytes > countBytes(turn)+500 || receivedBytes > 500 {
			t.Errorf("a turn of %d bytes sent %d bytes and received %d, expected at most 500 bytes of overhead each way", countBytes(turn), sentBytes, receivedBytes)
		}
		assertMessages(t, view, expected)
		if !view.ColdAt.Equal(gateway.At.Add(5*time.Minute)) || view.CharsAfter <= prunedView.CharsAfter {
			t.Errorf("ColdAt = %v, CharsAfter = %d; expected 5 minutes after the last success and more characters than after the round", view.ColdAt, view.CharsAfter)
		}
	}
}

func TestEdited_YieldsExactlyTheChangedMessages(t *testing.T) {
	gateway := newTestGateway(t, 200_000)
	view := gateway.runFirstRound()
	patchedMessages, previousIndex := slices.Clone(gateway.Messages), -1
	for i, message := range view.Edited() {
		if i <= previousIndex || bytes.Equal(message, gateway.Messages[i]) {
			t.Fatalf("Edited() yielded message %d after %d, expected ascending indexes and only changed messages", i, previousIndex)
		}
		patchedMessages[i], previousIndex = message, i
	}
	assertMessages(t, view, patchedMessages)
}

func TestProject_CallerHashesDetectChangedMessage(t *testing.T) {
	gateway := newTestGateway(t, 200_000)
	gateway.runFirstRound()
	projectWithHashes := func(reason client.Reason) *client.View {
		gateway.Hashes = nil
		for _, message := range gateway.Messages {
			gateway.Hashes = append(gateway.Hashes, xxh3.Hash(message))
		}
		return gateway.mustProject(reason)
	}
	view := projectWithHashes(client.ReasonWarm)
	expected := view.Messages()
	for i := range view.Edited() {
		gateway.Messages[i] = gateway.generator.GenerateUserMessage(10)
		expected[i] = gateway.Messages[i]
		break
	}
	gateway.pool.RestartWorkers(0)
	assertMessages(t, projectWithHashes(client.ReasonDegraded), expected)
}

func TestProject_CallerMayReuseMessageBuffers(t *testing.T) {
	gateway := newTestGateway(t, 200_000)
	var expected [][]byte
	for _, message := range gateway.runFirstRound().Messages() {
		expected = append(expected, bytes.Clone(message))
	}
	for i, message := range gateway.Messages {
		gateway.Messages[i] = bytes.Clone(message)
		clear(message)
	}
	assertMessages(t, gateway.mustProject(client.ReasonWarm), expected)
}

func TestProject_MatchesFullHistoryRequests(t *testing.T) {
	baseGateway := newTestGateway(t, 100_000)
	roundCount := 0
	for seed := range uint64(4) {
		random := rand.New(rand.NewPCG(seed, 1))
		gateway := baseGateway.copyWithNewClient()
		gateway.Session = fmt.Sprint("incremental-", seed)
		referenceToken := subjects.Token(fmt.Sprint("whole-", seed))
		clients := []*client.Client{gateway.client, client.New(gateway.conn, longTimeoutOptions)}
		for step := range 40 {
			gateway.advanceClock(time.Second)
			clientIndex := random.IntN(len(clients))
			switch cutIndex := random.IntN(len(gateway.Messages)); random.IntN(9) {
			case 0:
				gateway.advanceClock(time.Hour)
			case 1:
				gateway.Messages = slices.Concat([][]byte{gateway.generator.GenerateUserMessage(300)}, gateway.Messages[cutIndex/2:])
			case 2:
				gateway.Messages = slices.Clone(gateway.Messages[:max(cutIndex+1, len(gateway.Messages)-6)])
			case 3:
				gateway.Messages = slices.Concat(gateway.Messages[:cutIndex], [][]byte{gateway.generator.GenerateUserMessage(50)}, gateway.Messages[cutIndex:])
			case 4:
				clients[clientIndex] = client.New(gateway.conn, longTimeoutOptions)
			default:
				gateway.addMessages(gateway.generator.GenerateHistory(10_000)...)
			}
			view := clients[clientIndex].Project(t.Context(), gateway.Request)
			expected := gateway.requestJSON(referenceToken.PreRequest(), &wire.Request{
				TimestampMs: gateway.At.UnixMilli(), Messages: gateway.Messages, Config: gateway.Config, ContextWindow: &gateway.ContextWindow, IncludeView: true,
			})
			if view.Reason != expected.Reason {
				t.Fatalf("seed %d, step %d: view.Reason = %s (Degraded: %v), expected %s", seed, step, view.Reason, view.Degraded, expected.Reason)
			}
			assertMessages(t, view, expected.Messages)
			if view.Reason == client.ReasonPruned {
				roundCount++
			}
			gateway.client = clients[clientIndex]
			gateway.reportSuccess(view)
			gateway.requestJSON(referenceToken.Outcome(), &wire.Outcome{Success: new(true), StartedAtMs: gateway.At.UnixMilli()})
		}
	}
	if roundCount < 5 {
		t.Errorf("compared %d rounds, expected at least 5", roundCount)
	}
}

func (g *testGateway) requestJSON(subject string, request any) wire.Answer {
	g.t.Helper()
	body, err := wire.JSON.Marshal(request)
	if err != nil {
		g.t.Fatal(err)
	}
	msg, err := g.conn.Request(subject, body, longTimeoutOptions.Deadline)
	if err != nil {
		g.t.Fatal(err)
	}
	var reply struct {
		wire.Answer
		wire.ErrorReply
	}
	if err := wire.JSON.Unmarshal(msg.Data, &reply); err != nil || reply.Error != nil {
		g.t.Fatalf("request on %s: decode error = %v, rejection = %v, expected neither", subject, err, reply.Error)
	}
	return reply.Answer
}

func TestAppend_CompactionKeepsRemainingEdits(t *testing.T) {
	gateway := newTestGateway(t, 300_000)
	prunedMessages := gateway.runFirstRound().Messages()
	cutIndex, summary := len(prunedMessages)/2, [][]byte{gateway.generator.GenerateUserMessage(500)}
	gateway.Messages = slices.Concat(summary, gateway.Messages[cutIndex:])
	// The history violates the append-only precondition of Append, which must detect that.
	assertMessages(t, gateway.mustAppend(client.ReasonWarm), summary, prunedMessages[cutIndex:])
}

func TestProject_ConcurrentClientsCommitOneRound(t *testing.T) {
	gateway := newTestGateway(t, 300_000)
	gateway.reportSuccess(gateway.mustProject("no-clock"))
	gateway.addMessages(gateway.generator.GenerateTurn()...)
	gateway.advanceClock(time.Hour)
	clients := []*client.Client{gateway.client, gateway.copyWithNewClient().client}
	views := make([]*client.View, 8)
	var wg sync.WaitGroup
	for i := range views {
		wg.Go(func() { views[i] = clients[i%2].Project(t.Context(), gateway.Request) })
	}
	wg.Wait()
	roundCount := 0
	for _, view := range views {
		if view.Reason == client.ReasonPruned {
			roundCount++
		}
		if view.Degraded != nil {
			t.Fatal(view.Degraded)
		}
		assertMessages(t, view, views[0].Messages())
	}
	if roundCount != 1 {
		t.Errorf("round count = %d, expected 1", roundCount)
	}
}

func TestAppend_DeletedSessionIsUploadedAgain(t *testing.T) {
	gateway := newTestGateway(t, 300_000)
	gateway.Config.ImageCleanup = "off"
	gateway.runFirstRound()
	sessionStore, err := store.Open(t.Context(), gateway.conn)
	if err != nil {
		t.Fatal(err)
	}
	token, _ := subjects.Encode(gateway.Session)
	if existed, err := sessionStore.Forget(t.Context(), token); err != nil || !existed {
		t.Fatalf("delete session: existed = %v, error = %v; expected true, nil", existed, err)
	}
	gateway.addMessages(gateway.generator.GenerateTurn()...)
	assertMessages(t, gateway.mustAppend("no-clock"), gateway.Messages)
	gateway.runFirstRound()
}

func TestReset_DropsEditsAndIgnoresOlderOutcomes(t *testing.T) {
	gateway := newTestGateway(t, 200_000)
	gateway.Config.ImageCleanup = "off"
	prunedView := gateway.runFirstRound()
	otherGateway := gateway.copyWithNewClient()
	otherGateway.mustProject(client.ReasonWarm)
	if err := gateway.client.Reset(t.Context(), gateway.Session); err != nil {
		t.Fatal(err)
	}
	gateway.reportSuccess(prunedView)
	assertMessages(t, gateway.mustProject("no-clock"), gateway.Messages)
	assertMessages(t, otherGateway.mustProject("no-clock"), gateway.Messages)
}

func TestPeek_DoesNotModifySession(t *testing.T) {
	gateway := newTestGateway(t, 300_000)
	prunedMessages := gateway.runFirstRound().Messages()
	peekGateway := *gateway
	peekGateway.Peek = true
	peekGateway.advanceClock(time.Hour)
	for _, addedMessages := range [][][]byte{gateway.generator.GenerateTurn(), gateway.generator.GenerateScreenshot(2_000_000)} {
		peekGateway.Messages = slices.Concat(gateway.Messages, addedMessages)
		view := peekGateway.mustProject("peek")
		assertMessages(t, view, prunedMessages, addedMessages)
		if isPartial := countBytes(addedMessages) > 1<<20; isPartial != strings.Contains(strings.Join(view.Warnings, ""), "too large") {
			t.Errorf("peek with %d new bytes: warnings = %q, expected a size warning only above 1 MiB", countBytes(addedMessages), view.Warnings)
		}
		peekGateway.reportSuccess(view)
	}
	if view := gateway.mustAppend(client.ReasonWarm); !view.ColdAt.Equal(gateway.At.Add(5 * time.Minute)) {
		t.Errorf("ColdAt = %v after peeks, expected no change", view.ColdAt)
	}
}

func TestProject_InvalidInputDegradesWithCause(t *testing.T) {
	gateway := newTestGateway(t, 100_000)
	prunedMessages := gateway.runFirstRound().Messages()
	for expected, testCase := range map[string]struct {
		addedMessages     [][]byte
		isRejectedLocally bool
	}{
		"the limit is 33554432": {[][]byte{make([]byte, wire.MaxMessageBytes+1)}, true},
		"the limit is 200000":   {slices.Repeat([][]byte{[]byte(`{}`)}, wire.MaxHistoryMessages), true},
		"bad-request":           {[][]byte{[]byte(`{"role":`)}, false},
	} {
		invalidGateway := *gateway
		invalidGateway.Messages = slices.Concat(gateway.Messages, testCase.addedMessages)
		var view *client.View
		sentBytes, _ := gateway.measureTraffic(func() { view = invalidGateway.mustProject(client.ReasonDegraded) })
		if _, isRejection := errors.AsType[*client.Error](view.Degraded); !isRejection || !strings.Contains(view.Degraded.Error(), expected) || testCase.isRejectedLocally != (sentBytes == 0) {
			t.Errorf("Degraded = %v after sending %d bytes, expected a rejection that contains %q", view.Degraded, sentBytes, expected)
		}
		assertMessages(t, view, prunedMessages, testCase.addedMessages)
	}
	view := gateway.mustAppend(client.ReasonWarm)
	if err := gateway.client.Report(t.Context(), view, client.Outcome{Success: true, Usage: &client.Usage{PromptTokens: -1}}); err == nil {
		t.Error("Report with PromptTokens -1 returned nil, expected an error")
	}
	assertMessages(t, gateway.mustAppend(client.ReasonWarm), prunedMessages)

	gateway.Session = ""
	if view = gateway.mustProject(client.ReasonDegraded); !strings.Contains(view.Degraded.Error(), "session id is empty") {
		t.Errorf("Degraded = %v, expected an error about the empty session ID", view.Degraded)
	}
	assertMessages(t, view, gateway.Messages)
}

func TestClient_MemoryStaysWithinMaxMemory(t *testing.T) {
	const maxMemoryBytes, sessionCount = 500_000, 40
	gateway := newTestGateway(t, 300_000)
	gateway.ContextWindow *= 3 // causes soft trims, whose edits retain the most bytes
	gateway.client = client.New(gateway.conn, client.Options{Deadline: longTimeoutOptions.Deadline, MaxMemory: maxMemoryBytes})
	editBytes := 0
	for i := range sessionCount {
		gateway.Session = fmt.Sprint(i)
		for _, message := range gateway.runFirstRound().Edited() {
			editBytes += len(message)
		}
	}
	gateway.pool.RestartWorkers(0)
	newestSessionBytes := countBytes(gateway.mustProject(client.ReasonDegraded).Messages())
	gateway.Session = "0"
	oldestSessionBytes := countBytes(gateway.mustProject(client.ReasonDegraded).Messages())
	if newestSessionBytes >= oldestSessionBytes || oldestSessionBytes != countBytes(gateway.Messages) {
		t.Errorf("degraded view sizes: newest session %d bytes, oldest session %d bytes; expected only the oldest to equal the history's %d", newestSessionBytes, oldestSessionBytes, countBytes(gateway.Messages))
	}
	gateway.pool.Close()
	gateway.conn.Close()
	heapWithClient := measureLiveHeap()
	gateway.client = nil
	if retainedBytes := heapWithClient - measureLiveHeap(); retainedBytes > maxMemoryBytes*5/4 || retainedBytes < maxMemoryBytes/2 || editBytes < 4*maxMemoryBytes {
		t.Errorf("the client retained %d bytes after %d bytes of edits, expected approximately MaxMemory = %d", retainedBytes, editBytes, maxMemoryBytes)
	}
	runtime.KeepAlive(gateway)
}

func measureLiveHeap() int {
	var stats runtime.MemStats
	for range 3 { // the contents of a sync.Pool survive one collection
		runtime.GC()
	}
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}

// Every gateway links all dependencies of package client, so this test restricts them to an allowlist.
func TestClient_ImportsOnlyAllowedPackages(t *testing.T) {
	output, err := exec.Command("go", "list", "-deps", "-f", "{{if .Module}}{{if .Module.Main}}{{.ImportPath}}{{else}}{{.Module.Path}}{{end}}{{end}}", ".").Output()
	if err != nil || !bytes.Contains(output, []byte("secateur/internal/wire")) {
		t.Fatalf("go list output = %s, error = %v; expected a list that includes internal/wire", output, err)
	}
	allowedImports := strings.Fields(`client subjects internal/wire internal/codec internal/lru internal/bufpool internal/align
		github.com/nats-io/nats.go github.com/nats-io/nkeys github.com/nats-io/nuid github.com/klauspost/compress
		github.com/vmihailenco/msgpack/v5 github.com/vmihailenco/tagparser/v2
		github.com/hashicorp/golang-lru/v2 github.com/zeebo/xxh3 github.com/klauspost/cpuid/v2 golang.org/x/crypto golang.org/x/sys`)
	for path := range strings.FieldsSeq(string(output)) {
		if !slices.Contains(allowedImports, strings.TrimPrefix(path, "github.com/secateur/secateur/")) {
			t.Errorf("package client imports %s, which is not in allowedImports", path)
		}
	}
}
