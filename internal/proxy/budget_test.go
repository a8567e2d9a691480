package proxy

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"
	"weak"

	"github.com/anthropics/anthropic-sdk-go/v2"
	anthropicoption "github.com/anthropics/anthropic-sdk-go/v2/option"
	"github.com/klauspost/compress/zstd"
	"github.com/openai/openai-go/v3"
	openaioption "github.com/openai/openai-go/v3/option"

	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/fakeprovider"
	"github.com/secateur/secateur/internal/testkit/testenv"
	"github.com/secateur/secateur/internal/wire"
)

// withSmallBudget leaves 768 KiB for in-flight requests.
func withSmallBudget(options *Options) { options.BodyBudget, options.BodyTimeout = 1<<20, time.Hour }

// startUpload declares a body of declaredBytes, sends sentBytes of it, and leaves the connection open.
func (f *proxyFixture) startUpload(declaredBytes, sentBytes int) net.Conn {
	conn := check.Must(net.Dial("tcp", f.server.Listener.Addr().String()))
	f.t.Cleanup(func() { _ = conn.Close() })
	check.Must(fmt.Fprintf(conn, "POST %s HTTP/1.1\r\nHost: proxy\r\nContent-Length: %d\r\n\r\n%s", messagesPath, declaredBytes, strings.Repeat(" ", sentBytes)))
	return conn
}

func (f *proxyFixture) waitForUsedBytes(minBytes, maxBytes int64) {
	f.t.Helper()
	testenv.WaitUntil(f.t, fmt.Sprintf("the body budget has %d to %d bytes in use", minBytes, maxBytes), func() bool {
		usedBytes := f.proxy.budget.usedBytes.Load()
		return minBytes <= usedBytes && usedBytes <= maxBytes
	})
}

func readStatus(t *testing.T, conn net.Conn) int {
	t.Helper()
	check.NoError(t, conn.SetReadDeadline(time.Now().Add(30*time.Second)))
	response, err := http.ReadResponse(bufio.NewReader(conn), nil)
	check.NoError(t, err)
	check.NoError(t, response.Body.Close())
	return response.StatusCode
}

func TestBodyBudget_UsageTracksReceivedBytes(t *testing.T) {
	fixture := newProxyFixture(t, wire.Config{})
	conn := fixture.startUpload(30_000_000, 1)
	fixture.waitForUsedBytes(1, chunkBytes)
	check.Must(conn.Write(make([]byte, 1_000_000)))
	fixture.waitForUsedBytes(1_000_000, 1_000_000+chunkBytes)
	check.NoError(t, conn.Close())
	fixture.waitForUsedBytes(0, 0)
}

func TestBodyBudget_LimitsPreallocation(t *testing.T) {
	fixture := newProxyFixture(t, wire.Config{})
	const declaredBytes, uploadCount = 16 << 20, 8
	for i := range int64(uploadCount) {
		fixture.startUpload(declaredBytes, chunkBytes+1)
		fixture.waitForUsedBytes(declaredBytes+i*2*chunkBytes, declaredBytes+uploadCount*2*chunkBytes)
	}
}

func TestRequestBody_IsIntactAtBufferBoundaries(t *testing.T) {
	fixture := newProxyFixture(t, wire.Config{}, withUpstreamHandler(t, "", "", func(w http.ResponseWriter, r *http.Request) {
		_, _ = w.Write(check.Must(io.ReadAll(r.Body)))
	}))
	text := buildToolLoop(30, "")
	for _, boundaryBytes := range []int{1, chunkBytes, 2 * chunkBytes, preallocationFactor * chunkBytes, 2 * preallocationFactor * chunkBytes} {
		for _, sizeBytes := range []int{boundaryBytes - 1, boundaryBytes, boundaryBytes + 1} {
			for _, body := range []io.Reader{strings.NewReader(text[:sizeBytes]), io.MultiReader(strings.NewReader(text[:sizeBytes]))} {
				response := fixture.sendRequest(messagesPath, body)
				check.Equal(t, fmt.Sprintf("%d bytes from a %T", sizeBytes, body), string(check.Must(io.ReadAll(response.Body))), text[:sizeBytes])
				check.NoError(t, response.Body.Close())
			}
		}
	}
	fixture.waitForUsedBytes(0, 0)
}

