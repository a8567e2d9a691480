// Package jsonspan locates values in JSON text by byte offset, without decoding or copying the text. Splices need those
// offsets, and JSON libraries either hide them or decode every string that they scan. Value is the span of one JSON
// value, and Validate checks the syntax.
//
// The methods of Value assume valid JSON. On text that Validate rejects their results are unspecified, but they
// terminate and stay in bounds.
package jsonspan

import (
	"bytes"
	"encoding/json/jsontext"
	"errors"
	"fmt"
	"io"
	"iter"
)

// Value is the byte range [From, To) of a JSON text. The zero Value has the kind Absent.
type Value struct {
	text     []byte
	From, To int
}

// Kind is the first byte of a value: '{', '[', '"', 'n', 't', 'f', a digit or '-'.
type Kind = byte

// The named Kind values.
const (
	Absent Kind = 0
	Object Kind = '{'
	Array  Kind = '['
	String Kind = '"'
	Null   Kind = 'n'
)

// ErrTooDeep reports that the nesting depth exceeds the maxDepth argument of Validate.
var ErrTooDeep = errors.New("JSON nesting depth exceeds maxDepth")

// Validate checks that text is exactly one JSON value. Like JavaScript, it accepts lone surrogates and duplicate keys.
func Validate(text []byte, maxDepth int) error {
	if isValid(text, maxDepth) {
		return nil
	}
	return diagnoseSyntax(text, maxDepth)
}

func isValid(text []byte, maxDepth int) bool {
	endOffset := scanValue(text, SkipSpace(text, 0), maxDepth)
	return endOffset != invalidOffset && SkipSpace(text, endOffset) == len(text)
}

// diagnoseSyntax parses text with jsontext, which is slower than isValid but returns a descriptive error.
func diagnoseSyntax(text []byte, maxDepth int) error {
	decoder := jsontext.NewDecoder(bytes.NewBuffer(text), jsontext.AllowInvalidUTF8(true), jsontext.AllowDuplicateNames(true))
	for {
		if _, err := decoder.ReadToken(); err != nil {
			if syntaxErr, ok := errors.AsType[*jsontext.SyntacticError](err); ok {
				return fmt.Errorf("syntax error at byte %d: %w", syntaxErr.ByteOffset, syntaxErr.Err)
			}
			return io.ErrUnexpectedEOF
		}
		switch depth := decoder.StackDepth(); {
		case depth > maxDepth:
			return ErrTooDeep
		case depth == 0:
			if endOffset := SkipSpace(text, int(decoder.InputOffset())); endOffset < len(text) {
				return fmt.Errorf("syntax error at byte %d: trailing data after the top-level value", endOffset)
			}
			return nil
		}
	}
}

// ParseRoot returns the top-level value of text.
func ParseRoot(text []byte) Value {
	startOffset := SkipSpace(text, 0)
	return Value{text, startOffset, max(startOffset, len(bytes.TrimRight(text, " \t\r\n")))}
}

// ParseAt returns the value that starts at startOffset in text.
func ParseAt(text []byte, startOffset int) Value {
	return Value{text, startOffset, findValueEnd(text, startOffset)}
}

// Raw returns the value's undecoded JSON text.
func (v Value) Raw() []byte { return v.text[v.From:v.To] }

// Kind returns the first byte of v, or Absent if v is empty.
func (v Value) Kind() Kind {
	if v.From == v.To {
		return Absent
	}
	return v.text[v.From]
}

// Members yields the keys and values of an object. It yields nothing if v is not an object.
func (v Value) Members() iter.Seq2[Value, Value] {
	return func(yield func(Value, Value) bool) {
		if v.Kind() != Object {
			return
		}
		for offset := SkipSpace(v.text, v.From+1); offset < v.To && v.text[offset] == '"'; {
			key := ParseAt(v.text, offset)
			value := ParseAt(v.text, SkipSeparator(v.text, key.To))
			if !yield(key, value) {
				return
			}
			offset = SkipSeparator(v.text, value.To)
		}
	}
}

// Elements yields the elements of an array. It yields nothing if v is not an array.
func (v Value) Elements() iter.Seq[Value] {
	return func(yield func(Value) bool) {
		if v.Kind() != Array {
			return
		}
		for offset := SkipSpace(v.text, v.From+1); offset < v.To; {
			element := ParseAt(v.text, offset)
			if element.Kind() == Absent || !yield(element) {
				return
			}
			offset = SkipSeparator(v.text, element.To)
		}
	}
}

// Get returns the value of the named object member, or the zero Value. With duplicate keys, the last one takes
// precedence.
func (v Value) Get(name string) Value {
	var lastMatch Value
	for key, value := range v.Members() {
		if key.Is(name) {
			lastMatch = value
		}
	}
	return lastMatch
}

// SkipSpace returns the index of the first non-whitespace byte at or after offset.
func SkipSpace(text []byte, offset int) int {
	for offset < len(text) && (text[offset] == ' ' || text[offset] == '\n' || text[offset] == '\r' || text[offset] == '\t') {
		offset++
	}
	return offset
}

// SkipSeparator returns the offset after an optional comma or colon and the surrounding whitespace.
func SkipSeparator(text []byte, offset int) int {
	if offset = SkipSpace(text, offset); offset < len(text) && (text[offset] == ',' || text[offset] == ':') {
		return SkipSpace(text, offset+1)
	}
	return offset
}

func findValueEnd(text []byte, offset int) int {
	for depth := 0; offset < len(text); {
		switch text[offset] {
		case '"':
			if offset = findStringEnd(text, offset); depth == 0 {
				return offset
			}
			continue
		case '{', '[':
			depth++
		case '}', ']':
			if depth == 0 {
				return offset
			}
			if depth--; depth == 0 {
				return offset + 1
			}
		case ',', ' ', '\n', '\r', '\t':
			if depth == 0 {
				return offset
			}
		}
		offset++
	}
	return offset
}

func findStringEnd(text []byte, quoteOffset int) int {
	for offset := quoteOffset + 1; ; offset++ {
		skippedBytes := bytes.IndexByte(text[offset:], '"')
		if skippedBytes < 0 {
			return len(text)
		}
		offset += skippedBytes
		backslashCount := 0
		for text[offset-1-backslashCount] == '\\' {
			backslashCount++
		}
		if backslashCount%2 == 0 {
			return offset + 1
		}
	}
}
