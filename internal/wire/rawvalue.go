package wire

import (
	"bytes"

	"github.com/vmihailenco/msgpack/v5"
	"github.com/vmihailenco/msgpack/v5/msgpcode"
)

// RawValue is one value in either encoding, not yet decoded. It is empty for null.
type RawValue []byte

// UnmarshalJSON implements json.Unmarshaler.
func (v *RawValue) UnmarshalJSON(text []byte) error {
	if *v = nil; string(text) != "null" {
		*v = bytes.Clone(text)
	}
	return nil
}

// DecodeMsgpack implements msgpack.CustomDecoder.
func (v *RawValue) DecodeMsgpack(decoder *msgpack.Decoder) error {
	rawMessage, err := decoder.DecodeRaw()
	if *v = nil; err == nil && rawMessage[0] != msgpcode.Nil {
		*v = RawValue(rawMessage)
	}
	return err
}

// SplitObject returns the members of data, or nil if data is not an object.
func (e Encoding) SplitObject(data []byte) (members map[string]RawValue) {
	if e.Unmarshal(data, &members) != nil {
		return nil
	}
	return members
}