func TestBodyBudget_SDKsRetryAfterOverload(t *testing.T) {
	prompt := strings.Repeat("word ", 60_000)
	type middleware = func(*http.Request, func(*http.Request) (*http.Response, error)) (*http.Response, error)
	for name, sendPrompt := range map[string]func(context.Context, string, middleware) error{
		"anthropic": func(ctx context.Context, url string, interceptor middleware) error {
			sdk := anthropic.NewClient(anthropicoption.WithoutEnvironmentDefaults(),
				anthropicoption.WithBaseURL(url), anthropicoption.WithAPIKey(secretKey), anthropicoption.WithMiddleware(interceptor))
			_, err := sdk.Messages.New(ctx, anthropic.MessageNewParams{
				Model: sonnetModel, MaxTokens: 9, Messages: []anthropic.MessageParam{anthropic.NewUserMessage(anthropic.NewTextBlock(prompt))},
			})
			return err
		},
		"openai": func(ctx context.Context, url string, interceptor middleware) error {
			sdk := openai.NewClient(openaioption.WithBaseURL(url+"/v1"), openaioption.WithAPIKey(secretKey), openaioption.WithMiddleware(interceptor))
			_, err := sdk.Chat.Completions.New(ctx, openai.ChatCompletionNewParams{
				Model: "gpt-5.4", Messages: []openai.ChatCompletionMessageParamUnion{openai.UserMessage(prompt)},
			})
			return err
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			fixture := newProxyFixture(t, wire.Config{}, withSmallBudget)
			competingUpload := fixture.startUpload(600_000, 599_999)
			fixture.waitForUsedBytes(600_000, 1<<20)
			var responseSummaries []string
			check.NoError(t, sendPrompt(t.Context(), fixture.server.URL, func(request *http.Request, next func(*http.Request) (*http.Response, error)) (*http.Response, error) {
				response, err := next(request)
				check.NoError(t, err)
				responseSummaries = append(responseSummaries, fmt.Sprint(response.StatusCode, " ", response.Header.Get("X-Secateur-Reason"), " ", response.Header.Get("Retry-After")))
				_ = competingUpload.Close()
				fixture.waitForUsedBytes(0, 0)
				return response, nil
			}))
			check.Equal(t, "responses", responseSummaries, []string{"503 overloaded 1", "200 no-tools "})
			check.Equal(t, "upstream request count", len(fixture.provider.Exchanges()), 1)
		})
	}
}

func TestBodyBudget_CoversChunkedAndCompressedBodies(t *testing.T) {
	fixture := newProxyFixture(t, wire.Config{}, withSmallBudget)
	largeBody := buildToolLoop(1, `"metadata":{"user_id":"a"`+strings.Repeat(" ", 1<<20)+`},`)
	var largeWindowBody strings.Builder
	encoder := check.Must(zstd.NewWriter(&largeWindowBody, zstd.WithWindowSize(8<<20)))
	check.Must(io.WriteString(encoder, buildToolLoop(1, "")))
	check.NoError(t, encoder.Flush())
	check.NoError(t, encoder.Close())
	collectStatuses := func() (statuses []int) {
		chunkedResponse := fixture.sendRequest(messagesPath, io.MultiReader(strings.NewReader(largeBody)))
		check.NoError(t, chunkedResponse.Body.Close())
		statuses = append(statuses, chunkedResponse.StatusCode)
		for encoding, body := range map[string]string{"": largeBody, "gzip": testenv.CompressGzip(largeBody), "zstd": largeWindowBody.String()} {
			statuses = append(statuses, fixture.post(messagesPath, body, "Content-Encoding", encoding).status)
		}
		return statuses
	}
	check.Equal(t, "statuses without a concurrent upload", collectStatuses(), []int{200, 200, 200, 200})
	fixture.waitForUsedBytes(0, 0)
	fixture.startUpload(100, 1)
	fixture.waitForUsedBytes(100, 128)
	check.Equal(t, "statuses with a concurrent upload", collectStatuses(), []int{503, 503, 503, 503})
	check.Equal(t, "status before the body is sent", readStatus(t, fixture.startUpload(1<<20, 0)), 503)
	check.Equal(t, "status of a request within the budget", fixture.post(messagesPath, testenv.CompressGzip(buildToolLoop(2, "")), "Content-Encoding", "gzip").status, 200)
	fixture.waitForUsedBytes(100, 128)
}

