package fakeprovider

import (
	"slices"
	"testing"

	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/testenv"
)

type capturedRequest struct {
	Path    API
	Headers map[string]string
	Body    string
	Status  int
}

func TestCaptures_AreAcceptedAndCached(t *testing.T) {
	// Each value lists the zero-based indexes of the requests in which the client rewrote its history.
	for name, expectedMissIndexes := range map[string][]int{
		"pi-anthropic":                  nil,
		"pi-chat":                       nil,
		"pi-responses":                  nil,
		"openclaw-anthropic":            {17, 19},
		"openclaw-chat":                 {7, 12, 13, 15},
		"openclaw-responses":            {12, 13},
		"openclaw-anthropic-compaction": {7, 10},
		// Each request rewrites only its last message, which has no breakpoint and is not cached.
		"openclaw-anthropic-all-tools": nil,
	} {
		t.Run(name, func(t *testing.T) {
			fixture := newProviderFixture(t)
			var previousUsage Usage
			var missIndexes []int
			for i, capture := range testenv.ReadGzipJSONLines[capturedRequest](t, testenv.FindTestdata(t, "captures/"+name+".jsonl.gz")) {
				fixture.setReply(Reply{Status: capture.Status})
				exchange := fixture.postRequest(capture.Path, capture.Body,
					"Anthropic-Beta", capture.Headers["anthropic-beta"], "Accept-Encoding", capture.Headers["accept-encoding"])
				check.Equal(t, "rejection", exchange.Rejection, "")
				check.Equal(t, "status", exchange.Status, capture.Status)
				if !exchange.HasTools || capture.Status != 200 {
					continue
				}
				cachedTokens := previousUsage.CacheReadTokens + previousUsage.CacheWriteTokens()
				if capture.Path != Messages {
					cachedTokens = previousUsage.PromptTokens() / openAICacheStepTokens * openAICacheStepTokens
				}
				if exchange.Usage.CacheReadTokens < cachedTokens {
					missIndexes = append(missIndexes, i)
				}
				previousUsage = exchange.Usage
			}
			if !slices.Equal(missIndexes, expectedMissIndexes) || previousUsage.CacheReadTokens == 0 {
				t.Errorf("cache miss indexes = %v, expected %v; last usage = %+v, expected a cache read", missIndexes, expectedMissIndexes, previousUsage)
			}
		})
	}
}
