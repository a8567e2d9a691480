package format

import (
	"bytes"
	"encoding/json/jsontext"
	"fmt"
	"strconv"
	"strings"
	"unicode/utf16"
	"unicode/utf8"

	"github.com/secateur/secateur/internal/jsonspan"
)

// appendCanonical appends the output of JSON.stringify for the parsed value, which is the text that OpenClaw measures.
// Existing JSON canonicalization libraries reject duplicate keys and lone surrogates, or sort the keys.
func appendCanonical(dst []byte, value jsonspan.Value) []byte {
	switch value.Kind() {
	case jsonspan.Object:
		return appendCanonicalObject(dst, value)
	case jsonspan.Array:
		dst = append(dst, '[')
		start := len(dst)
		for element := range value.Elements() {
			if len(dst) > start {
				dst = append(dst, ',')
			}
			dst = appendCanonical(dst, element)
		}
		return append(dst, ']')
	case jsonspan.String:
		return appendCanonicalString(dst, value.EscapedText())
	case 't', 'f', jsonspan.Null:
		return append(dst, value.Raw()...)
	}
	switch number, err := strconv.ParseFloat(string(value.Raw()), 64); {
	case err != nil: // overflows float64: Infinity in JavaScript, which serializes as null
		return append(dst, "null"...)
	case number == 0:
		return append(dst, '0')
	default:
		return jsontext.AppendFloat(dst, number, 64)
	}
}

func appendCanonicalObject(dst []byte, object jsonspan.Value) []byte {
	members := make([][2]jsonspan.Value, 0, 8)
	indexByName := map[string]int{}
	for key, value := range object.Members() {
		name := key.Text()
		if index, isDuplicate := indexByName[name]; isDuplicate {
			members[index][1] = value
			continue
		}
		indexByName[name] = len(members)
		members = append(members, [2]jsonspan.Value{key, value})
	}
	dst = append(dst, '{')
	for i, member := range members {
		if i > 0 {
			dst = append(dst, ',')
		}
		dst = appendCanonical(append(appendCanonical(dst, member[0]), ':'), member[1])
	}
	return append(dst, '}')
}

func appendCanonicalString(dst, escapedText []byte) []byte {
	const escapeLetters, escapedChars = `"\bfnrt`, "\"\\\b\f\n\r\t"
	dst = append(dst, '"')
	for {
		escapeOffset := bytes.IndexByte(escapedText, '\\')
		if escapeOffset < 0 {
			return append(append(dst, escapedText...), '"')
		}
		r, width := jsonspan.Unescape(escapedText[escapeOffset:])
		dst, escapedText = append(dst, escapedText[:escapeOffset]...), escapedText[escapeOffset+width:]
		switch escapeIndex := strings.IndexRune(escapedChars, r); {
		case escapeIndex >= 0:
			dst = append(dst, '\\', escapeLetters[escapeIndex])
		case r < ' ' || utf16.IsSurrogate(r):
			dst = fmt.Appendf(dst, `\u%04x`, r)
		default:
			dst = utf8.AppendRune(dst, r)
		}
	}
}
