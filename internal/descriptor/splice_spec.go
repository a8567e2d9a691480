package descriptor

import (
	"encoding/binary"
	"encoding/json/jsontext"

	"github.com/secateur/secateur/internal/wire"
)

// SpliceSpec is a list of wire.Part values, packed because workers hold one in memory for every long result. Each part
// is encoded as three varints (From, To and the text length), followed by the text.
type SpliceSpec []byte

// PackSpliceSpec encodes parts as a SpliceSpec.
func PackSpliceSpec(parts []wire.Part) SpliceSpec {
	packedParts := make([]byte, 0, 256) // a constant capacity lets the scratch buffer stay on the stack
	for _, part := range parts {
		for _, field := range [...]int{part.From, part.To, len(part.Text)} {
			packedParts = binary.AppendUvarint(packedParts, uint64(field))
		}
		packedParts = append(packedParts, part.Text...)
	}
	return append(SpliceSpec(nil), packedParts...)
}

// AppendTo decodes the spec and appends the result to parts. If the spec is corrupt, AppendTo appends only the complete
// parts.
func (s SpliceSpec) AppendTo(parts []wire.Part) []wire.Part {
	for len(s) > 0 {
		var header [3]uint64 // From, To, text length
		for i := range header {
			field, width := binary.Uvarint(s)
			if width <= 0 {
				return parts
			}
			header[i], s = field, s[width:]
		}
		if header[2] > uint64(len(s)) {
			return parts
		}
		parts = AppendCopy(AppendText(parts, string(s[:header[2]])), int(header[0]), int(header[1]))
		s = s[header[2]:]
	}
	return parts
}

// AppendText appends literal JSON text to parts.
func AppendText(parts []wire.Part, text string) []wire.Part {
	if text == "" {
		return parts
	}
	if lastIndex := len(parts) - 1; lastIndex >= 0 && parts[lastIndex].From == parts[lastIndex].To {
		parts[lastIndex].Text += text
		return parts
	}
	return append(parts, wire.Part{Text: text})
}

// AppendCopy appends the byte range [from, to) of the original message to parts.
func AppendCopy(parts []wire.Part, from, to int) []wire.Part {
	lastIndex := len(parts) - 1
	switch {
	case from == to:
	case lastIndex >= 0 && parts[lastIndex].From == parts[lastIndex].To:
		parts[lastIndex].From, parts[lastIndex].To = from, to
	case lastIndex >= 0 && parts[lastIndex].To == from:
		parts[lastIndex].To = to
	default:
		parts = append(parts, wire.Part{From: from, To: to})
	}
	return parts
}

// AppendString appends text to parts, escaped for use inside a JSON string.
func AppendString(parts []wire.Part, text string) []wire.Part {
	quotedText, _ := jsontext.AppendQuote(make([]byte, 0, 128), text) // the only error reports invalid UTF-8, which AppendQuote replaces
	return AppendText(parts, string(quotedText[1:len(quotedText)-1]))
}

// A Frame is the JSON that encloses a replacement's text. Preserved members go between TextSuffix and Terminator.
type Frame struct{ Prefix, TextSuffix, Terminator string }

var frameByShape = [...]Frame{
	ShapeString:    {`"`, `"`, ""},
	ShapeText:      {`[{"type":"text","text":"`, `"`, "}]"},
	ShapeInputText: {`[{"type":"input_text","text":"`, `"`, "}]"},
	ShapeBareText:  {`[{"text":"`, `"`, "}]"},
	ShapeOutput:    {`{"output":"`, `"`, "}"},
	ShapeResponse:  {`{"response":{"output":"`, `"}`, "}"},
}

// Frame returns the JSON that encloses replacement text in a result of this shape.
func (s Shape) Frame() Frame { return frameByShape[s] }

// BlockPrefix returns the JSON that precedes the text of one block. The shape must be a list of blocks.
func (s Shape) BlockPrefix() string { return frameByShape[s].Prefix[len("["):] }
