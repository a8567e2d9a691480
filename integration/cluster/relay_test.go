//go:build unix

package cluster

import (
	"context"
	"net"
	"sync"
	"testing"

	"github.com/secateur/secateur/internal/testkit/check"
)

// link is a network path into which a test injects faults. A fault affects all relays that use the link.
type link struct {
	mu          sync.Mutex
	unfrozen    chan struct{} // closed unless the link is frozen
	connCtx     context.Context
	cancelConns context.CancelFunc
}

func newLink(t *testing.T) *link {
	netLink := &link{unfrozen: make(chan struct{})}
	close(netLink.unfrozen)
	netLink.connCtx, netLink.cancelConns = context.WithCancel(t.Context())
	return netLink
}

// freeze blocks all traffic without closing any connection, as a failed switch does.
func (l *link) freeze() (heal func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	unfrozen := make(chan struct{})
	l.unfrozen = unfrozen
	return func() { close(unfrozen) }
}

// cut closes the link's connections, dropping the data in flight, and closes each new connection until the link is
// healed.
func (l *link) cut(t *testing.T) (heal func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.cancelConns()
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.connCtx, l.cancelConns = context.WithCancel(t.Context())
	}
}

func (l *link) readState() (connCtx context.Context, unfrozen <-chan struct{}) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.connCtx, l.unfrozen
}

// startRelay starts a TCP relay over links and returns its address. resolveTarget returns the destination address, or
// "" while the destination is down.
func startRelay(t *testing.T, resolveTarget func() string, links ...*link) string {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	check.NoError(t, err)
	t.Cleanup(func() { listener.Close() })
	go func() {
		for {
			clientConn, err := listener.Accept()
			if err != nil {
				return
			}
			go forwardConn(clientConn, resolveTarget(), links)
		}
	}()
	return listener.Addr().String()
}

func forwardConn(clientConn net.Conn, targetAddress string, links []*link) {
	defer clientConn.Close()
	if targetAddress == "" {
		return
	}
	serverConn, err := net.Dial("tcp", targetAddress)
	if err != nil {
		return
	}
	defer serverConn.Close()
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	for _, netLink := range links {
		connCtx, _ := netLink.readState()
		defer context.AfterFunc(connCtx, cancel)()
	}
	copyBytes := func(dst, src net.Conn) {
		defer cancel()
		buffer := make([]byte, 32<<10)
		for {
			n, readErr := src.Read(buffer)
			for _, netLink := range links {
				_, unfrozen := netLink.readState()
				select {
				case <-unfrozen:
				case <-ctx.Done():
					return
				}
			}
			if _, err := dst.Write(buffer[:n]); err != nil || readErr != nil {
				return
			}
		}
	}
	go copyBytes(clientConn, serverConn)
	go copyBytes(serverConn, clientConn)
	<-ctx.Done()
}
