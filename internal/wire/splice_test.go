package wire

import (
	"strings"
	"testing"
)

func TestApplyEdits_DoesNotModifyHistory(t *testing.T) {
	history := [][]byte{[]byte(`{}`), []byte(`{"text":"a long result"}`)}
	view, err := ApplyEdits(history, []Edit{{Index: 1, Size: 24, Parts: []Part{{To: 9}, {Text: "…", From: 16, To: 24}}}})
	if err != nil || string(view[0]) != `{}` || string(view[1]) != `{"text":"…result"}` {
		t.Fatalf("ApplyEdits() = %s, %v; expected only message 1 to be trimmed", view, err)
	}
	if string(history[1]) != `{"text":"a long result"}` {
		t.Fatalf("history after ApplyEdits = %s, expected no change", history)
	}
}

func TestApplyEdits_InvalidEditIsRejected(t *testing.T) {
	const messageBytes = 1 << 20
	oversizedParts := make([]Part, 100)
	for i := range oversizedParts {
		oversizedParts[i].To = messageBytes
	}
	for expected, edit := range map[string]Edit{
		"history of 1":               {Index: 1, Size: messageBytes},
		"message -1":                 {Index: -1, Size: messageBytes},
		"is for 3 bytes":             {Size: 3, Parts: []Part{{To: 1}}},
		"bytes -1 to 1":              {Size: messageBytes, Parts: []Part{{From: -1, To: 1}}},
		"bytes 2 to 1":               {Size: messageBytes, Parts: []Part{{From: 2, To: 1}}},
		"bytes 0 to 1048577":         {Size: messageBytes, Parts: []Part{{To: messageBytes + 1}}},
		"result has 0 bytes":         {Size: messageBytes},
		"result has 104857600 bytes": {Size: messageBytes, Parts: oversizedParts},
	} {
		if _, err := ApplyEdits([][]byte{make([]byte, messageBytes)}, []Edit{edit}); err == nil || !strings.Contains(err.Error(), expected) {
			t.Errorf("ApplyEdits() error = %v, expected it to contain %q", err, expected)
		}
	}
}

func FuzzApply(f *testing.F) {
	f.Add("0123456789", "x", 0, 3, 7, 10)
	f.Add("01", "", -1, 5, 1<<30, 0)
	f.Fuzz(func(t *testing.T, message, text string, firstFrom, firstTo, secondFrom, secondTo int) {
		actual, err := Edit{Size: len(message), Parts: []Part{{From: firstFrom, To: firstTo}, {Text: text, From: secondFrom, To: secondTo}}}.Apply([]byte(message))
		expected := ""
		if 0 <= min(firstFrom, secondFrom) && firstFrom <= firstTo && secondFrom <= secondTo && max(firstTo, secondTo) <= len(message) {
			expected = message[firstFrom:firstTo] + text + message[secondFrom:secondTo]
		}
		if string(actual) != expected || (err == nil) != (expected != "") {
			t.Fatalf("Apply() = %q, %v; expected %q", actual, err, expected)
		}
	})
}
