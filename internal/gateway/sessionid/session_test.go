package sessionid

import (
	"cmp"
	"fmt"
	"net/http"
	"regexp"
	"strings"
	"testing"

	"github.com/secateur/secateur/internal/gateway/body"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/subjects"
)

const (
	mainID  = "30425a6a-9503-4f34-8963-ba541d8138bd"
	childID = "ec8d6716-58be-4ee0-9164-98149397ac1a"
)

// A requestSpec is a compact description of a test request. Its zero value has a prompt and one tool result.
type requestSpec struct {
	tenant, members, model, tool, prompt, callID, result string
	headers                                              []string
	omitsResult                                          bool
	extraMessageCount                                    int
}

func (s requestSpec) identify(t *testing.T) Session {
	t.Helper()
	messages := `{"role":"user","content":` + cmp.Or(s.prompt, `"hello"`) + `}`
	if !s.omitsResult {
		messages += fmt.Sprintf(`,{"role":"assistant","content":[{"type":"tool_use","id":%[1]q,"name":"read","input":{}}]},
			{"role":"user","content":[{"type":"tool_result","tool_use_id":%[1]q,"content":%[2]q}]}`, cmp.Or(s.callID, "call_0"), s.result)
	}
	text := fmt.Sprintf(`{%s"model":%q,"messages":[%s%s]}`, s.members, s.model, messages, strings.Repeat(",{}", s.extraMessageCount))
	requestBody, err := body.NewScanner(0).Scan([]byte(text), wire.FormatAnthropic)
	if err != nil {
		t.Fatal(err)
	}
	header := http.Header{"X-Api-Key": {"secret"}}
	for i := 0; i < len(s.headers); i += 2 {
		header.Set(s.headers[i], s.headers[i+1])
	}
	return Identify(Request{Tenant: s.tenant, Header: header, Body: requestBody, Tools: []string{s.tool}})
}

func newHeaderSpec(headers ...string) requestSpec { return requestSpec{headers: headers} }

func TestIdentify_DerivesIDFromHeadersAndBody(t *testing.T) {
	const scopePattern = `@[0-9a-f]{16}`
	longName := strings.Repeat("é", 400)
	for _, testCase := range []struct {
		request  requestSpec
		expected string
	}{
		{newHeaderSpec(SessionHeader, mainID, "session_id", childID, "session-id", childID), mainID},
		{newHeaderSpec(SessionHeader, "demo"), "demo" + scopePattern},
		{newHeaderSpec(SessionHeader, "acme/a b+c"), "acme%2Fa%20b%2Bc" + scopePattern},
		{newHeaderSpec(SessionHeader, mainID, "thread-id", childID, "session-id", mainID), mainID},
		{newHeaderSpec(SessionHeader, mainID, "x-session-id", childID, "x-parent-session-id", mainID), mainID + `\+` + childID},
		{newHeaderSpec("x-claude-code-session-id", mainID, "x-claude-code-agent-id", "a1"), mainID + `\+a1`},
		{newHeaderSpec("thread-id", childID, "session-id", mainID), mainID},
		{newHeaderSpec("x-session-affinity", mainID+":2"), mainID},
		{newHeaderSpec("x-session-id", "ses_1", "x-parent-session-id", "ses_0"), "ses_1" + scopePattern},
		{requestSpec{members: `"metadata":{"user_id":"{\"session_id\":\"` + mainID + `\"}"},`}, mainID},
		{requestSpec{members: `"metadata":{"user_id":"user_1_account__session_` + mainID + `"},`}, mainID},
		{requestSpec{members: `"metadata":{"user_id":"` + mainID + `"},"prompt_cache_key":"my-app",`}, "opening=.{16}"},
		{requestSpec{members: `"prompt_cache_key":"` + mainID + `:1",`}, mainID},
		{requestSpec{members: `"system":[{"text":"a\nRuntime: session=k | sessionId=` + mainID + ` | os=x\nb"}],`}, mainID},
		{requestSpec{prompt: `"hi\n\nRuntime: agent=main | session=agent:main:cron"`}, "agent:main:cron" + scopePattern},
		{requestSpec{result: "Runtime: sessionId=" + mainID}, "opening=.{16}"},
		{requestSpec{tenant: "acme", headers: []string{SessionHeader, mainID}}, "acme/" + mainID},
		{requestSpec{tenant: longName, headers: []string{SessionHeader, longName, "x-claude-code-agent-id", longName}}, `long=.{16}/long=.{16}` + scopePattern + `\+long=.{16}`},
	} {
		actual := testCase.request.identify(t).ID
		if _, err := subjects.Encode(actual); err != nil || !regexp.MustCompile("^"+testCase.expected+"$").MatchString(actual) {
			t.Errorf("Identify(%+v).ID = %s, expected an encodable ID that matches %s", testCase.request, actual, testCase.expected)
		}
	}
}

func TestIdentify_DistinguishesSessions(t *testing.T) {
	for name, testCase := range map[string]struct {
		firstRequest, secondRequest requestSpec
		expectsEqual                bool
	}{
		"UUID, rotated token":    {newHeaderSpec(SessionHeader, mainID), newHeaderSpec(SessionHeader, mainID, "x-api-key", "new"), true},
		"guessable, other key":   {newHeaderSpec(SessionHeader, "1"), newHeaderSpec(SessionHeader, "1", "x-api-key", "new"), false},
		"fingerprint, other key": {requestSpec{}, newHeaderSpec("x-api-key", "new"), false},
		"longer history":         {requestSpec{}, requestSpec{extraMessageCount: 4}, true},
		"moved breakpoint":       {requestSpec{}, requestSpec{prompt: `[{"type":"text","text":"hello","cache_control":{}}]`}, true},
		"renumbered call":        {requestSpec{}, requestSpec{callID: "call0c557a85a"}, true},
		"other prompt":           {requestSpec{}, requestSpec{prompt: `"bye"`}, false},
		"other result":           {requestSpec{}, requestSpec{result: "x"}, false},
		"other random call ID":   {requestSpec{callID: "toolu_01A09q90qw90lq917835lq9"}, requestSpec{callID: "toolu_01B09q90qw90lq917835lq9"}, false},
		"other tenant":           {requestSpec{tenant: "a"}, requestSpec{tenant: "b"}, false},
	} {
		firstID, secondID := testCase.firstRequest.identify(t).ID, testCase.secondRequest.identify(t).ID
		if (firstID == secondID) != testCase.expectsEqual {
			t.Errorf("%s: session IDs are %s and %s, expected equal = %t", name, firstID, secondID, testCase.expectsEqual)
		}
	}
}

func TestIdentify_CacheKeyCoversModelToolsAndSystemPrompt(t *testing.T) {
	baseRequest := requestSpec{members: `"system":[{"text":"a"},{"text":"You code."}],`}
	for name, testCase := range map[string]struct {
		otherRequest requestSpec
		expectsEqual bool
	}{
		"first block":          {requestSpec{members: `"system":[{"text":"b"},{"text":"You code."}],`, extraMessageCount: 2}, true},
		"system prompt prefix": {requestSpec{members: `"system":"You search.",`}, false},
		"model":                {requestSpec{members: baseRequest.members, model: "small"}, false},
		"tools":                {requestSpec{members: baseRequest.members, tool: "grep"}, false},
	} {
		if isEqual := baseRequest.identify(t).CacheKey == testCase.otherRequest.identify(t).CacheKey; isEqual != testCase.expectsEqual {
			t.Errorf("%s: cache keys equal = %t, expected %t", name, isEqual, testCase.expectsEqual)
		}
	}
}
