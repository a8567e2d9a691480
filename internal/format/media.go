package format

import (
	"bytes"
	"regexp"
	"strings"

	"github.com/secateur/secateur/internal/jstext"
)

const (
	agedImageText     = "[image data removed - already processed by model]"
	agedReferenceText = "[media reference removed - already processed by model]"
	// maxReferences limits the size of a splice. Text with more references is left unchanged.
	maxReferences = 128
)

// mediaReferencePatterns are applied in order, each to the output of the previous pattern.
var mediaReferencePatterns = func() []*regexp.Regexp {
	spacePattern := "[" + jstext.SpaceClass + "]"
	return []*regexp.Regexp{
		regexp.MustCompile(`\[` + buildCaseInsensitivePattern("media attached") + `(?:` + spacePattern + `+\d+/\d+)?:[^\]]+\]`),
		regexp.MustCompile(`\[` + buildCaseInsensitivePattern("image:") + spacePattern + `*` + buildCaseInsensitivePattern("source:") + `[^\]]+\]`),
		regexp.MustCompile(`\bmedia://inbound/[^\]/\\` + jstext.SpaceClass + `]+`),
	}
}()

// buildCaseInsensitivePattern returns a pattern for word that folds only ASCII case. Go's (?i) would also match U+017F
// for "s".
func buildCaseInsensitivePattern(word string) string {
	var pattern strings.Builder
	for _, r := range word {
		pattern.WriteString("[" + string(r) + strings.ToUpper(string(r)) + "]")
	}
	return pattern.String()
}

// replaceMediaReferences replaces the media references in text with agedReferenceText, and reports whether the text
// changed.
func replaceMediaReferences(text rope) (rope, bool) {
	if !mayContainMediaReference(text.bytes()) {
		return text, false
	}
	agedText, isChanged := text, false
	for _, pattern := range mediaReferencePatterns {
		matches := pattern.FindAllIndex(agedText.bytes(), maxReferences+1)
		if len(matches) > maxReferences {
			return text, false
		}
		var replacedText, keptText rope
		consumedBytes := 0
		for _, match := range matches {
			keptText, agedText = agedText.splitAt(match[0] - consumedBytes)
			_, agedText = agedText.splitAt(match[1] - match[0])
			replacedText = append(append(replacedText, keptText...), newLiteral(agedReferenceText))
			consumedBytes, isChanged = match[1], true
		}
		agedText = append(replacedText, agedText...)
	}
	return agedText, isChanged
}

// mayContainMediaReference is a prefilter that lets nearly all text skip the much slower mediaReferencePatterns.
func mayContainMediaReference(text []byte) bool {
	for remainder, found := text, true; found; {
		_, remainder, found = bytes.Cut(remainder, []byte("["))
		if hasPrefixFold(remainder, "media attached") || hasPrefixFold(remainder, "image:") {
			return true
		}
	}
	return bytes.Contains(text, []byte("://inbound/"))
}

func hasPrefixFold(text []byte, prefix string) bool {
	return len(text) >= len(prefix) && bytes.EqualFold(text[:len(prefix)], []byte(prefix))
}
