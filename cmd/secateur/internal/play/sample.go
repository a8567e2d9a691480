package play

import (
	"time"

	"github.com/secateur/secateur/internal/agentlog"
	"github.com/secateur/secateur/internal/synthetic"
	"github.com/secateur/secateur/internal/wire"
)

// GenerateSample returns a synthetic session of three tasks separated by idle periods. With the default window of
// 200,000 tokens, the first idle period triggers a soft trim and the second a hard clear.
func GenerateSample() agentlog.Session {
	session := agentlog.Session{Name: "the built-in sample", Format: string(wire.FormatOpenClaw)}
	generator, timestampMs := synthetic.New(1), int64(synthetic.StartTimeMs)
	addRequest := func(delay time.Duration, messages ...[]byte) {
		timestampMs += delay.Milliseconds()
		session.Requests = append(session.Requests, agentlog.Request{StartedAtMs: timestampMs, PrefixLength: countMessages(&session), NewMessages: messages})
	}
	var reply [][]byte
	for _, task := range []struct {
		pause                  time.Duration
		callCount, resultBytes int
	}{
		{0, 20, 15_000},
		{12 * time.Minute, 110, 3_500},
		{40 * time.Minute, 5, 2_000},
	} {
		addRequest(task.pause, append(reply, generator.GenerateUserMessage(120))...)
		for range task.callCount {
			addRequest(10*time.Second, generator.GenerateToolCall(task.resultBytes)...)
		}
		reply = [][]byte{generator.GenerateAssistantMessage(400)}
	}
	return session
}

func countMessages(session *agentlog.Session) int {
	if len(session.Requests) == 0 {
		return 0
	}
	lastRequest := session.Requests[len(session.Requests)-1]
	return lastRequest.PrefixLength + len(lastRequest.NewMessages)
}
