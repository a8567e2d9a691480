package format

import (
	"bytes"

	"github.com/secateur/secateur/internal/descriptor"
	"github.com/secateur/secateur/internal/jsonspan"
	"github.com/secateur/secateur/internal/jstext"
	"github.com/secateur/secateur/internal/wire"
)

// rope is decoded text whose segments record their source offsets in the message, so that any substring can be
// expressed as a splice.
type rope []ropeSegment

type ropeSegment struct {
	text []byte
	// escapedText is the segment's undecoded text, located at offset from in the message. It is nil for a literal.
	escapedText []byte
	from        int
}

func newLiteral(text string) ropeSegment { return ropeSegment{text: []byte(text)} }

func (p *Parser) newRope(value jsonspan.Value) rope {
	return rope{{text: p.decodeString(value), escapedText: value.EscapedText(), from: value.From + 1}}
}

// splitAt splits the rope at a byte offset in the decoded text.
func (r rope) splitAt(offset int) (head, tail rope) {
	for i, segment := range r {
		if offset >= len(segment.text) {
			offset -= len(segment.text)
			continue
		}
		leftSegment, rightSegment := ropeSegment{text: segment.text[:offset]}, ropeSegment{text: segment.text[offset:]}
		if segment.escapedText != nil {
			escapedOffset := jsonspan.EncodedLen(segment.escapedText, offset)
			leftSegment.escapedText, leftSegment.from = segment.escapedText[:escapedOffset], segment.from
			rightSegment.escapedText, rightSegment.from = segment.escapedText[escapedOffset:], segment.from+escapedOffset
		}
		return append(r[:i:i], leftSegment), append(rope{rightSegment}, r[i+1:]...)
	}
	return r[:len(r):len(r)], nil
}

func (r rope) bytes() []byte {
	if len(r) == 1 {
		return r[0].text
	}
	var buf bytes.Buffer
	for _, segment := range r {
		buf.Write(segment.text)
	}
	return buf.Bytes()
}

func (r rope) measureSize() (size jstext.Size) {
	for _, segment := range r {
		segmentSize := jstext.Measure(segment.text)
		size.Length += segmentSize.Length
		size.Weight += segmentSize.Weight
	}
	return size
}

// appendTo appends the rope to parts, encoded for use inside a JSON string.
func (r rope) appendTo(parts []wire.Part) []wire.Part {
	for _, segment := range r {
		if segment.escapedText != nil {
			parts = descriptor.AppendCopy(parts, segment.from, segment.from+len(segment.escapedText))
		} else {
			parts = descriptor.AppendString(parts, string(segment.text))
		}
	}
	return parts
}
