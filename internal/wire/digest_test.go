package wire

import "testing"

// The expected digests are from docs/protocol.md and were computed with Node's SHA-256.
func TestDigest_MatchesProtocolDoc(t *testing.T) {
	var historyDigest Digest
	for _, testCase := range []struct{ message, expectedMessageDigest, expectedHistoryDigest string }{
		{`{"role":"user","content":"hi"}`, "ae760f5ba03c31ac", "4a4fb0593c2d70e7"},
		{`{"role":"assistant","content":[]}`, "1481f40e132d215d", "f5c64b2f2b1ea5c4"},
	} {
		messageDigest := ComputeDigest([]byte(testCase.message))
		if historyDigest = historyDigest.Extend(messageDigest); messageDigest.String() != testCase.expectedMessageDigest || historyDigest.String() != testCase.expectedHistoryDigest {
			t.Errorf("message %s: message digest = %s, history digest = %s, expected %s and %s", testCase.message, messageDigest, historyDigest, testCase.expectedMessageDigest, testCase.expectedHistoryDigest)
		}
	}
}
