package pipeline

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"

	"github.com/vmihailenco/msgpack/v5"
	"github.com/vmihailenco/msgpack/v5/msgpcode"

	"github.com/secateur/secateur/internal/codec"
	"github.com/secateur/secateur/internal/descriptor"
	"github.com/secateur/secateur/internal/wire"
)

// snapshot stores the trunk's fields at the top level, for compatibility with format version 1.
type snapshot struct {
	sessionState
	branchState
	Branches []branchState `json:"branches,omitempty"`
}

func (s *session) marshal() ([]byte, error) {
	sessionSnapshot := snapshot{sessionState: s.sessionState, branchState: s.findBranch(trunkID).branchState}
	for _, branch := range s.branches[min(1, len(s.branches)):] {
		sessionSnapshot.Branches = append(sessionSnapshot.Branches, branch.branchState)
	}
	return wire.Msgpack.Append(make([]byte, 0, s.estimateMemoryBytes()*2/3), &sessionSnapshot)
}

func (s *session) unmarshal(data []byte) error {
	var sessionSnapshot snapshot
	if err := wire.UnmarshalStored(data, &sessionSnapshot); err != nil {
		return fmt.Errorf("decode state: %w", err)
	}
	if slices.Contains(sessionSnapshot.Requests, nil) {
		return errors.New("decode state: the model request list contains a nil entry")
	}
	loadedSession := session{sessionState: sessionSnapshot.sessionState}
	for _, storedBranch := range append([]branchState{sessionSnapshot.branchState}, sessionSnapshot.Branches...) {
		loadedBranch := &branch{branchState: storedBranch}
		if err := loadedBranch.rebuildIndex(); err != nil {
			return fmt.Errorf("decode state: %w", err)
		}
		loadedSession.branches = append(loadedSession.branches, loadedBranch)
	}
	*s = loadedSession
	return nil
}

// messageTable is stored as fixed-width rows. It holds most of a snapshot's values, and decoding them individually
// would dominate the time to load a session. The row width precedes the rows, except in format version 1.
type messageTable []message

const (
	rowBytesV1 = 30
	rowBytes   = 38
)

const (
	flagThinking = 1 << iota
	flagTransient
	flagCompaction
	firstUnknownFlag
)

func selectFlag(isSet bool, flag byte) byte {
	if isSet {
		return flag
	}
	return 0
}

// EncodeMsgpack implements msgpack.CustomEncoder.
func (t messageTable) EncodeMsgpack(encoder *msgpack.Encoder) error {
	rows, byteOrder := make([]byte, 0, len(t)*rowBytes), binary.BigEndian
	for i := range t {
		message := &t[i]
		rows = byteOrder.AppendUint64(byteOrder.AppendUint64(rows, uint64(message.Digest)), uint64(message.PrefixDigest))
		rows = byteOrder.AppendUint32(byteOrder.AppendUint32(byteOrder.AppendUint32(rows, message.SizeBytes), message.Weight), uint32(message.ThinkingWeight))
		rows = append(rows, selectFlag(message.HasThinking, flagThinking)|selectFlag(message.IsTransient, flagTransient)|selectFlag(message.IsCompaction, flagCompaction), byte(message.Role))
		rows = byteOrder.AppendUint64(rows, uint64(message.Key))
	}
	return cmp.Or(encoder.EncodeArrayLen(2), encoder.EncodeInt(rowBytes), encoder.EncodeBytes(rows))
}

// DecodeMsgpack implements msgpack.CustomDecoder.
func (t *messageTable) DecodeMsgpack(decoder *msgpack.Decoder) error {
	r, rowWidth := codec.NewReader(decoder), rowBytesV1
	if code, err := decoder.PeekCode(); err == nil && !msgpcode.IsBin(code) {
		r.ReadRowHeader(2, 2)
		rowWidth = int(r.ReadInt())
	}
	rows := r.ReadBytes()
	switch {
	case r.Err() != nil:
		return r.Err()
	case rowWidth > rowBytes:
		return codec.ErrNewerFormat
	case rowWidth < rowBytesV1 || len(rows)%rowWidth != 0:
		return fmt.Errorf("decode message table: got %d bytes with row width %d, expected whole rows of at least %d bytes", len(rows), rowWidth, rowBytesV1)
	}
	*t = make(messageTable, len(rows)/rowWidth)
	for i, byteOrder := 0, binary.BigEndian; i < len(*t); i++ {
		row, rowMessage := rows[i*rowWidth:], &(*t)[i]
		flags := row[28]
		*rowMessage = message{
			Digest: wire.Digest(byteOrder.Uint64(row)), PrefixDigest: wire.Digest(byteOrder.Uint64(row[8:])),
			SizeBytes: byteOrder.Uint32(row[16:]), Weight: byteOrder.Uint32(row[20:]), ThinkingWeight: int32(byteOrder.Uint32(row[24:])),
			HasThinking: flags&flagThinking != 0, IsTransient: flags&flagTransient != 0, IsCompaction: flags&flagCompaction != 0,
			Role: descriptor.Role(row[29]),
		}
		if flags >= firstUnknownFlag || !rowMessage.Role.IsKnown() {
			return codec.ErrNewerFormat
		}
		if rowWidth == rowBytes {
			rowMessage.Key = wire.Digest(byteOrder.Uint64(row[30:]))
		}
	}
	return nil
}

