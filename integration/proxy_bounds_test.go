package integration

import (
	"bufio"
	"bytes"
	"flag"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/testenv"
)

var isLongRun = flag.Bool("long", false, "run the tests at their full size")

// startDiscardingProvider starts a provider that discards each request body and starts a response stream. The streams
// stay open until endStreams is called.
func startDiscardingProvider(t *testing.T) (url string, endStreams func()) {
	endSignal := make(chan struct{})
	provider := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if _, err := io.Copy(io.Discard, r.Body); err != nil {
			http.Error(w, err.Error(), http.StatusBadGateway)
			return
		}
		w.Header().Set("Content-Type", "text/event-stream")
		_, _ = io.WriteString(w, "event: message_start\n"+`data: {"type":"message_start","message":{"usage":{"input_tokens":9}}}`+"\n\n")
		_ = http.NewResponseController(w).Flush()
		<-endSignal
		_, _ = io.WriteString(w, "event: message_stop\n"+`data: {"type":"message_stop"}`+"\n\n")
	}))
	endStreams = sync.OnceFunc(func() { close(endSignal) })
	t.Cleanup(func() {
		endStreams()
		provider.Close()
	})
	return provider.URL, endStreams
}

// startStreamingRequest sends a tool loop of about sizeBytes. The loop shares no message with a loop of another
// sessionIndex.
func startStreamingRequest(t *testing.T, url string, sessionIndex, sizeBytes int) (*http.Response, error) {
	output := strings.Repeat(`a line of output\n`, 1100)
	body := bytes.NewBuffer(make([]byte, 0, sizeBytes+2*len(output)))
	fmt.Fprintf(body, `{"model":"claude-sonnet-4-6","stream":true,"tools":[{"name":"read"}],"messages":[{"role":"user","content":"Task %d"}`, sessionIndex)
	for callIndex := 0; body.Len() < sizeBytes; callIndex++ {
		fmt.Fprintf(body, `,{"role":"assistant","content":[{"type":"tool_use","id":"c%d_%d","name":"read","input":{}}]}`+
			`,{"role":"user","content":[{"type":"tool_result","tool_use_id":"c%[1]d_%[2]d","content":"%s"}]}`, sessionIndex, callIndex, output)
	}
	body.WriteString("]}")
	return http.DefaultClient.Do(check.Must(http.NewRequestWithContext(t.Context(), http.MethodPost, url+"/v1/messages", body)))
}

func assertStreamEnds(t *testing.T, response *http.Response) {
	t.Helper()
	defer response.Body.Close()
	if responseBody, err := io.ReadAll(response.Body); err != nil || !bytes.Contains(responseBody, []byte("message_stop")) {
		t.Errorf("stream: status = %d, read error = %v; expected message_stop in: %s", response.StatusCode, err, responseBody)
	}
}

