package jsonspan

import (
	"bytes"
	"encoding/hex"
	"unicode/utf16"
	"unicode/utf8"
)

// EscapedText returns the undecoded text between a string's quotes, or nil if v is not a string.
func (v Value) EscapedText() []byte {
	if v.Kind() != String || v.To-v.From < 2 {
		return nil
	}
	return v.text[v.From+1 : v.To-1]
}

// Bytes returns the decoded string, or nil if v is not a string. The result may alias the source text. A lone surrogate
// decodes to U+FFFD.
func (v Value) Bytes() []byte {
	escapedText := v.EscapedText()
	if bytes.IndexByte(escapedText, '\\') < 0 {
		return escapedText
	}
	return AppendDecoded(make([]byte, 0, len(escapedText)), escapedText)
}

// Text returns the result of Bytes as a string.
func (v Value) Text() string { return string(v.Bytes()) }

// Is reports whether v is a string that decodes to text.
func (v Value) Is(text string) bool { return v.Kind() == String && string(v.Bytes()) == text }

// IsTrue reports whether v is the literal true.
func (v Value) IsTrue() bool { return v.Kind() == 't' }

// AppendDecoded decodes escapedText, the text between a string's quotes, and appends the result to dst.
func AppendDecoded(dst, escapedText []byte) []byte {
	for {
		escapeOffset := bytes.IndexByte(escapedText, '\\')
		if escapeOffset < 0 {
			return append(dst, escapedText...)
		}
		r, width := Unescape(escapedText[escapeOffset:])
		dst = utf8.AppendRune(append(dst, escapedText[:escapeOffset]...), r)
		escapedText = escapedText[escapeOffset+width:]
	}
}

// EncodedLen returns the length of the prefix of escapedText that decodes to decodedBytes bytes.
func EncodedLen(escapedText []byte, decodedBytes int) int {
	offset := 0
	for decodedBytes > 0 {
		escapeOffset := bytes.IndexByte(escapedText[offset:offset+decodedBytes], '\\')
		if escapeOffset < 0 {
			return offset + decodedBytes
		}
		r, width := Unescape(escapedText[offset+escapeOffset:])
		if utf16.IsSurrogate(r) {
			r = utf8.RuneError
		}
		offset += escapeOffset + width
		decodedBytes -= escapeOffset + utf8.RuneLen(r)
	}
	return offset
}

// Unescape decodes the escape sequence at the start of text, and returns the rune and the sequence's width in bytes. A
// surrogate pair is one sequence; a lone surrogate is returned unchanged.
func Unescape(text []byte) (r rune, width int) {
	if codeUnit, ok := parseUnicodeEscape(text); ok {
		if lowSurrogate, ok := parseUnicodeEscape(text[unicodeEscapeBytes:]); ok {
			if pairRune := utf16.DecodeRune(codeUnit, lowSurrogate); pairRune != utf8.RuneError {
				return pairRune, 2 * unicodeEscapeBytes
			}
		}
		return codeUnit, unicodeEscapeBytes
	}
	if len(text) < 2 {
		return '\\', 1
	}
	switch text[1] {
	case 'n':
		return '\n', 2
	case 't':
		return '\t', 2
	case 'r':
		return '\r', 2
	case 'b':
		return '\b', 2
	case 'f':
		return '\f', 2
	}
	return rune(text[1]), 2
}

const unicodeEscapeBytes = len(`\u0000`)

func parseUnicodeEscape(text []byte) (rune, bool) {
	if len(text) < unicodeEscapeBytes || text[0] != '\\' || text[1] != 'u' {
		return 0, false
	}
	var codeUnit [2]byte
	_, err := hex.Decode(codeUnit[:], text[2:unicodeEscapeBytes])
	return rune(codeUnit[0])<<8 | rune(codeUnit[1]), err == nil
}
