package wire

import "testing"

func TestMergeBetas_AddsOnlyMissingBetas(t *testing.T) {
	for _, testCase := range []struct {
		header   string
		betas    []string
		expected string
	}{
		{"a, b", nil, "a, b"},
		{"", []string{"c"}, "c"},
		{"b, a,,", []string{"a", "c"}, "b,a,c"},
	} {
		if actual := MergeBetas(testCase.header, testCase.betas); actual != testCase.expected {
			t.Errorf("MergeBetas(%q, %q) = %q, expected %q", testCase.header, testCase.betas, actual, testCase.expected)
		}
	}
}
