package jsonspan

import (
	"bytes"
	"encoding/binary"
	"math/bits"
)

// The scan functions form a recursive-descent validator. Each returns the end offset of the valid JSON that starts at
// offset, or invalidOffset. Messages consist mostly of long strings, which this validator reads eight bytes at a time
// and jsontext reads one byte at a time.
const invalidOffset = -1

// scanValue scans any value with at most remainingDepth levels of nesting.
func scanValue(text []byte, offset, remainingDepth int) int {
	switch peekByte(text, offset) {
	case String:
		return scanString(text, offset)
	case Object:
		return scanContainer(text, offset, remainingDepth, '}')
	case Array:
		return scanContainer(text, offset, remainingDepth, ']')
	case 't':
		return scanLiteral(text, offset, "true")
	case 'f':
		return scanLiteral(text, offset, "false")
	case Null:
		return scanLiteral(text, offset, "null")
	}
	return scanNumber(text, offset)
}

func scanContainer(text []byte, offset, remainingDepth int, closingBracket byte) int {
	if remainingDepth <= 0 {
		return invalidOffset
	}
	if offset = SkipSpace(text, offset+1); peekByte(text, offset) == closingBracket {
		return offset + 1
	}
	for {
		if closingBracket == '}' {
			if offset = scanKey(text, offset); offset == invalidOffset {
				return invalidOffset
			}
		}
		if offset = scanValue(text, offset, remainingDepth-1); offset == invalidOffset {
			return invalidOffset
		}
		switch offset = SkipSpace(text, offset); peekByte(text, offset) {
		case closingBracket:
			return offset + 1
		case ',':
			offset = SkipSpace(text, offset+1)
		default:
			return invalidOffset
		}
	}
}

// scanKey scans an object key, the colon and the whitespace after the colon.
func scanKey(text []byte, offset int) int {
	if peekByte(text, offset) != String {
		return invalidOffset
	}
	if offset = scanString(text, offset); offset == invalidOffset {
		return invalidOffset
	}
	if offset = SkipSpace(text, offset); peekByte(text, offset) != ':' {
		return invalidOffset
	}
	return SkipSpace(text, offset+1)
}

func scanString(text []byte, offset int) int {
	for offset = skipUnescapedBytes(text, offset+1); peekByte(text, offset) == '\\'; offset = skipUnescapedBytes(text, offset) {
		switch peekByte(text, offset+1) {
		case '"', '\\', '/', 'b', 'f', 'n', 'r', 't':
			offset += len(`\n`)
		default:
			if _, ok := parseUnicodeEscape(text[offset:]); !ok {
				return invalidOffset
			}
			offset += len(`\u0000`)
		}
	}
	if peekByte(text, offset) != '"' {
		return invalidOffset
	}
	return offset + 1
}

// skipUnescapedBytes returns the offset of the next quote, backslash or control character.
func skipUnescapedBytes(text []byte, offset int) int {
	const lowBits, highBits = 0x0101010101010101, 0x8080808080808080
	for ; offset+8 <= len(text); offset += 8 {
		word := binary.LittleEndian.Uint64(text[offset:])
		// Each subtraction sets the high bit of the first ASCII byte that is less than the subtrahend. The XORs turn
		// quotes and backslashes into zero bytes.
		if matchBits := ((word - ' '*lowBits) | ((word ^ '"'*lowBits) - lowBits) | ((word ^ '\\'*lowBits) - lowBits)) &^ word & highBits; matchBits != 0 {
			return offset + bits.TrailingZeros64(matchBits)/8
		}
	}
	for offset < len(text) && text[offset] >= ' ' && text[offset] != '"' && text[offset] != '\\' {
		offset++
	}
	return offset
}

func scanLiteral(text []byte, offset int, literal string) int {
	if !bytes.HasPrefix(text[offset:], []byte(literal)) {
		return invalidOffset
	}
	return offset + len(literal)
}

func scanNumber(text []byte, offset int) int {
	if peekByte(text, offset) == '-' {
		offset++
	}
	if peekByte(text, offset) == '0' {
		offset++
	} else {
		offset = scanDigits(text, offset)
	}
	if peekByte(text, offset) == '.' {
		offset = scanDigits(text, offset+1)
	}
	if exponent := peekByte(text, offset); exponent == 'e' || exponent == 'E' {
		if sign := peekByte(text, offset+1); sign == '+' || sign == '-' {
			offset++
		}
		offset = scanDigits(text, offset+1)
	}
	return offset
}

func scanDigits(text []byte, startOffset int) int {
	offset := startOffset
	for '0' <= peekByte(text, offset) && peekByte(text, offset) <= '9' {
		offset++
	}
	if offset == startOffset {
		return invalidOffset
	}
	return offset
}

// peekByte returns text[offset], or 0 if offset is out of bounds. No JSON token accepts a 0 byte.
func peekByte(text []byte, offset int) byte {
	if uint(offset) < uint(len(text)) {
		return text[offset]
	}
	return 0
}
