package wire

import (
	"bytes"
	"encoding/json"
	"reflect"
	"strings"
	"testing"

	"github.com/vmihailenco/msgpack/v5"
)

func newSampleRequest() Request {
	return Request{
		ID: "r7", TimestampMs: 1_800_000_000_000, Format: FormatAnthropic,
		Messages:      Messages{[]byte(`{"role":"user","content":"é"}`), []byte(`{}`)},
		Route:         &Route{Provider: "anthropic", SupportsPromptCacheKey: new(false)},
		ContextWindow: new(int64(0)),
		Config:        &Config{TTL: "5m", SoftTrimRatio: new(0.0), Tools: &ToolPolicy{Allow: []string{}, Deny: []string{"exec"}}},
		Base:          &Base{Count: 3, Digest: Digest(7).String()},
		Fragment:      &Fragment{Size: 9, Data: []byte{0, 255}},
		Revision:      new(uint64(0)),
		Version:       new(uint64(0)),
		Outcome:       &Outcome{Success: new(false), Usage: &Usage{PromptTokens: MaxSafeInteger}},
	}
}

func mustMarshal(t testing.TB, encoding Encoding, value any) []byte {
	t.Helper()
	data, err := encoding.Marshal(value)
	if err != nil {
		t.Fatal(err)
	}
	return data
}

func TestEncoding_ExplicitZerosRoundTrip(t *testing.T) {
	for _, encoding := range []Encoding{JSON, Msgpack} {
		var actual Request
		if err := encoding.Unmarshal(mustMarshal(t, encoding, new(newSampleRequest())), &actual); err != nil {
			t.Fatal(err)
		}
		if expected := newSampleRequest(); !reflect.DeepEqual(actual, expected) {
			t.Errorf("round trip (msgpack=%v):\n  actual %+v\nexpected %+v", encoding, actual, expected)
		}
	}
}

func TestToolPolicy_NilAndEmptyListsRoundTrip(t *testing.T) {
	for _, encoding := range []Encoding{JSON, Msgpack} {
		var actual ToolPolicy
		if err := encoding.Unmarshal(mustMarshal(t, encoding, &ToolPolicy{Deny: []string{}}), &actual); err != nil || actual.Allow != nil || actual.Deny == nil {
			t.Errorf("round trip (msgpack=%v) = %#v, %v; expected nil Allow and non-nil Deny", encoding, actual, err)
		}
	}
}

func TestMessages_JSONPreservesEveryByte(t *testing.T) {
	const irregularJSON = "{ \"a\" : \"\\ud83d <\\u00e9\\/ \xff\",\n\"a\":1.0e3 }"
	var request Request
	if err := JSON.Unmarshal([]byte(`{"unknown":[1],"messages":[ `+irregularJSON+` , {} ]}`), &request); err != nil {
		t.Fatal(err)
	}
	if len(request.Messages) != 2 || string(request.Messages[0]) != irregularJSON {
		t.Fatalf("decoded messages = %q, expected 2 messages starting with %q", request.Messages, irregularJSON)
	}
	body, err := JSON.MarshalAnswer(Answer{Reason: ReasonWarm, Messages: request.Messages})
	if err != nil || !bytes.HasSuffix(body, []byte(`"messages":[`+irregularJSON+`,{}]}`)) || !bytes.Contains(body, []byte(`"edits":[]`)) {
		t.Fatalf("MarshalAnswer() = %s, %v; expected verbatim messages and an empty edits array", body, err)
	}
}

func TestDuration_AcceptsAnyJSONValue(t *testing.T) {
	for value, expected := range map[string]Duration{`"1h"`: "1h", `5`: "5", `null`: "", `true`: "true", `"\ud83d"`: "\ufffd"} {
		var config Config
		if err := JSON.Unmarshal([]byte(`{"ttl":`+value+`}`), &config); err != nil || config.TTL != expected {
			t.Errorf("Unmarshal of ttl %s = %q, %v; expected %q", value, config.TTL, err, expected)
		}
	}
}

