package client_test

import (
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/secateur/secateur/client"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/testenv"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/subjects"
)

// waitForMemberList waits until a worker reports a member list of workerCount workers, and returns that list.
func (g *testGateway) waitForMemberList(workerCount int) (memberList wire.MemberList) {
	g.t.Helper()
	testenv.WaitUntil(g.t, "the member list includes all workers", func() bool {
		reply, err := g.conn.RequestMsg(&nats.Msg{Subject: subjects.AnyWorker.PingSubject(), Header: nats.Header{wire.HeaderMemberListTag: {wire.EmptyMemberListTag}}}, longTimeoutOptions.Deadline)
		check.NoError(g.t, err)
		memberList = wire.ParseMemberList(reply.Header.Get(wire.HeaderWorkers))
		return len(memberList.Workers) == workerCount
	})
	return memberList
}

func TestMemberList_IsSentOnlyForOutdatedTag(t *testing.T) {
	gateway := newTestGateway(t, 1000)
	gateway.pool.RestartWorkers(2)
	memberList := gateway.waitForMemberList(2)
	for tag, expected := range map[string]string{"": "", memberList.Tag: "", wire.EmptyMemberListTag: memberList.Names} {
		request := nats.NewMsg(subjects.Token("plain").PreRequest())
		if request.Data = []byte(`{"messages":[]}`); tag != "" {
			request.Header.Set(wire.HeaderMemberListTag, tag)
		}
		testenv.WaitUntil(t, "the tag "+tag+" returns the member list "+expected, func() bool {
			reply := check.Must(gateway.conn.RequestMsg(request, longTimeoutOptions.Deadline))
			return reply.Header.Get(wire.HeaderWorkers) == expected && strings.Contains(string(reply.Data), `"reason"`)
		})
	}
}

// In a cluster, a worker that stops may drop a request in flight, and no server reports an error.
func TestFailover_DroppedRequestGoesToNextWorker(t *testing.T) {
	gateway := newTestGateway(t, 1000)
	gateway.pool.RestartWorkers(2)
	memberList := gateway.waitForMemberList(2)
	gateway.client = client.New(gateway.conn, client.Options{Deadline: 3 * time.Second})
	token := subjects.Token("lost")
	gateway.Session = string(token)
	preferredDigest := wire.Digest(0)
	for ; ; preferredDigest++ {
		if extendedList := wire.NewMemberList(append([]wire.Digest{preferredDigest}, memberList.Workers...)); extendedList.Workers[extendedList.FindPreferredWorker(gateway.Session, func(int) bool { return true })] == preferredDigest {
			break
		}
	}
	preferredWorker := subjects.WorkerName(preferredDigest.String())
	pingSubscription := check.Must(gateway.conn.Subscribe(preferredWorker.PingSubject(), func(ping *nats.Msg) { _ = ping.Respond(nil) }))
	var droppedCount atomic.Int64
	check.Must(gateway.conn.Subscribe(preferredWorker.Subject(token.PreRequest()), func(*nats.Msg) {
		droppedCount.Add(1)
		_ = pingSubscription.Unsubscribe()
	}))
	testenv.WaitUntil(t, "the preferred worker receives a request", func() bool {
		check.NoError(t, gateway.conn.Publish(subjects.Workers, []byte("here "+preferredWorker)))
		gateway.mustProject("no-clock")
		return droppedCount.Load() > 0
	})
	gateway.mustProject("no-clock")
	check.Equal(t, "requests to the unresponsive preferred worker", droppedCount.Load(), 1)
}

func TestFailover_QueueGroupTimeoutDiscoversWorkers(t *testing.T) {
	gateway := newTestGateway(t, 1000)
	gateway.pool.RestartWorkers(2)
	gateway.waitForMemberList(2)
	pausedConn := gateway.pool.Connect()
	for range 200 { // so that the server almost always selects an unresponsive subscriber
		check.Must(pausedConn.QueueSubscribeSync(subjects.AnySession.PreRequest(), "secateur-workers"))
	}
	pingSubscription := check.Must(pausedConn.SubscribeSync(subjects.WorkerName("*").PingSubject()))
	check.NoError(t, pausedConn.Flush())
	gateway.client = client.New(gateway.conn, client.Options{Deadline: time.Second})
	gateway.client.Project(t.Context(), gateway.Request)
	for isWorkerPinged := false; !isWorkerPinged; {
		ping, err := pingSubscription.NextMsg(longTimeoutOptions.Deadline)
		check.NoError(t, err)
		isWorkerPinged = ping.Subject != subjects.AnyWorker.PingSubject()
	}
	testenv.WaitUntil(t, "a request is answered", func() bool { return gateway.client.Project(t.Context(), gateway.Request).Degraded == nil })
	for range 10 {
		gateway.mustProject("no-clock")
	}
}
