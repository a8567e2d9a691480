package textfmt

import (
	"strings"
	"testing"
)

func TestEscapeLine_ControlCharactersAreEscaped(t *testing.T) {
	const text = "é漢\t\x1b]0;\a\u009b\u202e\xff\r\n"
	if actual, expected := EscapeLine(text), `é漢\u0009\u001b]0;\u0007\u009b\u202e�\u000d\u000a`; actual != expected {
		t.Errorf("EscapeLine = %s, expected %s", actual, expected)
	}
	if actual, expected := EscapeLines(text), "é漢\t"+`\u001b]0;\u0007\u009b\u202e�`+"\n"; actual != expected {
		t.Errorf("EscapeLines = %q, expected %q", actual, expected)
	}
	var output strings.Builder
	if err := WriteData(&output, []byte(text)); err != nil || output.String() != text {
		t.Errorf("WriteData to a pipe wrote %q with error %v, expected the exact bytes", output.String(), err)
	}
}
