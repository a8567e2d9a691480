package descriptor

import (
	"github.com/vmihailenco/msgpack/v5"

	"github.com/secateur/secateur/internal/codec"
	"github.com/secateur/secateur/internal/wire"
)

// The field count of each stored row type. The suffix V1 denotes format version 1.
const (
	messageFieldCount, messageFieldCountV1 = 11, 8
	callFieldCount, callFieldCountV1       = 6, 4
	SlotFieldCount                         = 9
	formFieldCount, sizesFieldCount        = 5, 3
)

// EncodeMsgpack implements msgpack.CustomEncoder.
func (m Message) EncodeMsgpack(encoder *msgpack.Encoder) error {
	w := codec.NewWriter(encoder)
	w.WriteArrayHeader(messageFieldCount)
	w.WriteUints(uint64(m.Digest), uint64(m.Size), uint64(m.Weight))
	w.WriteInt(int64(m.ThinkingSaving))
	w.WriteBool(m.HasThinking)
	w.WriteUints(uint64(m.Role))
	w.WriteArrayHeader(len(m.Slots))
	for i := range m.Slots {
		w.WriteArrayHeader(SlotFieldCount)
		m.Slots[i].Write(&w)
	}
	w.WriteArrayHeader(len(m.Calls))
	for _, call := range m.Calls {
		w.WriteArrayHeader(callFieldCount)
		call.Write(&w)
		call.WriteV2Fields(&w)
	}
	w.WriteUints(uint64(m.Key))
	w.WriteBool(m.IsTransient)
	w.WriteBool(m.IsCompaction)
	return w.Err()
}

// DecodeMsgpack implements msgpack.CustomDecoder.
func (m *Message) DecodeMsgpack(decoder *msgpack.Decoder) error {
	r := codec.NewReader(decoder)
	fieldCount := r.ReadRowHeader(messageFieldCountV1, messageFieldCount)
	*m = Message{
		Digest: wire.Digest(r.ReadUint()), Size: uint32(r.ReadUint()), Weight: uint32(r.ReadUint()),
		ThinkingSaving: int32(r.ReadInt()), HasThinking: r.ReadBool(), Role: Role(r.ReadEnum(uint64(RoleImages))),
	}
	m.Slots = codec.ReadList(&r, func(slot *Slot) {
		r.ReadRowHeader(SlotFieldCount, SlotFieldCount)
		slot.Read(&r)
	})
	m.Calls = codec.ReadList(&r, func(call *Call) {
		fieldCount := r.ReadVariableRowHeader(callFieldCountV1, callFieldCount)
		call.Read(&r)
		call.ReadV2Fields(&r, fieldCount-callFieldCountV1)
	})
	if fieldCount > messageFieldCountV1 {
		m.Key, m.IsTransient, m.IsCompaction = wire.Digest(r.ReadUint()), r.ReadBool(), r.ReadBool()
	}
	return r.Err()
}

// Write encodes the fields of format version 1. The caller must have written the row header.
func (c *Call) Write(w *codec.Writer) {
	w.WriteUints(c.ID)
	w.WriteString(c.Tool)
	w.WriteString(c.Target)
	w.WriteBool(c.LoadsInstructions)
}

// Read decodes the fields that Write encodes.
func (c *Call) Read(r *codec.Reader) {
	*c = Call{ID: r.ReadUint(), Tool: r.ReadString(), Target: r.ReadString(), LoadsInstructions: r.ReadBool()}
}

// WriteV2Fields encodes the fields that were added after format version 1.
func (c *Call) WriteV2Fields(w *codec.Writer) {
	w.WriteStrings(c.ExtraNames)
	w.WriteUints(uint64(c.ArgumentsHash))
}

// ReadV2Fields decodes the first fieldCount of the fields that WriteV2Fields encodes.
func (c *Call) ReadV2Fields(r *codec.Reader, fieldCount int) {
	if fieldCount > 0 {
		c.ExtraNames = r.ReadStrings()
	}
	if fieldCount > 1 {
		c.ArgumentsHash = uint32(r.ReadUint())
	}
}

// Write encodes SlotFieldCount fields. The caller must have written the row header.
func (s *Slot) Write(w *codec.Writer) {
	w.WriteUints(uint64(s.From), uint64(s.To), uint64(s.Weight), uint64(s.Shape), uint64(s.ContentDigest), s.CallID, uint64(s.MetadataHash))
	w.WriteString(s.Tool)
	w.WriteArrayHeader(len(s.Forms))
	for i := range s.Forms {
		form := &s.Forms[i]
		w.WriteArrayHeader(formFieldCount)
		w.WriteUints(uint64(form.Kind))
		w.WriteBool(form.IsInherited)
		form.Sizes.Write(w)
		w.WriteUints(uint64(form.Weight))
		w.WriteBytes(form.SpliceSpec)
	}
}

// Read decodes the fields that Write encodes.
func (s *Slot) Read(r *codec.Reader) {
	*s = Slot{
		From: uint32(r.ReadUint()), To: uint32(r.ReadUint()), Weight: uint32(r.ReadUint()), Shape: Shape(r.ReadEnum(uint64(ShapeResponse))),
		ContentDigest: wire.Digest(r.ReadUint()), CallID: r.ReadUint(), MetadataHash: uint32(r.ReadUint()), Tool: r.ReadString(),
	}
	s.Forms = codec.ReadList(r, func(form *Form) {
		r.ReadRowHeader(formFieldCount, formFieldCount)
		*form = Form{Kind: FormKind(r.ReadEnum(uint64(FormUnchanged))), IsInherited: r.ReadBool(), Sizes: ReadSizes(r), Weight: uint32(r.ReadUint()), SpliceSpec: r.ReadBytes()}
	})
}

// Write encodes the sizes as a row, including the row header.
func (t TrimSizes) Write(w *codec.Writer) {
	w.WriteArrayHeader(sizesFieldCount)
	w.WriteUints(uint64(t.Max), uint64(t.Head), uint64(t.Tail))
}

// ReadSizes decodes the row that TrimSizes.Write encodes.
func ReadSizes(r *codec.Reader) TrimSizes {
	r.ReadRowHeader(sizesFieldCount, sizesFieldCount)
	return TrimSizes{Max: uint32(r.ReadUint()), Head: uint32(r.ReadUint()), Tail: uint32(r.ReadUint())}
}

// IsKnown reports whether this release defines the role. A later release may have stored a higher value.
func (r Role) IsKnown() bool { return r <= RoleImages }
