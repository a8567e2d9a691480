package subjects_test

import (
	"regexp"
	"strings"
	"testing"

	"github.com/secateur/secateur/subjects"
)

func TestToken_SubjectsContainEscapedID(t *testing.T) {
	token, err := subjects.Encode("agent:main é.*> =_-")
	if err != nil {
		t.Fatal(err)
	}
	const prefix = "session.agent=3Amain=20=C3=A9=2E=2A=3E=20=3D_-."
	for expected, actual := range map[string]string{
		"pre-request": token.PreRequest(), "projected": token.Projected(), "outcome": token.Outcome(), "reset": token.Reset(),
	} {
		if actual != prefix+expected {
			t.Errorf("subject = %s, expected %s", actual, prefix+expected)
		}
	}
}

func TestDecode_InvalidTokenErrorStatesCause(t *testing.T) {
	for token, expected := range map[subjects.Token]string{
		"":       "empty",
		"a=3a":   "not canonical",
		"=41":    "not canonical",
		"a=3":    "not canonical",
		"a=":     "not canonical",
		"a%3A":   "not canonical",
		"a:b":    "not canonical",
		"a+b":    "not canonical",
		"*":      "not canonical",
		"\xff=0": "not canonical",

		subjects.Token(strings.Repeat("a", subjects.MaxIDBytes+1)): "the limit is 512",
	} {
		if _, err := token.Decode(); err == nil || !strings.Contains(err.Error(), expected) {
			t.Errorf("Token(%.20q).Decode() error = %v, expected it to contain %q", token, err, expected)
		}
	}
}

func FuzzEachIDHasOneToken(f *testing.F) {
	for _, seed := range []string{"", "demo", "a=3A", "a=3a", "%41", "a.b c\r\n", "\xff\x00", strings.Repeat("é", 256), strings.Repeat("a", 513)} {
		f.Add(seed)
	}
	tokenPattern := regexp.MustCompile(`^[A-Za-z0-9_=-]+$`)
	f.Fuzz(func(t *testing.T, text string) {
		if id, err := subjects.Token(text).Decode(); err == nil {
			if token, _ := subjects.Encode(id); string(token) != text {
				t.Fatalf("tokens %q and %q both decode to %q, expected one token per ID", text, token, id)
			}
		}
		token, err := subjects.Encode(text)
		if isValid := text != "" && len(text) <= subjects.MaxIDBytes; isValid != (err == nil) {
			t.Fatalf("Encode of an ID of %d bytes: error = %v, expected an error only for an empty or oversized ID", len(text), err)
		}
		if id, decodeErr := token.Decode(); err == nil && (decodeErr != nil || id != text || !tokenPattern.MatchString(string(token))) {
			t.Fatalf("Encode(%q) = %q, which decodes to %q, %v; expected a subject-safe token that decodes to the input", text, token, id, decodeErr)
		}
	})
}
