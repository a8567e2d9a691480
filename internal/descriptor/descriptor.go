// Package descriptor defines the metadata that is retained for a parsed message: Message, with its Call, Slot and Form
// values. Package format produces descriptors, and the pipeline decides from descriptors alone, so the pipeline is
// format-independent and needs no message bodies.
//
// The types are stored as positional msgpack arrays. New fields and constants must be appended, and stored.go must be
// updated for each.
package descriptor

import (
	"slices"
	"strconv"

	"github.com/secateur/secateur/internal/wire"
)

// Role is the format-independent role of a message.
type Role uint8

// The Role values.
const (
	RoleOther Role = iota
	RoleUser
	RoleAssistant
	// RoleAssistantItem merges with an immediately preceding item into one assistant message.
	RoleAssistantItem
	// RoleResults contains tool results and no user input.
	RoleResults
	// RoleImages contains only images. They count as tool output if the message follows results, and otherwise as user
	// input.
	RoleImages
)

// Message is the descriptor of one message.
type Message struct {
	Digest wire.Digest
	Size   uint32
	// Weight is the weighted character count of all content outside Slots.
	Weight uint32
	// ThinkingSaving is subtracted from Weight on a route that strips old thinking blocks. It can be negative.
	ThinkingSaving int32
	HasThinking    bool
	Role           Role
	Slots          []Slot
	Calls          []Call
	// Key hashes the semantic content, so it is stable when cache breakpoints move, call IDs are rewritten or a string
	// becomes a single text block. Key is 0 in format version 1.
	Key wire.Digest
	// IsTransient is set for runtime context that the client appends to a single request only.
	IsTransient bool
	// IsCompaction is set for a provider's compaction. The model reads no content that precedes a compaction.
	IsCompaction bool
}

// HasToolContent reports whether the message has a tool call or a result that counts towards the history's size.
func (m *Message) HasToolContent() bool {
	return len(m.Calls) > 0 || slices.ContainsFunc(m.Slots, func(slot Slot) bool { return slot.IsCountedResult() })
}

// Call describes a tool call.
type Call struct {
	ID   uint64 // hash of the provider's call ID
	Tool string
	// Target is a prefix or suffix of the main argument. It is the only message content in a descriptor.
	Target string
	// LoadsInstructions is set for a call that reads a skill or memory file.
	LoadsInstructions bool
	// ExtraNames are the names besides Tool that the tool policy must match: the namespace-qualified name, and the
	// tools that the call dispatches to or that its script calls.
	ExtraNames []string
	// ArgumentsHash identifies repeated calls. It is 0 in a call that was stored without the field.
	ArgumentsHash uint32
}

// Shape is the JSON structure of a slot, which determines the Frame around replacement text.
type Shape uint8

// The Shape values.
const (
	// ShapeMedia is an image, or text with a media reference, outside any result. Its only form is FormAged.
	ShapeMedia Shape = iota
	// ShapeString is a result whose content is a string.
	ShapeString
	// ShapeText is a result whose content is a list of "text" blocks.
	ShapeText
	// ShapeInputText is a result whose content is a list of "input_text" blocks.
	ShapeInputText
	// ShapeBareText is a result whose content is a list of blocks without a type.
	ShapeBareText
	// ShapeOutput is a result whose content is an object, with its text under "output".
	ShapeOutput
	// ShapeResponse is an entire Gemini functionResponse, whose files are replaced together with its text.
	ShapeResponse
)

// Slot is a range of a message's bytes that the view may replace.
type Slot struct {
	From, To uint32
	Weight   uint32
	Shape    Shape
	// ContentDigest hashes only the decoded text, so it is stable when cache breakpoints move or IDs change.
	ContentDigest wire.Digest
	// CallID equals Call.ID of the call that produced the result.
	CallID uint64
	// MetadataHash hashes the timestamp and message ID, which distinguish results with equal content.
	MetadataHash uint32
	// Tool is empty if the format has the tool name only in the call.
	Tool  string
	Forms []Form
}

// IsCountedResult reports whether the slot is a tool result with a positive weight.
func (s *Slot) IsCountedResult() bool { return s.Shape != ShapeMedia && s.Weight > 0 }

// FormKind is the purpose of a Form.
type FormKind uint8

// The FormKind values.
const (
	// FormAged replaces the entire slot. The other kinds are fragments of a replacement.
	FormAged FormKind = iota
	// FormTrimmed is the text that remains after a soft trim.
	FormTrimmed
	// FormAgedTrimmed is the soft trim of an aged result. An empty SpliceSpec means that the aged result needs no trim.
	// If the slot lacks this form, FormTrimmed applies.
	FormAgedTrimmed
	// FormErrorTail is the last lines of a failed call's result.
	FormErrorTail
	// FormPreservedMembers is the JSON members that a replacement preserves: the block's cache breakpoint or, for
	// ShapeResponse, the name and id.
	FormPreservedMembers
	// FormUnchanged has no SpliceSpec. It flags a client's notice that an earlier result still contains the file.
	FormUnchanged
)

// Form is a precomputed replacement for a slot, expressed as a splice of the message's bytes.
type Form struct {
	Kind FormKind
	// IsInherited is set for a trim that only an existing replacement with older TrimSizes may use.
	IsInherited bool
	Sizes       TrimSizes // zero except for FormTrimmed and FormAgedTrimmed
	Weight      uint32
	SpliceSpec  SpliceSpec
}

// TrimSizes are the parameters of a soft trim, in characters: the length threshold, and the head and tail lengths to
// keep.
type TrimSizes struct {
	Max, Head, Tail uint32
}

// FindForm returns the slot's form with the given kind and sizes, or nil.
func (s *Slot) FindForm(kind FormKind, sizes TrimSizes) *Form {
	for i := range s.Forms {
		if s.Forms[i].Kind == kind && s.Forms[i].Sizes == sizes {
			return &s.Forms[i]
		}
	}
	return nil
}

// FindTrimForm returns the soft trim form for sizes, or nil if those sizes do not trim the result.
func (s *Slot) FindTrimForm(sizes TrimSizes, isAged bool) *Form {
	if isAged {
		if form := s.FindForm(FormAgedTrimmed, sizes); form != nil {
			if len(form.SpliceSpec) == 0 {
				return nil
			}
			return form
		}
	}
	return s.FindForm(FormTrimmed, sizes)
}

// FindInitialTrimSizes returns the trim sizes that were configured when the result was parsed. It returns false if
// those sizes do not trim the result.
func (s *Slot) FindInitialTrimSizes() (TrimSizes, bool) {
	for i := range s.Forms {
		if form := &s.Forms[i]; (form.Kind == FormTrimmed || form.Kind == FormAgedTrimmed) && !form.IsInherited {
			return form.Sizes, true
		}
	}
	return TrimSizes{}, false
}

// FormatResultID returns the ID of a result in audit events: the message digest and the slot's ordinal in that message.
func FormatResultID(messageDigest wire.Digest, ordinal int) string {
	return messageDigest.String() + "-" + strconv.Itoa(ordinal)
}
