// Package codec provides Writer and Reader, which encode structs field by field as msgpack arrays, called rows. Rows
// make up most of the stored data: reflection would dominate a worker's time on a cache miss, and cannot decode a row
// whose type has gained fields. Errors are sticky: both types retain the first error for Err, and a Reader decodes
// nothing after it.
package codec

import (
	"errors"
	"fmt"

	"github.com/vmihailenco/msgpack/v5"
	"github.com/vmihailenco/msgpack/v5/msgpcode"
)

// ErrNewerFormat reports stored data with a field or value that only a later release supports. Skipping it would lose
// data, so the reader must reject it.
var ErrNewerFormat = errors.New("the stored data was written by a newer Secateur release")

// Writer encodes a sequence of values and retains the first error.
type Writer struct {
	encoder *msgpack.Encoder
	err     error
}

// NewWriter returns a Writer that writes to encoder.
func NewWriter(encoder *msgpack.Encoder) Writer { return Writer{encoder: encoder} }

// Err returns the first error.
func (w *Writer) Err() error { return w.err }

func (w *Writer) recordError(err error) {
	if w.err == nil {
		w.err = err
	}
}

// WriteArrayHeader starts a row or a list of length elements.
func (w *Writer) WriteArrayHeader(length int) { w.recordError(w.encoder.EncodeArrayLen(length)) }

// WriteUints writes each value as a separate field.
func (w *Writer) WriteUints(values ...uint64) {
	for _, value := range values {
		w.recordError(w.encoder.EncodeUint(value))
	}
}

// WriteStrings writes values as one list.
func (w *Writer) WriteStrings(values []string) {
	w.WriteArrayHeader(len(values))
	for _, value := range values {
		w.WriteString(value)
	}
}

// WriteInt and the following methods each write one field.
func (w *Writer) WriteInt(value int64)     { w.recordError(w.encoder.EncodeInt(value)) }
func (w *Writer) WriteBool(value bool)     { w.recordError(w.encoder.EncodeBool(value)) }
func (w *Writer) WriteString(value string) { w.recordError(w.encoder.EncodeString(value)) }
func (w *Writer) WriteBytes(value []byte)  { w.recordError(w.encoder.EncodeBytes(value)) }
func (w *Writer) WriteNil()                { w.recordError(w.encoder.EncodeNil()) }

// Reader decodes a sequence of values and retains the first error. The declared lengths in its input must already be
// validated, as wire.UnmarshalStored does.
type Reader struct {
	decoder *msgpack.Decoder
	err     error
}

// NewReader returns a Reader that reads from decoder.
func NewReader(decoder *msgpack.Decoder) Reader { return Reader{decoder: decoder} }

// Err returns the first error.
func (r *Reader) Err() error { return r.err }

func readValue[T any](r *Reader, decode func(*msgpack.Decoder) (T, error)) (value T) {
	if r.err == nil {
		value, r.err = decode(r.decoder)
	}
	return value
}

// ReadRowHeader starts a row and returns its field count, which must be exactly minFieldCount or maxFieldCount. A count
// above maxFieldCount sets ErrNewerFormat.
func (r *Reader) ReadRowHeader(minFieldCount, maxFieldCount int) (fieldCount int) {
	if fieldCount = r.ReadVariableRowHeader(minFieldCount, maxFieldCount); r.err == nil && fieldCount != maxFieldCount && fieldCount != minFieldCount {
		r.err = fmt.Errorf("decode row: got %d fields, expected %d or %d", fieldCount, minFieldCount, maxFieldCount)
	}
	return fieldCount
}

// ReadVariableRowHeader is like ReadRowHeader, but accepts every count from minFieldCount to maxFieldCount.
func (r *Reader) ReadVariableRowHeader(minFieldCount, maxFieldCount int) (fieldCount int) {
	switch fieldCount = readValue(r, (*msgpack.Decoder).DecodeArrayLen); {
	case r.err != nil:
	case fieldCount > maxFieldCount:
		r.err = ErrNewerFormat
	case fieldCount < minFieldCount:
		r.err = fmt.Errorf("decode row: got %d fields, expected at least %d", fieldCount, minFieldCount)
	}
	return fieldCount
}

// ReadEnum reads an enum constant. A value above maxValue sets ErrNewerFormat.
func (r *Reader) ReadEnum(maxValue uint64) uint64 {
	value := r.ReadUint()
	if value > maxValue {
		r.err = ErrNewerFormat
	}
	return value
}

// ConsumeNil consumes the next value if it is nil, and reports whether it was. After an error it returns true.
func (r *Reader) ConsumeNil() bool {
	isNil := readValue(r, (*msgpack.Decoder).PeekCode) == msgpcode.Nil
	if isNil {
		r.err = r.decoder.DecodeNil()
	}
	return isNil || r.err != nil
}

// ReadList reads a list by calling readElement for each element. It returns nil for an empty list.
func ReadList[T any](r *Reader, readElement func(*T)) []T {
	length := readValue(r, (*msgpack.Decoder).DecodeArrayLen)
	if length <= 0 {
		return nil
	}
	list := make([]T, length)
	for i := 0; i < length && r.err == nil; i++ {
		readElement(&list[i])
	}
	return list
}

// ReadUint and the following methods each read one field.
func (r *Reader) ReadUint() uint64   { return readValue(r, (*msgpack.Decoder).DecodeUint64) }
func (r *Reader) ReadInt() int64     { return readValue(r, (*msgpack.Decoder).DecodeInt64) }
func (r *Reader) ReadBool() bool     { return readValue(r, (*msgpack.Decoder).DecodeBool) }
func (r *Reader) ReadString() string { return readValue(r, (*msgpack.Decoder).DecodeString) }
func (r *Reader) ReadBytes() []byte  { return readValue(r, (*msgpack.Decoder).DecodeBytes) }
func (r *Reader) ReadStrings() []string {
	return ReadList(r, func(value *string) { *value = r.ReadString() })
}