func TestBodyTimeout_AbortsStalledOrSlowUpload(t *testing.T) {
	const timeout = 40 * time.Millisecond
	fixture := newProxyFixture(t, wire.Config{}, func(options *Options) { options.BodyTimeout = timeout })
	for name, bytesPerWrite := range map[string]int{"stalled": 0, "one byte per write": 1, "one chunk per write": chunkBytes} {
		conn := fixture.startUpload(30_000_000, 1)
		var hasResponse atomic.Bool
		go func() {
			for ; !hasResponse.Load(); time.Sleep(timeout / 4) {
				_, _ = conn.Write(make([]byte, bytesPerWrite))
			}
		}()
		check.Equal(t, name, readStatus(t, conn), http.StatusRequestTimeout)
		hasResponse.Store(true)
		check.Equal(t, "used bytes", fixture.proxy.budget.usedBytes.Load(), 0)
	}
}

// A bodySpy records a weak pointer to the buffer that holds a request's body in the proxy.
type bodySpy struct {
	http.RoundTripper
	bodyPointer atomic.Pointer[weak.Pointer[byte]]
}

func (s *bodySpy) RoundTrip(r *http.Request) (*http.Response, error) {
	s.bodyPointer.Store(new(weak.Make(unsafe.SliceData(r.Body.(*payloadReader).payload.text))))
	return s.RoundTripper.RoundTrip(r)
}

func TestRequestBody_IsReleasedWhileResponseStreams(t *testing.T) {
	for reason, setUp := range map[string]func(*proxyFixture){
		"no-clock": func(*proxyFixture) {},
		"warm":     func(fixture *proxyFixture) { fixture.triggerRound() },
		"degraded": func(fixture *proxyFixture) {
			fixture.triggerRound()
			fixture.pool.RestartWorkers(0)
		},
	} {
		t.Run(reason, func(t *testing.T) {
			spy := &bodySpy{RoundTripper: newTransport(defaultPingTimeout)}
			fixture := newProxyFixture(t, wire.Config{}, func(options *Options) { options.Transport = spy })
			setUp(fixture)
			fixture.setReply(fakeprovider.Reply{LastChunkGate: make(chan struct{})})
			response := fixture.sendRequest(messagesPath, strings.NewReader(buildToolLoop(9, streamMember)))
			defer response.Body.Close()
			check.Equal(t, "reason", response.Header.Get("X-Secateur-Reason"), reason)
			fixture.waitForUsedBytes(0, 0)
			testenv.WaitUntil(t, "the body is garbage-collected", func() bool {
				runtime.GC()
				return spy.bodyPointer.Load().Value() == nil
			})
		})
	}
}

func TestRequestBody_RemainsReadableAfterEarlyResponse(t *testing.T) {
	readGate := make(chan struct{})
	fixture := newProxyFixture(t, wire.Config{}, func(options *Options) {
		options.Transport = roundTripFunc(func(request *http.Request) (*http.Response, error) {
			pipeReader, pipeWriter := io.Pipe()
			go func() {
				<-readGate
				_, err := io.Copy(pipeWriter, request.Body)
				pipeWriter.CloseWithError(err)
			}()
			return &http.Response{StatusCode: http.StatusOK, Header: http.Header{}, ContentLength: -1, Body: pipeReader}, nil
		})
	})
	response := fixture.sendRequest(messagesPath, strings.NewReader(buildToolLoop(4, "")))
	defer response.Body.Close()
	close(readGate)
	check.Equal(t, "upstream request body", string(check.Must(io.ReadAll(response.Body))), buildToolLoop(4, ""))
}
