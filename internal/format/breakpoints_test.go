package format_test

import (
	"bytes"
	"encoding/json"
	"strings"
	"testing"

	"github.com/secateur/secateur/internal/format"
	"github.com/secateur/secateur/internal/testkit/check"
)

var expandBreakpoints = strings.NewReplacer("MARK", `"cache_control":{"type":"ephemeral"}`).Replace

func TestRestoreBreakpoints_ReinsertsIntoEditedMessage(t *testing.T) {
	for _, testCase := range []struct{ input, strippedMessage, editedMessage, expected string }{
		{
			`{"content":[{"content":"long" , MARK ,"id":1},{ MARK, "text":"b"}]}`, `{"content":[{"content":"long" ,"id":1},{ "text":"b"}]}`,
			`{"content":[{"content":"l" ,"id":1},{ "text":"b"}]}`, `{"content":[{"content":"l" , MARK ,"id":1},{ MARK, "text":"b"}]}`,
		},
		{
			`{"content":[{"content":[{"a":1,MARK},{"a":2,"b":3,MARK}]}]}`, `{"content":[{"content":[{"a":1},{"a":2,"b":3}]}]}`,
			`{"content":[{"content":[{"text":"x"}]}]}`, `{"content":[{"content":[{"text":"x",MARK}]}]}`,
		},
		{
			`{"content":[{"a":1,MARK},{"a":2,"cache_control":null}]}`, `{"content":[{"a":1},{"a":2,"cache_control":null}]}`,
			`{"content":[{"text":"x","cache_control":null}]}`, `{"content":[{"text":"x",MARK}]}`,
		},
		{`{"content":[{"input":{"a":1,MARK}},{MARK}]}`, `{"content":[{"input":{"a":1,MARK}},{MARK}]}`, `{}`, `{}`},
	} {
		strippedMessage, breakpoints := format.ExtractBreakpoints([]byte(expandBreakpoints(testCase.input)))
		check.Equal(t, "message after ExtractBreakpoints", string(strippedMessage), expandBreakpoints(testCase.strippedMessage))
		check.Equal(t, "message after RestoreBreakpoints", string(format.RestoreBreakpoints([]byte(testCase.editedMessage), breakpoints)), expandBreakpoints(testCase.expected))
	}
}

func FuzzBreakpoints(f *testing.F) {
	f.Add([]byte(expandBreakpoints(`{MARK,"content":[{"content":[{"a":1,MARK}],MARK},{"output":[{ MARK , "b":2}]}]}`)))
	f.Fuzz(func(t *testing.T, message []byte) {
		if !json.Valid(message) {
			return
		}
		strippedMessage, breakpoints := format.ExtractBreakpoints(message)
		restoredMessage := format.RestoreBreakpoints(strippedMessage, breakpoints)
		_, remainingBreakpoints := format.ExtractBreakpoints(strippedMessage) // an object may have duplicate breakpoint keys
		mustRoundTrip := len(remainingBreakpoints) == 0 && !bytes.Contains(strippedMessage, []byte("cache_")) && !bytes.Contains(strippedMessage, []byte(`\u`))
		if !json.Valid(strippedMessage) || !json.Valid(restoredMessage) || mustRoundTrip && !bytes.Equal(restoredMessage, message) {
			t.Errorf("ExtractBreakpoints(%s) = %s and RestoreBreakpoints = %s, expected valid JSON and the original message", message, strippedMessage, restoredMessage)
		}
	})
}
