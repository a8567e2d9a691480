package proxy

import (
	"io"
	"net"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/fakeprovider"
	"github.com/secateur/secateur/internal/testkit/testenv"
	"github.com/secateur/secateur/internal/wire"
)

// A throttledConn is a connection to the pool that delays each written byte and can block reads.
type throttledConn struct {
	net.Conn
	delayPerByte  time.Duration
	isReadBlocked atomic.Bool
	sentBytes     atomic.Int64
}

func (c *throttledConn) Dial(network, address string) (_ net.Conn, err error) {
	c.Conn, err = net.Dial(network, address)
	return c, err
}

func (c *throttledConn) Write(p []byte) (int, error) {
	time.Sleep(time.Duration(len(p)) * c.delayPerByte)
	c.sentBytes.Add(int64(len(p)))
	return c.Conn.Write(p)
}

func (c *throttledConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	for c.isReadBlocked.Load() {
		time.Sleep(time.Millisecond)
	}
	return n, err
}

func (f *proxyFixture) restartWithConn(poolConn *throttledConn, deadline time.Duration) {
	testenv.WaitUntil(f.t, "the client has flushed all reports", func() bool { return f.proxy.client.Flush(f.t.Context()) == nil })
	conn := check.Must(nats.Connect(f.pool.URL(), nats.SetCustomDialer(poolConn)))
	f.t.Cleanup(conn.Close)
	f.options.Conn, f.options.Deadline = conn, deadline
	f.restartProxy()
}

func TestDeadline_IsEnforcedOnSlowConnection(t *testing.T) {
	fixture := newProxyFixture(t, wire.Config{}, withUpstreamHandler(t, "http://provider.test", "", func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		_, _ = io.WriteString(w, "{}")
	}))
	// Each page uploads well within the deadline, but the total upload time exceeds it.
	slowConn, body := &throttledConn{delayPerByte: 200 * time.Nanosecond}, buildToolLoop(280, "")
	fixture.restartWithConn(slowConn, 600*time.Millisecond)
	fixture.postAndExpect("degraded", messagesPath, body)
	testenv.WaitUntil(t, "the upload continues in the background", func() bool { return slowConn.sentBytes.Load() > int64(len(body)*9/10) })

	fastConn := new(throttledConn)
	fixture.restartWithConn(fastConn, 20*time.Second)
	fixture.postAndExpect("warm", messagesPath, buildToolLoop(281, ""))
	check.Equal(t, "only the new turn was sent", fastConn.sentBytes.Load() < 100_000, true)
	fixture.advanceClock(time.Hour)
	fixture.postAndExpect("pruned", messagesPath, buildToolLoop(282, ""))
}

func TestDeadline_LateRoundDoesNotInvalidateCache(t *testing.T) {
	for name, budgetBytes := range map[string]int64{"with a copy of the request": 0, "without budget for a copy": 1000} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			fixture := newProxyFixture(t, wire.Config{}, func(options *Options) { options.BodyBudget = budgetBytes })
			poolConn, receiveEvent := new(throttledConn), subscribe[wire.Event](fixture, "pruning.cleared")
			fixture.restartWithConn(poolConn, 2*time.Second)
			fixture.postAndExpect("no-clock", messagesPath, buildToolLoop(7, ""))
			fixture.proxy.Wait()
			fixture.advanceClock(time.Hour)
			poolConn.isReadBlocked.Store(true)
			fixture.postAndExpect("degraded", messagesPath, buildToolLoop(8, ""))
			check.Equal(t, "the pool committed a round", len(receiveEvent().Results) > 0, true)
			poolConn.isReadBlocked.Store(false)

			fixture.restartWithConn(new(throttledConn), 20*time.Second)
			actual := fixture.postAndExpect("warm", messagesPath, buildToolLoop(9, ""))
			check.Equal(t, "body", string(actual.upstream.RawBody), buildToolLoop(9, ""))
			check.Equal(t, "the provider's cache was read", actual.upstream.Usage.CacheReadTokens > 0, true)
		})
	}
}

func TestDegradedRequest_RefreshesCacheOnlyIfResponseStarts(t *testing.T) {
	for reason, reply := range map[string]fakeprovider.Reply{"warm": {}, "pruned": {Status: 529}} {
		fixture := newProxyFixture(t, wire.Config{})
		fixture.postAndExpect("no-clock", messagesPath, buildToolLoop(7, ""))
		fixture.proxy.Wait()
		fixture.advanceClock(time.Hour)
		fixture.pool.RestartWorkers(0)
		fixture.setReply(reply)
		check.Equal(t, "reason", fixture.post(messagesPath, buildToolLoop(8, streamMember)).reason, "degraded")
		fixture.setReply(fakeprovider.Reply{})
		// Another body reuses the buffer that the degraded request released.
		fixture.post(messagesPath, strings.Repeat(" ", len(buildToolLoop(8, streamMember))))
		fixture.pool.RestartWorkers(1)
		fixture.postAndExpect(reason, messagesPath, buildToolLoop(9, ""))
	}
}
