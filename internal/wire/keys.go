package wire

import (
	"fmt"
	"iter"
	"maps"
	"reflect"
	"slices"
	"strings"
)

// maxUnknownKeys bounds the number of keys that one call of DescribeUnknownKeys names.
const maxUnknownKeys = 8

// DescribeUnknownKeys returns one warning for each key of data that Unmarshal skips when it decodes into targetType. It
// covers nested objects, in sorted key order, and does not descend into lists. The parameter prefix is the key path of
// data with a trailing dot, or "".
func (e Encoding) DescribeUnknownKeys(data []byte, targetType reflect.Type, prefix string) []string {
	warnings := e.appendUnknownKeys(nil, data, targetType, prefix)
	if len(warnings) > maxUnknownKeys {
		warnings[maxUnknownKeys] = fmt.Sprintf("more unknown keys are ignored; only the first %d are listed", maxUnknownKeys)
	}
	return warnings
}

// appendUnknownKeys stops at maxUnknownKeys+1 warnings.
func (e Encoding) appendUnknownKeys(warnings []string, data []byte, targetType reflect.Type, prefix string) []string {
	if targetType.Kind() == reflect.Pointer {
		targetType = targetType.Elem()
	}
	if targetType.Kind() != reflect.Struct && targetType.Kind() != reflect.Map {
		return warnings
	}
	members := e.SplitObject(data)
	for _, key := range slices.Sorted(maps.Keys(members)) {
		if len(warnings) > maxUnknownKeys {
			break
		}
		if memberType := findMemberType(targetType, key); memberType != nil {
			warnings = e.appendUnknownKeys(warnings, members[key], memberType, prefix+key+".")
		} else {
			warnings = append(warnings, fmt.Sprintf("unknown key %.100q is ignored; valid keys are %s", prefix+key, strings.Join(ListKeys(targetType), ", ")))
		}
	}
	return warnings
}

// findMemberType returns the type of the value that a struct or map type holds under key, or nil.
func findMemberType(objectType reflect.Type, key string) reflect.Type {
	if objectType.Kind() == reflect.Map {
		return objectType.Elem()
	}
	for name, fieldType := range iterateFields(objectType) {
		if name == key {
			return fieldType
		}
	}
	return nil
}

// ListKeys returns the key of each tagged field of a struct type.
func ListKeys(objectType reflect.Type) (keys []string) {
	for key := range iterateFields(objectType) {
		keys = append(keys, key)
	}
	return keys
}

// iterateFields yields the key and the type of each tagged field of a struct type, embedded ones included.
func iterateFields(objectType reflect.Type) iter.Seq2[string, reflect.Type] {
	return func(yield func(string, reflect.Type) bool) {
		for _, field := range reflect.VisibleFields(objectType) {
			if key, _, _ := strings.Cut(field.Tag.Get("json"), ","); key != "" && !yield(key, field.Type) {
				return
			}
		}
	}
}