func TestProxyMemoryIsBounded_UnderLargeConcurrentStreams(t *testing.T) {
	const stalledUploadCount, concurrency, bodyBytes = 100, 4, 10_000_000
	// The short run has enough streams to exceed both the body budget and the memory limit if open streams retained
	// their request bodies.
	streamCount, poolKinds := 40, []string{"remote"}
	if *isLongRun {
		streamCount, poolKinds = 100, []string{"remote", "embedded"}
	}
	for _, poolKind := range poolKinds {
		t.Run(poolKind, func(t *testing.T) {
			providerURL, endStreams := startDiscardingProvider(t)
			args := []string{"--mode", "cache-ttl", "--deadline", "250ms", "--body-timeout", "10m", "--data-dir", t.TempDir()}
			if poolKind == "remote" {
				_, natsURL := testenv.StartWorker(t, "--listen", "127.0.0.1:0", "--data-dir", t.TempDir())
				args = append(args, "--nats-url", natsURL)
			}
			process, url := startProxy(t, providerURL, args...)
			for range stalledUploadCount {
				conn := check.Must(net.Dial("tcp", strings.TrimPrefix(url, "http://")))
				defer conn.Close()
				check.Must(io.WriteString(conn, "POST /v1/messages HTTP/1.1\r\nHost: proxy\r\nExpect: 100-continue\r\nContent-Length: 30000000\r\n\r\n"))
				check.Equal(t, "interim response to the upload", check.Must(bufio.NewReader(conn).ReadString('\n')), "HTTP/1.1 100 Continue\r\n")
				check.Must(io.WriteString(conn, "{"))
			}

			responses := make([]*http.Response, streamCount)
			var wg sync.WaitGroup
			for startIndex := range concurrency {
				wg.Go(func() {
					for i := startIndex; i < streamCount; i += concurrency {
						var err error
						if responses[i], err = startStreamingRequest(t, url, i, bodyBytes); err != nil { //nolint:bodyclose // assertStreamEnds closes the body.
							t.Error(err)
						}
					}
				})
			}
			if wg.Wait(); t.Failed() {
				return
			}
			endStreams()
			countByReason := map[string]int{}
			for _, response := range responses {
				countByReason[response.Header.Get("X-Secateur-Reason")]++
				assertStreamEnds(t, response)
			}
			check.Equal(t, "requests sent to the pool", countByReason["no-clock"]+countByReason["degraded"], streamCount)
			peakMB := process.PeakRSS() / 1e6
			if t.Logf("peak of %d MB for %v", peakMB, countByReason); peakMB >= 400 {
				t.Errorf("peak RSS = %d MB, expected less than 400 MB", peakMB)
			}
		})
	}
}

func TestProxy_DrainsOnSIGTERM(t *testing.T) {
	startDrainingProxy := func(t *testing.T, args ...string) (process *testenv.Process, url string, stream *http.Response, endStreams func()) {
		providerURL, endStreams := startDiscardingProvider(t)
		process, url = startProxy(t, providerURL, append(args, "--data-dir", t.TempDir(), "--metrics-listen", "127.0.0.1:0")...)
		metricsURL := process.WaitForLog(`serving metrics on (http://[\d.:]+)`)[1]
		mustFetchPage(t, metricsURL+"/readyz")
		stream = check.Must(startStreamingRequest(t, url, 0, 1000)) //nolint:bodyclose // The test's context closes the body.
		process.Signal(syscall.SIGTERM)
		process.WaitForLog("draining")
		return process, url, stream, endStreams
	}
	assertUnready := func(t *testing.T, process *testenv.Process) {
		metricsURL := process.WaitForLog(`serving metrics on (http://[\d.:]+)`)[1]
		response, err := http.Get(metricsURL + "/readyz")
		check.NoError(t, err)
		check.NoError(t, response.Body.Close())
		check.Equal(t, "/readyz", response.StatusCode, http.StatusServiceUnavailable)
		mustFetchPage(t, metricsURL+"/healthz")
	}
	t.Run("readiness fails before the listener closes", func(t *testing.T) {
		process, url, _, endStreams := startDrainingProxy(t, "--drain-delay", "1h") //nolint:bodyclose // See startDrainingProxy.
		assertUnready(t, process)
		endStreams()
		response, err := startStreamingRequest(t, url, 1, 1000) //nolint:bodyclose // assertStreamEnds closes the body.
		check.NoError(t, err)
		assertStreamEnds(t, response)
	})
	t.Run("open stream completes", func(t *testing.T) {
		process, _, stream, endStreams := startDrainingProxy(t) //nolint:bodyclose // See startDrainingProxy.
		assertUnready(t, process)
		endStreams()
		assertStreamEnds(t, stream)
		check.Equal(t, "exit code", process.Wait(), 0)
	})
	t.Run("open stream is aborted at the drain timeout", func(t *testing.T) {
		process, _, stream, _ := startDrainingProxy(t, "--drain-timeout", "10ms") //nolint:bodyclose // See startDrainingProxy.
		testenv.WaitUntil(t, "the drain timeout expires", func() bool { return strings.Contains(process.Stderr(), "aborting the responses") })
		_, err := io.ReadAll(stream.Body)
		check.Equal(t, "error", err, io.ErrUnexpectedEOF)
		check.Equal(t, "exit code", process.Wait(), 0)
	})
}
