package proxy

import (
	"net/http"
	"time"
)

// defaultPingTimeout is both the idle time after which an HTTP/2 connection is pinged and the timeout of that ping. All
// requests to a host share one connection, so a dead connection would block them all until TCP times out.
const defaultPingTimeout = 20 * time.Second

func newTransport(pingTimeout time.Duration) *http.Transport {
	transport := http.DefaultTransport.(*http.Transport).Clone()
	// Otherwise the transport requests gzip on behalf of a client that did not.
	transport.DisableCompression = true
	// All traffic goes to a few hosts.
	transport.MaxIdleConnsPerHost = transport.MaxIdleConns
	transport.HTTP2 = &http.HTTP2Config{SendPingTimeout: pingTimeout, PingTimeout: pingTimeout}
	return transport
}
