package wire

import (
	"os"
	"reflect"
	"regexp"
	"slices"
	"testing"
)

func readProtocolDoc(t *testing.T) []byte {
	t.Helper()
	document, err := os.ReadFile("../../docs/protocol.md")
	if err != nil {
		t.Fatal(err)
	}
	return document
}

func TestProtocolDoc_MentionsEveryField(t *testing.T) {
	document := readProtocolDoc(t)
	for _, object := range []any{
		Request{}, Base{}, Fragment{}, Route{}, CallerEdits{}, Outcome{}, Usage{}, ServerCleared{},
		Answer{}, Edit{}, Part{}, Payback{}, Event{}, EventResult{}, ErrorReply{}, Error{}, StoredHistory{},
		RecallRequest{}, RecallReply{}, File{}, GatewayDefaults{}, SettingsChange{},
		BranchRequest{}, Overflow{}, BranchAnswer{}, BranchOutcome{}, BreakpointPlan{}, ServerClearing{},
	} {
		for _, key := range ListKeys(reflect.TypeOf(object)) {
			if !regexp.MustCompile("[`\"](\\w+\\.)?" + key + "(\\.\\w+)?[`\"]").Match(document) {
				t.Errorf("docs/protocol.md does not mention the key %s of %T", key, object)
			}
		}
	}
}

func TestProtocolDoc_EditExampleMatchesApply(t *testing.T) {
	example := regexp.MustCompile(`message +(\{.*\})\r?\nedit +(\{.*\})\r?\nresult +(\{.*\})`).FindSubmatch(readProtocolDoc(t))
	if example == nil {
		t.Fatal("docs/protocol.md has no edit example with message, edit and result lines")
	}
	var edit Edit
	if err := JSON.Unmarshal(example[2], &edit); err != nil {
		t.Fatal(err)
	}
	if actual, err := edit.Apply(example[1]); err != nil || !slices.Equal(actual, example[3]) {
		t.Errorf("Apply() = %s, %v; expected %s", actual, err, example[3])
	}
}