// Field counts of the arrays in a snapshot. A call's names are last, because format version 1 does not store them.
const (
	callFieldCount, callFieldCountV1 = 7, 5
	slotFieldCount                   = descriptor.SlotFieldCount + 3
	replacementFieldCount            = 10
)

// EncodeMsgpack implements msgpack.CustomEncoder.
func (c *call) EncodeMsgpack(encoder *msgpack.Encoder) error {
	w := codec.NewWriter(encoder)
	w.WriteArrayHeader(callFieldCount)
	c.Write(&w)
	w.WriteUints(uint64(c.MessageIndex))
	c.WriteV2Fields(&w)
	return w.Err()
}

// DecodeMsgpack implements msgpack.CustomDecoder.
func (c *call) DecodeMsgpack(decoder *msgpack.Decoder) error {
	r := codec.NewReader(decoder)
	fieldCount := r.ReadVariableRowHeader(callFieldCountV1, callFieldCount)
	c.Read(&r)
	c.MessageIndex = uint32(r.ReadUint())
	c.ReadV2Fields(&r, fieldCount-callFieldCountV1)
	return r.Err()
}

// EncodeMsgpack implements msgpack.CustomEncoder.
func (s *slot) EncodeMsgpack(encoder *msgpack.Encoder) error {
	w := codec.NewWriter(encoder)
	w.WriteArrayHeader(slotFieldCount)
	s.Write(&w)
	w.WriteUints(uint64(s.MessageIndex))
	w.WriteInt(int64(s.CallIndex))
	s.Replacement.write(&w)
	return w.Err()
}

// DecodeMsgpack implements msgpack.CustomDecoder.
func (s *slot) DecodeMsgpack(decoder *msgpack.Decoder) error {
	r := codec.NewReader(decoder)
	r.ReadRowHeader(slotFieldCount, slotFieldCount)
	s.Read(&r)
	s.MessageIndex, s.CallIndex, s.Replacement = uint32(r.ReadUint()), int32(r.ReadInt()), readReplacement(&r)
	return r.Err()
}

// EncodeMsgpack implements msgpack.CustomEncoder.
func (sr *slotReplacement) EncodeMsgpack(encoder *msgpack.Encoder) error {
	w := codec.NewWriter(encoder)
	sr.write(&w)
	return w.Err()
}

// DecodeMsgpack implements msgpack.CustomDecoder.
func (sr *slotReplacement) DecodeMsgpack(decoder *msgpack.Decoder) error {
	r := codec.NewReader(decoder)
	if decodedReplacement := readReplacement(&r); decodedReplacement != nil {
		*sr = *decodedReplacement
	}
	return r.Err()
}

func (sr *slotReplacement) write(w *codec.Writer) {
	if sr == nil {
		w.WriteNil()
		return
	}
	w.WriteArrayHeader(replacementFieldCount)
	w.WriteUints(uint64(sr.Action))
	w.WriteBool(sr.IsAged)
	w.WriteBool(sr.HasErrorTail)
	w.WriteBool(sr.IsFromRound)
	sr.TrimSizes.Write(w)
	w.WriteString(sr.Text)
	w.WriteUints(uint64(sr.TextWeight), uint64(sr.KeepCount), sr.Version)
	sr.PreviousReplacement.write(w)
}

func readReplacement(r *codec.Reader) *slotReplacement {
	if r.ConsumeNil() {
		return nil
	}
	r.ReadRowHeader(replacementFieldCount, replacementFieldCount)
	return &slotReplacement{
		Action: action(r.ReadEnum(uint64(actionServerClear))), IsAged: r.ReadBool(), HasErrorTail: r.ReadBool(), IsFromRound: r.ReadBool(), TrimSizes: descriptor.ReadSizes(r),
		Text: r.ReadString(), TextWeight: uint32(r.ReadUint()), KeepCount: uint32(r.ReadUint()), Version: r.ReadUint(), PreviousReplacement: readReplacement(r),
	}
}
