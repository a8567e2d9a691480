package fakeprovider

import (
	"compress/gzip"
	"compress/zlib"
	"context"
	"errors"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/andybalholm/brotli"
	"github.com/klauspost/compress/zstd"

	"github.com/secateur/secateur/internal/testkit/check"
)

const streamMember = `"stream":true,`

var lastEventByAPI = map[API]string{Messages: "event: message_stop", Chat: "data: [DONE]", Responses: "event: response.completed"}

func newBodyDecoder(t *testing.T, response *http.Response) io.Reader {
	t.Helper()
	var reader io.Reader = response.Body
	var err error
	switch response.Header.Get("Content-Encoding") {
	case "gzip":
		reader, err = gzip.NewReader(reader)
	case "deflate":
		reader, err = zlib.NewReader(reader)
	case "br":
		reader = brotli.NewReader(reader)
	case "zstd":
		reader, err = zstd.NewReader(reader, zstd.WithDecoderConcurrency(1))
	}
	if err != nil {
		t.Fatal(err)
	}
	return reader
}

func compressBody(encoding, body string) string {
	return string(compressChunks(encoding, [][]byte{[]byte(body)})[0])
}

func TestLastChunkGate_EarlierEventsArriveBeforeRelease(t *testing.T) {
	for api, lastEvent := range lastEventByAPI {
		for acceptEncoding, encoding := range map[string]string{
			"identity": "", "gzip, deflate": "gzip", "deflate": "deflate", "gzip;q=0, br;q=0.5": "br", "other, zstd": "zstd",
		} {
			t.Run(string(api)+" "+acceptEncoding, func(t *testing.T) {
				fixture, gate := newProviderFixture(t), make(chan struct{})
				fixture.mustPost(api, buildMinimalBody(api, ""), "Accept-Encoding", acceptEncoding)
				fixture.setReply(Reply{LastChunkGate: gate})
				ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
				defer cancel()
				response, err := fixture.startRequest(ctx, api, buildMinimalBody(api, streamMember), "Accept-Encoding", acceptEncoding)
				if err != nil {
					t.Fatal(err)
				}
				defer response.Body.Close()
				check.Equal(t, "encoding", response.Header.Get("Content-Encoding"), encoding)

				expectedBody, reader := string(fixture.Exchanges()[1].Response), newBodyDecoder(t, response)
				leadingBytes := make([]byte, strings.Index(expectedBody, lastEvent))
				if _, err := io.ReadFull(reader, leadingBytes); err != nil {
					t.Fatal(err)
				}
				close(gate)
				remainder, err := io.ReadAll(reader)
				check.Equal(t, "error", err, nil)
				check.Equal(t, "stream", string(leadingBytes)+string(remainder), expectedBody)
				check.Equal(t, "contains ping", strings.Contains(expectedBody, ": ping\n"), true)
				check.Equal(t, "ClientDisconnected", fixture.waitForLastExchange().ClientDisconnected, false)
			})
		}
	}
}

func TestDropConnection_ClientReceivesPartialBody(t *testing.T) {
	for api := range lastEventByAPI {
		for _, members := range []string{"", streamMember} {
			fixture := newProviderFixture(t)
			fixture.setReply(Reply{DropConnection: true})
			response, err := fixture.startRequest(t.Context(), api, buildMinimalBody(api, members))
			if err != nil {
				t.Fatal(err)
			}
			actualBody, err := io.ReadAll(response.Body)
			response.Body.Close()
			check.Equal(t, "error", err, io.ErrUnexpectedEOF)
			exchange := fixture.waitForLastExchange()
			remainder, isPrefix := strings.CutPrefix(string(exchange.Response), string(actualBody))
			check.Equal(t, "received a non-empty proper prefix", isPrefix && len(actualBody) > 0 && remainder != "", true)
			check.Equal(t, "ClientDisconnected", exchange.ClientDisconnected, false)
		}
	}
}

func TestClientDisconnect_IsRecorded(t *testing.T) {
	fixture, neverClosedGate := newProviderFixture(t), make(chan struct{})
	request := buildMessagesBody(sonnetModel, topLevelBreakpoint+streamMember, buildUserText(largeText))

	fixture.setReply(Reply{FirstChunkGate: neverClosedGate})
	ctx, cancel := context.WithCancel(t.Context())
	go func() { <-fixture.scriptCalls; cancel() }()
	response, err := fixture.startRequest(ctx, Messages, request)
	if err == nil {
		response.Body.Close()
	}
	check.Equal(t, "canceled", errors.Is(err, context.Canceled), true)
	check.Equal(t, "ClientDisconnected before the response", fixture.waitForLastExchange().ClientDisconnected, true)
	check.Equal(t, "status", fixture.waitForLastExchange().Status, 0)

	fixture.setReply(Reply{LastChunkGate: neverClosedGate})
	if response, err = fixture.startRequest(t.Context(), Messages, request); err != nil {
		t.Fatal(err)
	}
	response.Body.Close()
	check.Equal(t, "ClientDisconnected during the response", fixture.waitForLastExchange().ClientDisconnected, true)
	check.Equal(t, "cache write tokens of the second request", fixture.waitForLastExchange().Usage.CacheWriteTokens(), 2000)
}

func TestCompressedRequest_RecordsRawAndDecodedBody(t *testing.T) {
	fixture, request := newProviderFixture(t), buildMinimalBody(Responses, "")
	for _, encoding := range []string{"gzip", "zstd"} {
		compressedBody := compressBody(encoding, request)
		exchange := fixture.mustPost(Responses+"?beta=true", compressedBody, "Content-Encoding", encoding)
		check.Equal(t, "RawBody", string(exchange.RawBody), compressedBody)
		check.Equal(t, "body", string(exchange.Body), request)
		check.Equal(t, "ContentLength", exchange.ContentLength, int64(len(compressedBody)))
		check.Equal(t, "header", exchange.Header.Get("Content-Encoding"), encoding)
		check.Equal(t, "target", exchange.Path+"?"+exchange.Query, "/v1/responses?beta=true")
		assertRejection(t, fixture.postRequest(Responses, request, "Content-Encoding", encoding), 400, "unreadable")
	}
	assertRejection(t, fixture.postRequest(Responses, request, "Content-Encoding", "lzma"), 415, "lzma")
	assertRejection(t, fixture.postRequest("/t/acme"+Responses, request), 404, "/t/acme")
}

func TestBodyLimit_OversizedBodyIsRejected(t *testing.T) {
	fixture, request := newProviderFixture(t), buildMinimalBody(Messages, "")
	maxSizeBody := request + strings.Repeat(" ", MaxBodyBytes-len(request))
	fixture.mustPost(Messages, maxSizeBody)
	exchange := fixture.postRequest(Messages, maxSizeBody+" ")
	assertRejection(t, exchange, 413, "32 MB")
	check.Equal(t, "error type", getResponseField(exchange, "error.type").Str, "request_too_large")
	assertRejection(t, fixture.postRequest(Chat, compressBody("zstd", maxSizeBody+" "), "Content-Encoding", "zstd"), 413, "32 MB")
}
