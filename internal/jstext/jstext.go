// Package jstext measures and trims UTF-8 text as OpenClaw does in JavaScript: in UTF-16 code units, with higher
// weights for token-dense scripts such as CJK. Measure returns both figures as a Size.
package jstext

import (
	"encoding/binary"
	"sort"
	"strings"
	"unicode/utf16"
	"unicode/utf8"
)

// SpaceClass is the equivalent of JavaScript's \s, for use inside a regexp character class.
const SpaceClass = `\t-\r \x{A0}\x{1680}\x{2000}-\x{200A}\x{2028}\x{2029}\x{202F}\x{205F}\x{3000}\x{FEFF}`

// TrimSpace implements JavaScript's String.prototype.trim. Unlike strings.TrimSpace, it removes U+FEFF and keeps
// U+0085.
func TrimSpace(text string) string {
	return strings.TrimFunc(text, func(r rune) bool {
		switch r {
		case ' ', 0xA0, 0x1680, 0x2028, 0x2029, 0x202F, 0x205F, 0x3000, 0xFEFF:
			return true
		}
		return '\t' <= r && r <= '\r' || 0x2000 <= r && r <= 0x200A
	})
}

// Size is the length and weight of a text.
type Size struct {
	// Length counts UTF-16 code units.
	Length int
	// Weight is Length with each character in denseScripts counted at that script's weight.
	Weight int
}

// Measure returns the Size of text. It starts from the byte count, skips ASCII eight bytes at a time, and corrects the
// totals for each multi-byte rune.
func Measure(text []byte) Size {
	const highBits = 0x8080808080808080
	size := Size{len(text), len(text)}
	for len(text) > 0 {
		for len(text) >= 8 && binary.LittleEndian.Uint64(text)&highBits == 0 {
			text = text[8:]
		}
		for len(text) > 0 && text[0] < utf8.RuneSelf {
			text = text[1:]
		}
		if r, width := utf8.DecodeRune(text); width > 0 {
			size.Length += utf16.RuneLen(r) - width
			size.Weight += lookupRuneWeight(r) - width
			text = text[width:]
		}
	}
	return size
}

// CountHeadBytes returns the byte length of the first unitCount UTF-16 code units of text, excluding a surrogate pair
// that the limit would split.
func CountHeadBytes(text []byte, unitCount int) int { return countBytes(text, unitCount, false) }

// CountTailBytes is like CountHeadBytes for the last unitCount code units.
func CountTailBytes(text []byte, unitCount int) int { return countBytes(text, unitCount, true) }

func countBytes(text []byte, unitCount int, isFromEnd bool) int {
	byteCount := 0
	for byteCount < len(text) {
		var r rune
		var width int
		if isFromEnd {
			r, width = utf8.DecodeLastRune(text[:len(text)-byteCount])
		} else {
			r, width = utf8.DecodeRune(text[byteCount:])
		}
		if unitCount -= utf16.RuneLen(r); unitCount < 0 {
			break
		}
		byteCount += width
	}
	return byteCount
}

func lookupRuneWeight(r rune) int {
	i := sort.Search(len(denseScripts), func(i int) bool { return denseScripts[i].lastRune >= r })
	if i < len(denseScripts) && denseScripts[i].firstRune <= r {
		return denseScripts[i].weight
	}
	return utf16.RuneLen(r)
}

// denseScripts lists the weighted code point ranges, sorted for binary search.
var denseScripts = []struct {
	firstRune, lastRune rune
	weight              int
}{
	{0xB7, 0xB7, 4}, {0x2C7, 0x2C7, 8}, {0x2C9, 0x2CB, 8}, {0x2D9, 0x2D9, 8}, {0x2EA, 0x2EB, 8},
	{0x305, 0x305, 8}, {0x323, 0x323, 8}, {0x1100, 0x11FF, 12}, {0x2E80, 0x2FFF, 12}, {0x3000, 0x319F, 4},
	{0x31A0, 0x4DFF, 12}, {0x4E00, 0x9FA5, 4}, {0x9FA6, 0xA4FF, 12}, {0xA700, 0xA707, 12}, {0xA960, 0xA97F, 12},
	{0xAC00, 0xD7AF, 4}, {0xD7B0, 0xD7FF, 12}, {0xF900, 0xFAFF, 12}, {0xFE10, 0xFE4F, 8}, {0xFF01, 0xFF60, 4},
	{0xFF61, 0xFFDC, 8}, {0xFFE0, 0xFFE6, 8}, {0x16FE0, 0x16FFF, 16}, {0x1AFF0, 0x1B16F, 16}, {0x1D360, 0x1D371, 12},
	{0x1F200, 0x1F2FF, 16}, {0x20000, 0x2FA1F, 16}, {0x30000, 0x3347F, 16},
}
