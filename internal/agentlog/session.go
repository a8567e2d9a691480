// Package agentlog parses recorded agent logs into the sequence of model requests that the agent made. Find locates log
// files; Read and Decode parse a log into Session values, each a list of Request values with their Usage.
//
// The package reads the logs, databases and exports of the agents that the Source constants name, and plain message
// histories. Input may be uncompressed, gzip or zstd. The log format is detected from the content.
package agentlog

import (
	"iter"
	"time"
)

// Values of Session.Source.
const (
	SourcePi              = "pi"
	SourceOpenClaw        = "openclaw"
	SourceOpenClawSQLite  = "openclaw-sqlite"
	SourceOpenClawExport  = "openclaw-export"
	SourceClaudeCode      = "claude-code"
	SourceCodex           = "codex"
	SourceOpencode        = "opencode"
	SourceGeminiCLI       = "gemini-cli"
	SourceQwenCode        = "qwen-code"
	SourceOpenAIChat      = "openai-chat"
	SourceOpenAIResponses = "openai-responses"
	SourceAnthropic       = "anthropic"
)

const (
	formatOpenClaw  = "openclaw"
	formatAnthropic = "anthropic"
	formatGemini    = "gemini"
	formatConverse  = "bedrock-converse"
	formatChat      = "openai-chat"
	formatResponses = "openai-responses"
)

// DefaultRequestInterval is the time assumed between two requests when the log has no timestamp for the second.
const DefaultRequestInterval = 30 * time.Second

// Session is one conversation with a model.
type Session struct {
	// Name is the log's name, followed by "#" and an id if the log contains several sessions.
	Name string
	// Parent is the Name of the parent session if this session is a sub-agent's.
	Parent string
	// Source is the log format, one of the Source constants.
	Source string
	// Format is the wire format of the messages.
	Format string
	// Requests are in log order and include the requests on abandoned branches.
	Requests []Request
	// Notes lists the assumptions that the parser made and the input that it skipped.
	Notes []string
}

// Histories yields each request with its full history, which the caller must not modify.
func (s *Session) Histories() iter.Seq2[*Request, [][]byte] {
	return func(yield func(*Request, [][]byte) bool) {
		histories := make([][][]byte, len(s.Requests))
		for i := range s.Requests {
			request := &s.Requests[i]
			var prefix [][]byte
			if request.PrefixLength > 0 {
				prefix = histories[i-1-request.SkippedRequestCount][:request.PrefixLength]
			}
			if isCapacityInUse := len(prefix) < cap(prefix) && prefix[:len(prefix)+1][len(prefix)] != nil; isCapacityInUse {
				prefix = prefix[:len(prefix):len(prefix)] // another history extends prefix, so make append copy
			}
			if histories[i] = append(prefix, request.NewMessages...); !yield(request, histories[i]) {
				return
			}
		}
	}
}

// Request is one call to the model, delta-encoded: its history is the first PrefixLength messages of an earlier base
// request's history, followed by NewMessages.
type Request struct {
	// StartedAtMs is the start time in Unix ms. It never decreases within a session.
	StartedAtMs  int64
	PrefixLength int
	// SkippedRequestCount is the number of requests between the base request and this request. Those requests are on
	// other branches.
	SkippedRequestCount int
	// NewMessages has one JSON text per message. Requests may share the texts, so callers must not modify them.
	NewMessages [][]byte
	// Reply contains the model's reply and any tool results that the log interleaves with its parts.
	Reply [][]byte
	// FollowsCompaction is set if a compaction or reset precedes the request.
	FollowsCompaction bool
	// HasFailed is set if the request ended in an error or abort and has no usage.
	HasFailed       bool
	Provider, Model string
	// ContextWindow is the context window in tokens, or 0 if the log does not record it.
	ContextWindow int
	// DeduplicationKey identifies the request across logs, because the log of a resumed or forked session repeats requests.
	// It is 0 if the request cannot be identified.
	DeduplicationKey uint64
	// Usage is zero if the log records no usage.
	Usage Usage
}

// Usage is the token usage that the provider reported for one request.
type Usage struct {
	// PromptTokens is the size of the full prompt, including cache reads and writes.
	PromptTokens                      int
	CacheReadTokens, CacheWriteTokens int
	// CacheWrite1hTokens is the part of CacheWriteTokens with a TTL of one hour.
	CacheWrite1hTokens int
	OutputTokens       int
	// InputCost is the cost that the log records for the full prompt.
	InputCost float64
}
