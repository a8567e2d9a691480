package simulate

import (
	"fmt"
	"math"
	"strings"
	"testing"
	"time"

	"github.com/secateur/secateur/internal/agentlog"
)

const (
	// sonnetModel has a context window of 200,000 tokens.
	sonnetModel = "claude-sonnet-4-5"
	// dollarsPerToken is the price of an uncached input token on sonnetModel.
	dollarsPerToken = 3e-6
)

// sessionBuilder builds a recorded session in which every request after the first adds one tool result.
type sessionBuilder struct {
	agentlog.Session
	timestampMs  int64
	messageCount int
	promptTokens int
	model        string
}

func newSessionBuilder(initialTokens int) *sessionBuilder {
	builder := &sessionBuilder{timestampMs: 1_800_000_000_000, promptTokens: initialTokens, model: sonnetModel}
	builder.Name, builder.Format = "recording", "openclaw"
	builder.addRequest(0, `{"role":"user","content":"Go."}`)
	return builder
}

func (b *sessionBuilder) addRequest(delay time.Duration, messages ...string) *agentlog.Request {
	b.timestampMs += delay.Milliseconds()
	request := agentlog.Request{StartedAtMs: b.timestampMs, PrefixLength: b.messageCount, Model: b.model, Usage: agentlog.Usage{PromptTokens: b.promptTokens}}
	for _, message := range messages {
		request.NewMessages = append(request.NewMessages, []byte(message))
	}
	if len(b.Requests) > 0 && len(messages) > 0 {
		b.Requests[len(b.Requests)-1].Reply = request.NewMessages[:1]
	}
	b.messageCount += len(messages)
	b.Requests = append(b.Requests, request)
	return &b.Requests[len(b.Requests)-1]
}

func (b *sessionBuilder) addRead(delay time.Duration, resultTokens int) *agentlog.Request {
	id := len(b.Requests)
	b.promptTokens += resultTokens
	return b.addRequest(delay,
		fmt.Sprintf(`{"role":"assistant","content":[{"type":"toolCall","id":"c%d","name":"read","arguments":{}}]}`, id),
		fmt.Sprintf(`{"role":"toolResult","toolCallId":"c%d","toolName":"read","content":[{"type":"text","text":"%04d%s"}]}`,
			id, id, strings.Repeat("x", resultTokens*29/10-6)))
}

func (b *sessionBuilder) addReads(count, resultTokens int) *sessionBuilder {
	for range count {
		b.addRead(10*time.Second, resultTokens)
	}
	return b
}

func (b *sessionBuilder) replay(t *testing.T, options Options) Session {
	t.Helper()
	options.IncludePoints = true
	session, err := Replay(t.Context(), &b.Session, &options)
	if err != nil {
		t.Fatal(err)
	}
	return session
}

func checkNear(t *testing.T, label string, actual, expected, tolerance float64) {
	t.Helper()
	if !(math.Abs(actual-expected) <= tolerance*math.Abs(expected)+1e-12) {
		t.Errorf("%s = %v, expected %v", label, actual, expected)
	}
}

func checkNote(t *testing.T, session Session, substring string) {
	t.Helper()
	if !strings.Contains(strings.Join(session.Notes, "\n"), substring) {
		t.Errorf("expected a note containing %q, got %q", substring, session.Notes)
	}
}
