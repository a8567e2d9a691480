package integration

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/secateur/secateur/internal/bootstrap"
	"github.com/secateur/secateur/internal/store"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/testenv"
	"github.com/secateur/secateur/internal/testkit/testpool"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/internal/worker"
)

func TestFragments_AnyWorkerAssemblesMessage(t *testing.T) {
	pool := testpool.Start(t, bootstrap.Options{})
	pool.RestartWorkers(3)
	nc := pool.Connect()
	// Simulate the restart of a single server, which loses its in-memory fragment stream.
	check.NoError(t, newJetStream(t, nc).DeleteStream(t.Context(), store.FragmentStream))
	session := newRawSession(t, nc, "large", 10<<10)
	session.expectReason(wire.ReasonNoClock, session.buildRequest(0))
	message := session.generator.GenerateUserMessage(3 << 20)
	requests := session.buildFragmentRequests(message)
	lastRequest := requests[len(requests)-1]

	if errorText := session.expectRejection(wire.CodeBadRequest, lastRequest); !strings.Contains(errorText, "from offset 0") {
		t.Errorf("last fragment without the earlier fragments: error = %s, expected a request to resend from offset 0", errorText)
	}
	for _, request := range requests[:len(requests)-1] {
		session.expectReason(wire.ReasonPage, request)
	}
	corruptRequest, corruptFragment := lastRequest, *lastRequest.Fragment
	corruptRequest.Fragment, corruptFragment.Data = &corruptFragment, bytes.ToUpper(corruptFragment.Data)
	session.expectRejection(wire.CodeBadRequest, corruptRequest)
	revision := session.expectReason(wire.ReasonPage, lastRequest).Revision
	testenv.WaitUntil(t, "the fragments are purged", func() bool {
		return lookupStream(t, nc, store.FragmentStream).CachedInfo().State.Msgs == 0
	})
	if retryRevision := session.expectReason(wire.ReasonPage, lastRequest).Revision; retryRevision != revision {
		t.Errorf("repeated last fragment changed the revision from %d to %d, expected no change", revision, retryRevision)
	}
	session.expectReason(wire.ReasonNoClock, session.buildRequest(len(session.history)))
	bodies, err := openStore(t, nc).ReadBodies(t.Context(), session.token, []wire.Digest{wire.ComputeDigest(message)})
	if err != nil || !bytes.Equal(bodies[wire.ComputeDigest(message)], message) {
		t.Errorf("ReadBodies() error = %v, expected a body equal to the uploaded message", err)
	}
	requests[0].Fragment.Size = wire.MaxMessageBytes + 1
	session.expectRejection(wire.CodeTooLarge, requests[0])
}

// A small max_payload makes answers paginate, and moves records and snapshots to blobs, at a size that is fast to test.
func TestMaxPayload_LargeAnswersAndSnapshotsAreSplit(t *testing.T) {
	configPath := filepath.Join(t.TempDir(), "nats.conf")
	check.NoError(t, os.WriteFile(configPath, []byte("max_payload: 32KB"), 0o600))
	pool := testpool.Start(t, bootstrap.Options{NATSConfig: configPath})
	session := newRawSession(t, pool.Connect(), "long", 1)
	for range 900 {
		session.history = append(session.history, session.generator.GenerateToolCall(300)...)
	}
	for startIndex := 0; startIndex < len(session.history); startIndex += 10 {
		page := session.buildRequest(startIndex)
		page.Messages, page.HasMore = page.Messages[:min(10, len(page.Messages))], true
		session.expectReason(wire.ReasonPage, page)
	}
	session.reportSuccess(wire.Outcome{})
	session.timestampMs += 600_000
	collectEdits := func(answer *wire.Answer) (edits []wire.Edit, pageCount int) {
		for edits, pageCount = answer.Edits, 1; answer.MoreEditsFrom != 0; pageCount++ {
			peekRequest := session.buildRequest(len(session.history))
			peekRequest.IsPeek, peekRequest.EditsFrom = true, answer.MoreEditsFrom
			answer = session.expectReason(wire.ReasonPeek, peekRequest)
			edits = append(edits, answer.Edits...)
		}
		return edits, pageCount
	}
	edits, pageCount := collectEdits(session.expectReason(wire.ReasonPruned, session.buildRequest(len(session.history))))
	if pageCount < 2 || len(edits) < 800 || len(slices.CompactFunc(slices.Clone(edits), func(a, b wire.Edit) bool { return a.Index == b.Index })) != len(edits) {
		t.Fatalf("got %d edits in %d pages, expected at least 800 distinct edits in at least 2 pages", len(edits), pageCount)
	}
	session.reportSuccess(wire.Outcome{})
	pool.RestartWorkers(1)
	if _, snapshotStatus, err := openStore(t, session.nc).Rebuild(t.Context(), session.token); err != nil || snapshotStatus != store.SnapshotBehind {
		t.Fatalf("Rebuild() snapshot status = %q, error = %v; expected SnapshotBehind", snapshotStatus, err)
	}
	if reloadedEdits, _ := collectEdits(session.expectReason(wire.ReasonWarm, session.buildRequest(len(session.history)))); fmt.Sprint(reloadedEdits) != fmt.Sprint(edits) {
		t.Error("edits from a restarted worker differ from the edits of the round")
	}
}

func TestMaxPayload_OversizedViewCommitsNothing(t *testing.T) {
	session := newRawSession(t, testpool.Start(t, bootstrap.Options{}).Connect(), "view", 1)
	request := session.buildRequest(0)
	request.IncludeView, request.Messages = true, wire.Messages{[]byte(`{"role":"user","content":"` + strings.Repeat("x", 1<<20-250) + `"}`)}
	session.expectRejection(wire.CodeTooLarge, request)
	request.IncludeView = false
	if answer := session.expectReason(wire.ReasonNoClock, request); answer.Revision != 1 {
		t.Errorf("answer.Revision = %d, expected 1", answer.Revision)
	}
}

func TestOverload_RejectsOnlyTheFloodingSession(t *testing.T) {
	nc := testpool.Start(t, bootstrap.Options{Limits: worker.Limits{MaxRequests: 16}}).Connect()
	floodingSession, otherSession := newRawSession(t, nc, "flood", 1), newRawSession(t, nc, "other", 1)
	const requestCount = 2000
	replies, err := nc.SubscribeSync(nc.NewInbox())
	check.NoError(t, err)
	for range requestCount {
		check.NoError(t, nc.PublishRequest(floodingSession.token.Reset(), replies.Subject, nil))
	}
	otherSession.expectReason(wire.ReasonNoClock, otherSession.buildRequest(0))
	rejectedCount := 0
	for range requestCount {
		reply, err := replies.NextMsg(requestTimeout)
		check.NoError(t, err)
		if bytes.Contains(reply.Data, []byte(`"overloaded","message":"this session has reached its limit of 4 requests`)) {
			rejectedCount++
		} else if string(reply.Data) != "{}" {
			t.Fatalf("reply = %s, expected {} or an overloaded error", reply.Data)
		}
	}
	if answer := floodingSession.expectReason(wire.ReasonNoClock, floodingSession.buildRequest(0)); rejectedCount == 0 || answer.Revision != uint64(requestCount-rejectedCount+1) {
		t.Errorf("rejected requests = %d and revision = %d, expected some rejections and one revision per accepted request", rejectedCount, answer.Revision)
	}
}
