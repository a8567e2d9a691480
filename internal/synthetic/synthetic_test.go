package synthetic_test

import (
	"bytes"
	"encoding/json"
	"testing"

	"github.com/secateur/secateur/internal/synthetic"
)

func TestGenerateSession_MatchesSizeAndIsDeterministic(t *testing.T) {
	const sizeBytes = 300_000
	generateBytes := func(seed uint64) []byte { return bytes.Join(synthetic.GenerateSession(seed, sizeBytes), nil) }
	if actual := len(generateBytes(1)); actual < sizeBytes || actual > sizeBytes+30_000 {
		t.Errorf("GenerateSession returned %d bytes, expected slightly more than %d", actual, sizeBytes)
	}
	if !bytes.Equal(generateBytes(1), generateBytes(1)) || bytes.Equal(generateBytes(1), generateBytes(2)) {
		t.Error("GenerateSession: expected equal output for equal seeds and different output for different seeds")
	}
}

func TestGenerator_EachResultMatchesPrecedingCall(t *testing.T) {
	generator := synthetic.New(1)
	history := append(generator.GenerateHistory(300_000), generator.GenerateTurn()...)
	history = append(history, generator.GenerateScreenshot(10_000)...)
	pendingCallID, seenCallIDs := "", map[string]bool{"": true}
	for i, messageJSON := range history {
		var message struct {
			Role, ToolCallID string
			Content          []struct{ ID string }
		}
		if err := json.Unmarshal(messageJSON, &message); err != nil {
			t.Fatalf("decode message %d: %v", i, err)
		}
		if message.ToolCallID != pendingCallID || message.Role == "toolResult" && seenCallIDs[pendingCallID] {
			t.Fatalf("message %d has toolCallId %q, expected the pending call ID %q, used only once", i, message.ToolCallID, pendingCallID)
		}
		seenCallIDs[pendingCallID], pendingCallID = true, message.Content[len(message.Content)-1].ID
	}
	if len(seenCallIDs) < 30 {
		t.Errorf("call count = %d, expected at least 29", len(seenCallIDs)-1)
	}
}
