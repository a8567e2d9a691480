package usage

import (
	"testing"

	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/wire"
)

const (
	iterationUsage = `{"input_tokens":12,"cache_read_input_tokens":170,"cache_creation_input_tokens":55,"iterations":[` +
		`{"type":"message","input_tokens":5,"cache_read_input_tokens":70,"cache_creation_input_tokens":25},` +
		`{"type":"advisor_message","input_tokens":900},` +
		`{"type":"message","input_tokens":7,"cache_read_input_tokens":100,"cache_creation_input_tokens":30},` +
		`{"type":"compaction","input_tokens":3}]}`
	iterationDeltaEvent = `data: {"type":"message_delta","usage":` + iterationUsage + "}\n\n"
)

var lastIterationUsage = &wire.Usage{PromptTokens: 137, CacheReadTokens: 100, CacheWriteTokens: 30}

func TestParser_UsesLastMessageIteration(t *testing.T) {
	for body, expected := range map[string]*wire.Usage{
		`{"type":"message","usage":` + iterationUsage + `}`:                                                   lastIterationUsage,
		startEvent + iterationDeltaEvent:                                                                      lastIterationUsage,
		`{"type":"message","usage":{"input_tokens":9,"iterations":null}}`:                                     {PromptTokens: 9},
		`{"type":"message","usage":{"input_tokens":9,"iterations":[{"type":"compaction","input_tokens":3}]}}`: {PromptTokens: 9},
	} {
		report, _ := parseResponse("", []byte(body), 7)
		check.Equal(t, body, report.Usage, expected)
	}
}

func TestParser_ReportsLongWritesOutputAndCompletion(t *testing.T) {
	const streamPrefix = `data: {"type":"message_start","message":{"usage":{"cache_creation_input_tokens":9,` +
		`"cache_creation":{"ephemeral_1h_input_tokens":4},"output_tokens":1}}}` + "\n\n" + `data: {"type":"message_delta","usage":{"output_tokens":7}}` + "\n\n"
	usageWithLongWrites := &wire.Usage{PromptTokens: 9, CacheWriteTokens: 9, LongWriteTokens: new(int64(4)), OutputTokens: 7}
	plainUsage := &wire.Usage{PromptTokens: 9, OutputTokens: 7}
	for body, expected := range map[string]Report{
		streamPrefix: {Usage: usageWithLongWrites},
		streamPrefix + `data: {"type":"error"}` + "\n\n":        {Usage: usageWithLongWrites},
		streamPrefix + `data: {"type":"message_stop"}` + "\n\n": {Usage: usageWithLongWrites, IsComplete: true},
		`{"usage":{"prompt_tokens":9,"completion_tokens":7}}`:   {Usage: plainUsage, IsComplete: true},
		`{"usage":{"input_tokens":9,"output_tokens":7},"cut`:    {Usage: plainUsage},
	} {
		actual, _ := parseResponse("", []byte(body), 7)
		check.Equal(t, body, Report{Usage: actual.Usage, IsComplete: actual.IsComplete}, expected)
	}
}
