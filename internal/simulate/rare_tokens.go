package simulate

import (
	"bytes"
	"unicode/utf8"

	"github.com/zeebo/xxh3"
)

// rareToken is the hash of a name or line so specific that a model which outputs the text must have read it.
type rareToken uint64

// These limits define which file names (stem and extension), identifiers and lines are specific enough to be a
// rareToken.
const (
	minStemBytes, minExtensionBytes, maxExtensionBytes = 7, 2, 4
	minIdentifierBytes                                 = 10
	minLineChars                                       = 20
)

func isLower(char byte) bool    { return 'a' <= char && char <= 'z' }
func isUpper(char byte) bool    { return 'A' <= char && char <= 'Z' }
func isDigit(char byte) bool    { return '0' <= char && char <= '9' }
func isLetter(char byte) bool   { return isLower(char) || isUpper(char) }
func isWordChar(char byte) bool { return isLetter(char) || isDigit(char) || char == '_' }

// skipWhile returns the first index from offset on whose byte does not satisfy isMatch, or len(text).
func skipWhile(text []byte, offset int, isMatch func(byte) bool) int {
	for offset < len(text) && isMatch(text[offset]) {
		offset++
	}
	return offset
}

// scanNames visits file names, and long identifiers in camel case, snake case or hexadecimal. The scanner is
// hand-written because a regular expression would dominate the run time.
func scanNames(text []byte, visit func(rareToken)) {
	for offset := 0; offset < len(text); offset++ {
		if !isWordChar(text[offset]) {
			continue
		}
		stemEnd := skipWhile(text, offset, func(char byte) bool { return isWordChar(char) || char == '-' })
		if stemEnd-offset >= minStemBytes && stemEnd < len(text) && text[stemEnd] == '.' {
			end := skipWhile(text, stemEnd+1, isLower)
			extensionBytes := end - stemEnd - 1
			isExtensionLength := minExtensionBytes <= extensionBytes && extensionBytes <= maxExtensionBytes
			isWordEnd := end == len(text) || !isWordChar(text[end])
			if isExtensionLength && isWordEnd {
				visit(rareToken(xxh3.Hash(text[offset:end])))
				offset = end
				continue
			}
		}
		if stemEnd-offset >= minIdentifierBytes {
			for word := range bytes.SplitSeq(text[offset:stemEnd], []byte("-")) {
				if isIdentifier(word) {
					visit(rareToken(xxh3.Hash(word)))
				}
			}
		}
		offset = stemEnd
	}
}

// isIdentifier reports whether word has at least minIdentifierBytes bytes and contains one of these sequences:
//   - a lowercase letter followed by an uppercase letter (camel case)
//   - a letter from a to f followed by a digit (hexadecimal)
//   - an underscore between two letters (snake case)
func isIdentifier(word []byte) bool {
	for i := 1; i < len(word) && len(word) >= minIdentifierBytes; i++ {
		previousChar, char := word[i-1], word[i]
		isCamelCase := isLower(previousChar) && isUpper(char)
		isHexadecimal := 'a' <= previousChar && previousChar <= 'f' && isDigit(char)
		isSnakeCase := isLetter(previousChar) && char == '_' && i+1 < len(word) && isLetter(word[i+1])
		if isCamelCase || isHexadecimal || isSnakeCase {
			return true
		}
	}
	return false
}

func scanLines(text []byte, visit func(rareToken)) {
	for line := range bytes.Lines(text) {
		if trimmedLine := bytes.TrimSpace(line[measureGutter(line):]); len(trimmedLine) >= minLineChars && utf8.RuneCount(trimmedLine) >= minLineChars {
			visit(rareToken(xxh3.Hash(trimmedLine)))
		}
	}
}

// measureGutter returns the byte length of the prefix that a tool adds to a file's line: a line number, grep's file and
// line location, or a diff sign.
func measureGutter(line []byte) int {
	indentEnd := skipWhile(line, 0, func(char byte) bool { return char == ' ' })
	if numberEnd := skipWhile(line, indentEnd, isDigit); numberEnd > indentEnd {
		for _, separator := range [...]string{"\t", "→"} {
			if bytes.HasPrefix(line[numberEnd:], []byte(separator)) {
				return numberEnd + len(separator)
			}
		}
	}
	gutterBytes, fieldStart := 0, 0
	for offset := 0; offset < len(line) && line[offset] > ' '; offset++ {
		if line[offset] == ':' || line[offset] == '-' {
			if offset > fieldStart && fieldStart != 1 && skipWhile(line, fieldStart, isDigit) == offset {
				gutterBytes = offset + 1
			}
			fieldStart = offset + 1
		}
	}
	if gutterBytes == 0 && len(line) > 0 && (line[0] == '+' || line[0] == '-') {
		return 1
	}
	return gutterBytes
}
