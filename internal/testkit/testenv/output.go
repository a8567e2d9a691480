package testenv

import (
	"bytes"
	"compress/gzip"
	"encoding/json"
	"io"
	"strings"
	"testing"
)

// RunSecateur runs the secateur command with args and returns its standard output. It fails the test if the exit code
// is not 0.
func RunSecateur(t testing.TB, args ...string) string {
	t.Helper()
	stdout, stderr, exitCode := Run(t, "secateur", args...)
	if exitCode != 0 {
		t.Fatalf("secateur %q: exit code %d, expected 0\n%s", args, exitCode, stderr)
	}
	return stdout
}

// DecodeJSONLines decodes JSON Lines.
func DecodeJSONLines[T any](t testing.TB, text string) []T {
	t.Helper()
	var values []T
	for line := range strings.Lines(text) {
		var value T
		if err := json.Unmarshal([]byte(line), &value); err != nil {
			t.Fatalf("decode JSON line: %v: %.200s", err, line)
		}
		values = append(values, value)
	}
	return values
}

// CompressGzip compresses text.
func CompressGzip(text string) string {
	var buffer bytes.Buffer // Writes to a bytes.Buffer cannot fail, so the errors below are ignored.
	writer := gzip.NewWriter(&buffer)
	_, _ = io.WriteString(writer, text)
	_ = writer.Close()
	return buffer.String()
}
