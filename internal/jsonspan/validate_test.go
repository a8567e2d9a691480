package jsonspan

import "testing"

func checkAgainstJSONText(t *testing.T, text []byte) {
	const maxDepth = 3
	if err := diagnoseSyntax(text, maxDepth); isValid(text, maxDepth) != (err == nil) {
		t.Fatalf("isValid(%q) = %t, expected %t (jsontext error: %v)", text, err != nil, err == nil, err)
	}
}

const allKindsJSON = ` {"a long key" : [0, -10.5e+3,1E2, {"b":null}, []], "":true,"c":false, "\\":"plain text \"\/\b\f\n\r\t\ud83d語 and more"} `

func TestIsValid_SingleByteMutationsMatchJSONText(t *testing.T) {
	for offset := range len(allKindsJSON) {
		checkAgainstJSONText(t, []byte(allKindsJSON[:offset]))
		for byteValue := range 256 {
			mutation := string([]byte{byte(byteValue)})
			checkAgainstJSONText(t, []byte(allKindsJSON[:offset]+mutation+allKindsJSON[offset:]))
			checkAgainstJSONText(t, []byte(allKindsJSON[:offset]+mutation+allKindsJSON[offset+1:]))
		}
	}
}

func FuzzIsValid(f *testing.F) {
	f.Add([]byte(allKindsJSON))
	f.Add([]byte(`[[[[]]]]`))
	f.Fuzz(checkAgainstJSONText)
}
