package integration

import (
	"strings"
	"sync"
	"testing"

	"github.com/secateur/secateur/internal/bootstrap"
	"github.com/secateur/secateur/internal/store"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/testpool"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/subjects"
)

func TestBadRequest_LeavesSessionUnchanged(t *testing.T) {
	worker, url := startEmbeddedWorker(t, t.TempDir())
	session := newRawSession(t, connectNATS(t, url), "victim", 200<<10)
	view := session.runFirstRound()
	logStream := lookupStream(t, session.nc, store.FormatLogStreamName(0))
	initialSequence := logStream.CachedInfo().State.LastSeq

	const repeatCount = 500_000
	requestSubject, nestedArrays := session.token.PreRequest(), strings.Repeat("[", repeatCount)+strings.Repeat("]", repeatCount)
	testCases := []struct {
		name, subject         string
		encoding              wire.Encoding
		body, expectedMessage string
	}{
		{"empty", requestSubject, wire.JSON, "", "empty"},
		{"truncated JSON", requestSubject, wire.JSON, `{"messages":[{"role":"us`, "invalid JSON"},
		{"not JSON", requestSubject, wire.JSON, "hello", "invalid JSON"},
		{"top-level array", requestSubject, wire.JSON, "[]", "must be an object"},
		{"no messages", requestSubject, wire.JSON, "{}", "messages"},
		{"deep message", requestSubject, wire.JSON, `{"messages":[` + nestedArrays + `]}`, "dep"},
		{"deep unknown field", requestSubject, wire.JSON, `{"messages":[],"x":` + nestedArrays + `}`, "dep"},
		{"too many messages", requestSubject, wire.JSON, `{"messages":[` + strings.Repeat("0,", repeatCount) + `0]}`, "limit is 200000"},
		{"unknown format", requestSubject, wire.JSON, `{"messages":[],"format":"morse"}`, "format"},
		{"unknown mode", requestSubject, wire.JSON, `{"messages":[],"config":{"mode":"eager"}}`, "mode"},
		{"negative window", requestSubject, wire.JSON, `{"messages":[],"contextWindow":-1}`, "contextWindow"},
		{"fragment offset out of range", requestSubject, wire.JSON, `{"more":true,"fragment":{"digest":"0000000000000000","size":9,"offset":9223372036854775807,"data":"AA=="}}`, "out of range for fragment.size"},
		{"oversized array length", requestSubject, wire.Msgpack, "\x81\xa8messages\xdd\xff\xff\xff\xff", "declares more"},
		{"oversized message length", requestSubject, wire.Msgpack, "\x81\xa8messages\x91\xc6\xff\xff\xff\xff", "declares more"},
		{"a million nils", requestSubject, wire.Msgpack, "\x81\xa8messages\xdd\x00\x0f\x42\x40" + strings.Repeat("\xc0", 2*repeatCount), "limit is 200000"},
		{"deep msgpack", requestSubject, wire.Msgpack, "\x81\xa1x" + strings.Repeat("\x91", 2*repeatCount) + "\xc0", "nests deeper"},
		{"token in lower case", subjects.Token("a=3ab").PreRequest(), wire.JSON, `{"messages":[]}`, "not canonical"},
		{"wildcard token", subjects.AnySession.Reset(), wire.JSON, "", "not canonical"},
		{"long token", subjects.Token(strings.Repeat("a", 513)).Reset(), wire.JSON, "", "limit is 512"},
		{"outcome without success", session.token.Outcome(), wire.JSON, "{}", "success"},
		{"reset that is not JSON", session.token.Reset(), wire.JSON, "now", "invalid JSON"},
	}
	var wg sync.WaitGroup
	for range 4 {
		wg.Go(func() {
			for _, testCase := range testCases {
				_, err := sendRawRequest(session.nc, testCase.subject, testCase.encoding, []byte(testCase.body))
				isRejection := store.HasCode(err, wire.CodeBadRequest) || store.HasCode(err, wire.CodeTooLarge)
				if !isRejection || !strings.Contains(err.Error(), testCase.expectedMessage) {
					t.Errorf("%s: error = %v, expected a rejection with %q", testCase.name, err, testCase.expectedMessage)
				}
			}
		})
	}
	wg.Wait()

	if finalSequence := lookupStream(t, session.nc, store.FormatLogStreamName(0)).CachedInfo().State.LastSeq; finalSequence != initialSequence {
		t.Errorf("records written = %d, expected 0", finalSequence-initialSequence)
	}
	session.expectWarmView(view)
	peakMiB := worker.PeakRSS() >> 20
	if t.Logf("peak memory of worker and server: %d MB", peakMiB); peakMiB >= 200 {
		t.Fail()
	}
}

func TestPreRequest_LoneSurrogateIsPreserved(t *testing.T) {
	nc := testpool.Start(t, bootstrap.Options{}).Connect()
	const message = `{"role": "user", "content": "cut \ud83d here"}`
	answer, err := sendRawRequest(nc, subjects.Token("js").PreRequest(), wire.JSON, []byte(`{"view":true,"messages":[`+message+`]}`))
	if err != nil || len(answer.Messages) != 1 || string(answer.Messages[0]) != message {
		t.Fatalf("pre-request = %+v, %v; expected a view with the unchanged message", answer, err)
	}
}

func TestReplySubject_OutsideInboxStoresNothing(t *testing.T) {
	nc := testpool.Start(t, bootstrap.Options{}).Connect()
	session := newRawSession(t, nc, "caller", 1)
	for _, replySubject := range []string{store.FormatLogSubject(0, "other"), store.FormatAuditSubject(0, "other")} {
		check.NoError(t, nc.PublishRequest(session.token.Reset(), replySubject, nil))
	}
	// A request without a reply subject is still processed.
	check.NoError(t, nc.Publish(session.token.Reset(), nil))
	if answer := session.expectReason(wire.ReasonNoClock, session.buildRequest(0)); answer.Revision != 2 {
		t.Errorf("answer.Revision = %d, expected 2", answer.Revision)
	}
	if state := lookupStream(t, nc, store.FormatLogStreamName(0)).CachedInfo().State; state.Msgs != 2 || state.NumSubjects != 1 {
		t.Errorf("log stream has %d messages on %d subjects, expected 2 messages on 1 subject", state.Msgs, state.NumSubjects)
	}
}

func TestRejection_WithoutReplySubjectIsPublishedToProjected(t *testing.T) {
	_, url := startEmbeddedWorker(t, t.TempDir())
	nc := connectNATS(t, url)
	projectedEvents, err := nc.SubscribeSync("session.quiet.projected")
	check.NoError(t, err)
	check.NoError(t, nc.Publish("session.quiet.pre-request", []byte(`{"id":"r1","format":"nope","messages":[]}`)))
	reply, err := projectedEvents.NextMsg(requestTimeout)
	check.NoError(t, err)
	var errorReply wire.ErrorReply
	if check.NoError(t, wire.JSON.Unmarshal(reply.Data, &errorReply)); errorReply.Error.Code != wire.CodeBadRequest || errorReply.Error.RequestID != "r1" {
		t.Errorf("projected event = %s, expected a bad-request error for request r1", reply.Data)
	}
}
