// Package verifier is a test oracle for agent sessions. A [Recorder] captures both sides of a proxy: the agent's
// requests, and the attempts that reach the fake provider. [Verify] compares the two and returns a [Result], which is
// checked against an [Expectation]. Like the fake provider, the package shares no code with the product.
package verifier

import (
	"bytes"
	"io"
	"maps"
	"net/http"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/secateur/secateur/internal/testkit/fakeprovider"
)

// requestIndexHeader maps each attempt at the provider to the agent's request, which the proxy may send more than once.
const requestIndexHeader = "X-Referee-Serial"

// Request is an agent's HTTP request, and one line of a capture file.
type Request struct {
	Turn    int               `json:"turn"` // index of the agent's process invocation, from 0
	Path    string            `json:"path"`
	Headers map[string]string `json:"headers"` // with names in lower case
	Body    string            `json:"body"`
	// Signature is the signature of the thinking block in the response, which later requests repeat.
	Signature string `json:"signature,omitzero"`
}

// Entry is a Request with its response status and its attempts at the provider.
type Entry struct {
	Request
	Status   int
	Reason   string                  // X-Secateur-Reason
	Attempts []fakeprovider.Exchange // the requests that the proxy sent to the provider
}

// Recorder is the http.Handler that the agent calls. The caller must serve Provider as the proxy's upstream.
type Recorder struct {
	Provider *fakeprovider.Provider
	ProxyURL string

	mu        sync.Mutex
	turnIndex int
	entries   []Entry
}

// StartTurn sets the turn index of subsequent requests.
func (r *Recorder) StartTurn(turnIndex int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.turnIndex = turnIndex
}

// ServeHTTP records a request, forwards it to the proxy and relays the response.
func (r *Recorder) ServeHTTP(w http.ResponseWriter, request *http.Request) {
	// Agents probe their base URL, and those requests are not part of a session.
	if request.Method != http.MethodPost {
		http.NotFound(w, request)
		return
	}
	body, err := io.ReadAll(request.Body)
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	requestIndex := r.appendEntry(request, body)
	response, err := r.forwardRequest(request, body, requestIndex)
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadGateway)
		return
	}
	defer response.Body.Close()
	r.mu.Lock()
	r.entries[requestIndex].Status, r.entries[requestIndex].Reason = response.StatusCode, response.Header.Get("X-Secateur-Reason")
	r.mu.Unlock()
	maps.Copy(w.Header(), response.Header)
	w.WriteHeader(response.StatusCode)
	_, _ = io.Copy(w, response.Body) // An agent may disconnect after the last event.
}

func (r *Recorder) appendEntry(request *http.Request, body []byte) (requestIndex int) {
	headers := map[string]string{}
	for name, values := range request.Header {
		headers[strings.ToLower(name)] = strings.Join(values, ",")
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.entries = append(r.entries, Entry{Turn: r.turnIndex, Path: request.URL.RequestURI(), Headers: headers, Body: string(body)})
	return len(r.entries) - 1
}

func (r *Recorder) forwardRequest(request *http.Request, body []byte, requestIndex int) (*http.Response, error) {
	proxyRequest, err := http.NewRequestWithContext(request.Context(), request.Method, r.ProxyURL+request.URL.RequestURI(), bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	proxyRequest.Header = request.Header.Clone()
	proxyRequest.Header.Set(requestIndexHeader, strconv.Itoa(requestIndex))
	return http.DefaultClient.Do(proxyRequest)
}

var signaturePattern = regexp.MustCompile(`"signature":"([^"]+)"`)

// ListEntries returns the requests recorded so far, in order of arrival.
func (r *Recorder) ListEntries() []Entry {
	r.mu.Lock()
	entries := slices.Clone(r.entries)
	r.mu.Unlock()
	for _, attempt := range r.Provider.Exchanges() {
		requestIndex, err := strconv.Atoi(attempt.Header.Get(requestIndexHeader))
		if err != nil || requestIndex >= len(entries) {
			continue
		}
		entry := &entries[requestIndex]
		entry.Attempts = append(entry.Attempts, attempt)
		if match := signaturePattern.FindSubmatch(attempt.Response); match != nil {
			entry.Signature = string(match[1])
		}
	}
	return entries
}

// ExtractConversationID returns the ID that distinguishes an agent's main conversation from its sub-agents, from the
// agent's own headers.
func ExtractConversationID(header http.Header) string {
	return header.Get("X-Claude-Code-Agent-Id") + header.Get("Thread-Id") + header.Get("X-Opencode-Session-Id")
}