func TestUnmarshal_InvalidBodyErrorStatesCause(t *testing.T) {
	for _, testCase := range []struct {
		encoding       Encoding
		body, expected string
	}{
		{JSON, "", "empty"},
		{JSON, `{"messages":[{"a":`, "invalid JSON at byte 18"},
		{JSON, `hello`, "invalid JSON at byte 0"},
		{JSON, `{} {}`, "invalid JSON at byte 3"},
		{JSON, `[]`, "the top level must be an object"},
		{JSON, `{"messages":{}}`, "messages must be a list"},
		{JSON, `{"at":1.5}`, "at must be a whole number"},
		{JSON, `{"config":{"softTrimRatio":"secret"}}`, "config.softTrimRatio must be a number"},
		{JSON, `{"fragment":{"data":"!"}}`, "fragment.data must be a base64 string"},
		{JSON, `{"messages":` + strings.Repeat("[", 100_000), "depth"},
		{Msgpack, "", "empty"},
		{Msgpack, "\x81\xa8messages\xdd\xff\xff\xff\xff", "declares more bytes or elements than remain"},
		{Msgpack, "\x81\xa2id\xdb\xff\xff\xff\xff", "declares more bytes or elements than remain"},
		{Msgpack, "\xdf\xff\xff\xff\xff", "declares more bytes or elements than remain"},
		{Msgpack, "\x81\xa1x" + strings.Repeat("\x91", MaxNestingDepth) + "\x00", "256 levels"},
		{Msgpack, "\x80\x00", "1 trailing bytes follow"},
		{Msgpack, "\xc1", "unknown type code"},
	} {
		err := testCase.encoding.Unmarshal([]byte(testCase.body), new(Request))
		if err == nil || !strings.Contains(err.Error(), testCase.expected) || strings.Contains(err.Error(), "secret") {
			t.Errorf("Unmarshal(%.40q) = %v, expected an error that contains %q and no input text", testCase.body, err, testCase.expected)
		}
	}
}

func TestParseEncoding_FollowsContentType(t *testing.T) {
	for header, expected := range map[string]Encoding{"": JSON, "application/json": JSON, "Application/MsgPack ; v=5": Msgpack} {
		if ParseEncoding(header) != expected {
			t.Errorf("ParseEncoding(%q) = %v, expected %v", header, ParseEncoding(header), expected)
		}
	}
}

func FuzzValidateMsgpackMatchesDecoder(f *testing.F) {
	f.Add(mustMarshal(f, Msgpack, new(newSampleRequest())))
	for code := range 256 {
		for _, size := range []int{0, 1, 2, 3, 4, 5, 8, 9, 17} {
			f.Add(append([]byte{byte(code)}, make([]byte, size)...))
		}
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		err := validateMsgpack(data)
		if err != nil && len(data) > MaxNestingDepth {
			return
		}
		reader := bytes.NewReader(data)
		if isSingleValue := msgpack.NewDecoder(reader).Skip() == nil && reader.Len() == 0; isSingleValue != (err == nil) {
			t.Fatalf("input %x: decoder reads exactly one value = %v, but validateMsgpack() = %v", data, isSingleValue, err)
		}
	})
}

func FuzzDecodedBodiesEncodeAgain(f *testing.F) {
	answer := Answer{Edits: []Edit{{Index: 1, Size: 2, Parts: []Part{{Text: "a", To: 1}}}}, Payback: &Payback{ReadPrice: 0.1}}
	for _, encoding := range []Encoding{JSON, Msgpack} {
		f.Add(bool(encoding), mustMarshal(f, encoding, new(newSampleRequest())))
		f.Add(bool(encoding), mustMarshal(f, encoding, &answer))
	}
	f.Fuzz(func(t *testing.T, isMsgpack bool, data []byte) {
		encoding := Encoding(isMsgpack)
		var request Request
		if encoding.Unmarshal(data, &request) == nil {
			for _, message := range request.Messages {
				if !bytes.Contains(data, message) || encoding == JSON && !json.Valid(message) {
					t.Fatalf("decoded message %q is invalid or not a substring of the input %q", message, data)
				}
			}
		}
		for _, value := range []any{new(Request), new(Answer), new(Outcome), new(ErrorReply)} {
			if encoding.Unmarshal(data, value) != nil {
				continue
			}
			if err := Msgpack.Unmarshal(mustMarshal(t, Msgpack, value), value); err != nil {
				t.Fatalf("msgpack round trip of %T decoded from %q: %v", value, data, err)
			}
		}
	})
}
