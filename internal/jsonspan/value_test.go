package jsonspan_test

import (
	"encoding/json"
	"errors"
	"reflect"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/secateur/secateur/internal/jsonspan"
)

func decodeValue(t *testing.T, value jsonspan.Value) any {
	switch value.Kind() {
	case jsonspan.Object:
		object := map[string]any{}
		for key, member := range value.Members() {
			object[key.Text()] = decodeValue(t, member)
		}
		return object
	case jsonspan.Array:
		elements := []any{}
		for element := range value.Elements() {
			elements = append(elements, decodeValue(t, element))
		}
		return elements
	case jsonspan.String:
		text, escapedText := value.Text(), value.EscapedText()
		for offset := range text {
			if decodedPrefix := jsonspan.AppendDecoded(nil, escapedText[:jsonspan.EncodedLen(escapedText, offset)]); string(decodedPrefix) != text[:offset] {
				t.Fatalf("EncodedLen(%q, %d) selects a prefix that decodes to %q, expected %q", escapedText, offset, decodedPrefix, text[:offset])
			}
		}
		return text
	}
	var scalar any
	_ = json.Unmarshal(value.Raw(), &scalar)
	return scalar
}

func traverseValue(value jsonspan.Value) {
	value.Bytes()
	for key, member := range value.Members() {
		key.Bytes()
		traverseValue(member)
	}
	for element := range value.Elements() {
		traverseValue(element)
	}
}

// FuzzAgainstEncodingJSON checks that jsonspan and encoding/json accept the same texts and decode the same values.
func FuzzAgainstEncodingJSON(f *testing.F) {
	for _, seed := range []string{
		` {"a" : [1, -2e3, {"b":null}], "a":true, "\\":"\"\ud83d\ude00\ud83d\n語"} `, `[[],{},""]`, `{"a":`, `"\u12`, `1 2`, ``,
	} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		err := jsonspan.Validate(text, 100)
		if errors.Is(err, jsonspan.ErrTooDeep) || len(text) > 2000 {
			return
		}
		if (err == nil) != json.Valid(text) {
			t.Fatalf("Validate(%q) = %v, but json.Valid = %t", text, err, json.Valid(text))
		}
		var expected any
		if !utf8.Valid(text) || json.Unmarshal(text, &expected) != nil {
			traverseValue(jsonspan.ParseRoot(text)) // must terminate and stay in bounds
			return
		}
		if actual := decodeValue(t, jsonspan.ParseRoot(text)); !reflect.DeepEqual(actual, expected) {
			t.Fatalf("decodeValue = %#v, expected %#v", actual, expected)
		}
	})
}

func TestValidate_EnforcesMaxDepth(t *testing.T) {
	nestedArrays := []byte(strings.Repeat("[", 5) + strings.Repeat("]", 5))
	if atLimitErr, overLimitErr := jsonspan.Validate(nestedArrays, 5), jsonspan.Validate(nestedArrays, 4); atLimitErr != nil || !errors.Is(overLimitErr, jsonspan.ErrTooDeep) {
		t.Errorf("Validate = %v at the depth limit and %v above it, expected nil and ErrTooDeep", atLimitErr, overLimitErr)
	}
}
