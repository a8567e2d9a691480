// Package check provides the assertions that all tests share: NoError, Must and Equal. It imports no other package of
// this module, so every package's tests can use it.
package check

import (
	"fmt"
	"reflect"
	"testing"
)

// NoError fails the test immediately if err is not nil.
func NoError(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Must returns value, and panics if err is not nil. It wraps setup calls that are not under test.
func Must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// Equal reports an error if actual and expected are not deeply equal. It prints at most 600 characters of each, because
// values can hold whole transcripts.
func Equal[T any](t testing.TB, label string, actual, expected T) {
	t.Helper()
	if !reflect.DeepEqual(actual, expected) {
		t.Errorf("%s:\n  actual %.600s\nexpected %.600s", label, fmt.Sprintf("%+v", actual), fmt.Sprintf("%+v", expected))
	}
}
