// Package textfmt formats text for display: it escapes terminal control characters, and formats durations, counts and
// money.
package textfmt

import (
	"fmt"
	"io"
	"os"
	"strings"
	"unicode"

	"github.com/mattn/go-isatty"
)

// EscapeLine makes untrusted text safe for one terminal line. Control, line separator and bidirectional characters
// become \uXXXX escapes.
func EscapeLine(text string) string { return escapeControls(text, "") }

// EscapeLines is like EscapeLine, but preserves newlines and tabs.
func EscapeLines(text string) string {
	return escapeControls(strings.ReplaceAll(text, "\r\n", "\n"), "\n\t")
}

func escapeControls(text, allowedControls string) string {
	var escaped strings.Builder
	for _, r := range text {
		if unicode.In(r, unicode.Cc, unicode.Zl, unicode.Zp, unicode.Bidi_Control) && !strings.ContainsRune(allowedControls, r) {
			fmt.Fprintf(&escaped, `\u%04x`, r)
		} else {
			escaped.WriteRune(r)
		}
	}
	return escaped.String()
}

// WriteData writes data unchanged to a file or pipe, and escapes it with EscapeLines if w is a terminal.
func WriteData(w io.Writer, data []byte) error {
	if IsTerminal(w) {
		data = []byte(EscapeLines(string(data)))
	}
	_, err := w.Write(data)
	return err
}

// IsTerminal reports whether w is a terminal.
func IsTerminal(w io.Writer) bool {
	file, ok := w.(*os.File)
	return ok && (isatty.IsTerminal(file.Fd()) || isatty.IsCygwinTerminal(file.Fd()))
}
