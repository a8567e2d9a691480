// Package recallid generates and parses handles, the ids by which an agent recalls a tool result. A Generator creates
// handles, and a Location is a handle's position in the recall index.
//
// A handle has 22 base32 characters: 2 for the session's bucket in the index, 2 for the index page in that bucket, 16
// secret characters, and a checksum of 2. The checksum distinguishes a handle that was issued from a mistyped or
// invented id, so a deleted session needs no tombstone.
package recallid

import (
	"bytes"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/base32"
	"encoding/binary"
	"fmt"
	"regexp"
	"strings"
)

const (
	// Length is the number of characters in a handle.
	Length = 22
	// BucketCount is the number of values that two base32 characters can encode.
	BucketCount = 1 << 10

	// slotsPerPage is small enough for an index page to be read quickly, and large enough for a round to need few
	// writes.
	slotsPerPage = 256
	// secretBytes gives a handle 80 secret bits, which is exactly 16 base32 characters.
	secretBytes = 10
	alphabet    = "abcdefghijklmnopqrstuvwxyz234567"
	// checksumModulus is prime, so the checksum detects any single wrong character and any transposition of adjacent
	// characters.
	checksumModulus = 1021
)

var encoding = base32.NewEncoding(alphabet).WithPadding(base32.NoPadding)

// Generator generates the handles of one request. The zero value is deterministic, which simulations require.
type Generator struct {
	Bucket int
	// Seed is the random HMAC key. It is never stored.
	Seed [16]byte
}

// GenerateHandle returns the handle of the result in slot. A handle reveals nothing about the secret part of another
// handle.
func (g *Generator) GenerateHandle(slot int) string {
	page := binary.BigEndian.Uint16(g.deriveBytes('s', slot/slotsPerPage))
	payload := encodeTenBits(g.Bucket) + encodeTenBits(int(page)) + encoding.EncodeToString(g.deriveBytes('h', slot)[:secretBytes])
	return payload + computeChecksum(payload)
}

func (g *Generator) deriveBytes(purpose byte, number int) []byte {
	mac := hmac.New(sha256.New, g.Seed[:])
	mac.Write(binary.BigEndian.AppendUint64([]byte{purpose}, uint64(number)))
	return mac.Sum(nil)
}

// Location is the public part of a handle: the bucket and page of its entry in the recall index.
type Location struct{ Bucket, Page int }

// ParseLocation returns the Location encoded in handle, or false if the length, alphabet or checksum of handle is
// invalid.
func ParseLocation(handle string) (Location, bool) {
	if len(handle) != Length || strings.Trim(handle, alphabet) != "" || computeChecksum(handle[:Length-2]) != handle[Length-2:] {
		return Location{}, false
	}
	return Location{decodeTenBits(handle), decodeTenBits(handle[2:])}, true
}

// RedactHandles replaces each handle in text with RedactedHandle.
func RedactHandles(text string) string {
	var builder strings.Builder
	copiedBytes, runLength := 0, 0
	for i := range len(text) {
		if runLength++; strings.IndexByte(alphabet, text[i]) < 0 {
			runLength = 0
		}
		if runLength < Length {
			continue
		}
		if _, isHandle := ParseLocation(text[i+1-Length : i+1]); isHandle {
			// Matches may overlap, because about one string in a thousand has a valid checksum by chance.
			if start := i + 1 - Length; start >= copiedBytes {
				builder.WriteString(text[copiedBytes:start] + RedactedHandle)
			}
			copiedBytes = i + 1
		}
	}
	return builder.String() + text[copiedBytes:]
}

var stubHandlePattern = regexp.MustCompile(fmt.Sprintf(`(recall\(\\*")[%s]{%d}`, alphabet, Length))

// MaskStubs overwrites the handles of the stubs in encodedReply. The length is preserved, so the reply still decodes.
func MaskStubs(encodedReply []byte) []byte {
	if !bytes.Contains(encodedReply, []byte("recall(")) {
		return encodedReply
	}
	return stubHandlePattern.ReplaceAll(encodedReply, []byte("${1}"+strings.Repeat("-", Length)))
}

// RedactedHandle is the text that RedactHandles substitutes for a handle.
const RedactedHandle = "[handle]"

func encodeTenBits(value int) string {
	return string([]byte{alphabet[value>>5&31], alphabet[value&31]})
}

func decodeTenBits(text string) int {
	return strings.IndexByte(alphabet, text[0])<<5 | strings.IndexByte(alphabet, text[1])
}

func computeChecksum(payload string) string {
	sum := 1
	for i := range len(payload) {
		sum = (sum*32 + strings.IndexByte(alphabet, payload[i])) % checksumModulus
	}
	return encodeTenBits(sum)
}
