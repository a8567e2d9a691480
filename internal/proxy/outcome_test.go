package proxy

import (
	"bufio"
	"context"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/secateur/secateur/internal/gateway/sessionid"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/fakeprovider"
	"github.com/secateur/secateur/internal/testkit/testenv"
	"github.com/secateur/secateur/internal/wire"
)

const streamMember = `"stream":true,`

func TestOutcome_ReportsUsageForEachFormatAndEncoding(t *testing.T) {
	fixture := newProxyFixture(t, wire.Config{}, withCloudUpstreams)
	receiveOutcome := subscribe[wire.Outcome](fixture, "session.*.outcome")
	streamPathByFormat := map[wire.Format]string{
		wire.FormatGemini:          "/v1beta/models/gemini-3-pro:streamGenerateContent?alt=sse&key=dummy",
		wire.FormatBedrockConverse: pathByFormat[wire.FormatBedrockConverse] + "-stream",
	}
	for format, path := range pathByFormat {
		for _, extraMembers := range []string{"", streamMember + `"stream_options":{"include_usage":true},`} {
			if streamPath, found := streamPathByFormat[format]; found && extraMembers != "" {
				path, extraMembers = streamPath, ""
			}
			for _, encoding := range []string{"", "gzip", "deflate", "br", "zstd"} {
				actual := fixture.post(path, buildRequestBody(format, extraMembers, buildHistory(format, 2)), "Accept-Encoding", encoding, sessionid.SessionHeader, string(format), "Authorization", "Bearer dummy")
				if actual.status != http.StatusOK {
					t.Fatalf("%s %s %s: status = %d, expected 200: %s", path, extraMembers, encoding, actual.status, actual.body)
				}
				check.Equal(t, "encoding", actual.header.Get("Content-Encoding"), encoding)
				fixture.proxy.Wait()
				billedUsage, outcome := actual.upstream.Usage, receiveOutcome()
				// The start of a response is reported without usage, and concurrently with its end. A report without
				// usage may therefore belong to the previous response.
				for outcome.Usage == nil {
					check.Equal(t, "Success of the start report", *outcome.Success, true)
					outcome = receiveOutcome()
				}
				if !*outcome.Success {
					t.Fatalf("%s %s %s: outcome = %+v, expected success", path, extraMembers, encoding, outcome)
				}
				var longWriteTokens *int64
				if format == wire.FormatAnthropic || format == wire.FormatBedrockConverse {
					longWriteTokens = new(int64(billedUsage.LongWriteTokens))
				}
				check.Equal(t, "Branch.IsComplete", outcome.Branch.IsComplete, true)
				check.Equal(t, "usage", *outcome.Usage, wire.Usage{
					LongWriteTokens: longWriteTokens, OutputTokens: int64(billedUsage.OutputTokens),
					PromptTokens: int64(billedUsage.PromptTokens()), CacheReadTokens: int64(billedUsage.CacheReadTokens), CacheWriteTokens: int64(billedUsage.CacheWriteTokens()),
				})
			}
		}
	}
}

// Each fault occurs four minutes after a successful request. Two minutes later, the cache is warm only if the provider
// had started its response.
func TestOutcome_FaultsPropagateAndKeepCacheStateCorrect(t *testing.T) {
	blockedGate := make(chan struct{})
	for name, testCase := range map[string]struct {
		injectFault func(*proxyFixture)
		reason      string
	}{
		"provider error": {func(fixture *proxyFixture) {
			fixture.setReply(fakeprovider.Reply{Status: 529, Header: http.Header{"Retry-After": {"3"}}})
			actual := fixture.post(messagesPath, buildToolLoop(7, streamMember))
			check.Equal(fixture.t, "status", actual.status, 529)
			check.Equal(fixture.t, "header", actual.header.Get("Retry-After"), "3")
			check.Equal(fixture.t, "body", actual.body, string(actual.upstream.Response))
		}, "pruned"},
		"truncated stream": {func(fixture *proxyFixture) {
			fixture.setReply(fakeprovider.Reply{DropConnection: true})
			response := fixture.sendRequest(messagesPath, strings.NewReader(buildToolLoop(7, streamMember)))
			defer response.Body.Close()
			text, err := io.ReadAll(response.Body)
			check.Equal(fixture.t, "error", err, io.ErrUnexpectedEOF)
			check.Equal(fixture.t, "received a prefix of the response", len(text) > 0 && strings.HasPrefix(string(fixture.getLastExchange().Response), string(text)), true)
		}, "warm"},
		"client disconnect during the stream": {func(fixture *proxyFixture) {
			fixture.setReply(fakeprovider.Reply{LastChunkGate: blockedGate})
			response := fixture.sendRequest(messagesPath, strings.NewReader(buildToolLoop(7, streamMember)))
			firstLine, err := bufio.NewReader(response.Body).ReadString('\n')
			check.NoError(fixture.t, err)
			check.Equal(fixture.t, "first line", firstLine, "event: message_start\n")
			check.NoError(fixture.t, response.Body.Close())
			check.Equal(fixture.t, "provider detected the disconnect", fixture.provider.Wait()[1].ClientDisconnected, true)
		}, "warm"},
		"client disconnect before the response": {func(fixture *proxyFixture) {
			fixture.setReply(fakeprovider.Reply{FirstChunkGate: blockedGate})
			ctx, cancel := context.WithCancel(fixture.t.Context())
			defer cancel()
			request, err := http.NewRequestWithContext(ctx, http.MethodPost, fixture.server.URL+messagesPath, strings.NewReader(buildToolLoop(7, streamMember)))
			check.NoError(fixture.t, err)
			request.Header.Set(sessionid.SessionHeader, sessionID)
			go func() {
				if response, err := plainClient.Do(request); err == nil {
					_ = response.Body.Close()
				}
			}()
			testenv.WaitUntil(fixture.t, "the request arrives", func() bool { return len(fixture.provider.Exchanges()) == 2 })
			cancel()
			check.Equal(fixture.t, "provider detected the disconnect", fixture.provider.Wait()[1].ClientDisconnected, true)
		}, "pruned"},
	} {
		t.Run(name, func(t *testing.T) {
			fixture := newProxyFixture(t, wire.Config{})
			fixture.postAndExpect("no-clock", messagesPath, buildToolLoop(6, ""))
			fixture.advanceClock(4 * time.Minute)
			testCase.injectFault(fixture)
			fixture.advanceClock(2 * time.Minute)
			fixture.setReply(fakeprovider.Reply{})
			actual := fixture.postAndExpect(testCase.reason, messagesPath, buildToolLoop(8, ""))
			check.Equal(t, "the provider's cache was warm", actual.upstream.Usage.CacheReadTokens > 0, testCase.reason == "warm")
		})
	}
}

func TestOutcome_IsAppliedBeforeNextRequest(t *testing.T) {
	fixture := newProxyFixture(t, wire.Config{})
	blockedGate := make(chan struct{})
	fixture.setReply(fakeprovider.Reply{LastChunkGate: blockedGate})
	pendingResponse := fixture.sendRequest(messagesPath, strings.NewReader(buildToolLoop(7, streamMember)), "Accept-Encoding", "gzip")
	defer pendingResponse.Body.Close()
	_, err := pendingResponse.Body.Read(make([]byte, 1))
	check.NoError(t, err)
	fixture.setReply(fakeprovider.Reply{})
	for range 20 {
		fixture.advanceClock(4 * time.Minute)
		fixture.postAndExpect("warm", messagesPath, buildToolLoop(7, streamMember))
	}
}
