package launcher

import (
	"maps"
	"net/http"
	"slices"
	"sync"

	"github.com/secateur/secateur/internal/gateway/sessionid"
)

// A Frontend wraps the proxy of a run. It delays model requests until the pool is ready, and records the ID of each
// session served.
type Frontend struct {
	Proxy http.Handler
	// PoolOpened is closed when the pool is ready or the wait for it has failed. The agent starts earlier, and only its
	// POST requests block.
	PoolOpened <-chan struct{}

	mu         sync.Mutex
	sessionIDs map[string]struct{}
}

func (f *Frontend) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if r.Method == http.MethodPost {
		select {
		case <-f.PoolOpened:
		case <-r.Context().Done():
			return
		}
	}
	// The call is deferred because an aborted response ends in a panic.
	defer func() { f.recordSession(w.Header().Get(sessionid.SessionHeader)) }()
	f.Proxy.ServeHTTP(w, r)
}

func (f *Frontend) recordSession(sessionID string) {
	if sessionID == "" {
		return
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.sessionIDs == nil {
		f.sessionIDs = map[string]struct{}{}
	}
	f.sessionIDs[sessionID] = struct{}{}
}

// ListSessionIDs returns the sorted IDs of the sessions served so far.
func (f *Frontend) ListSessionIDs() []string {
	f.mu.Lock()
	defer f.mu.Unlock()
	return slices.Sorted(maps.Keys(f.sessionIDs))
}
