package ledger

import (
	"encoding/binary"
	"errors"
	"math"

	"github.com/secateur/secateur/internal/codec"
)

// formatVersion is the first byte of an encoded entry list. Each entry follows as varints and length-prefixed strings.
// The encoding is compact because every request writes two entries and a report reads tens of thousands. Version 1 has
// no Holdout field.
const formatVersion = 2

// Encode returns the binary encoding of entries, or nil if entries is empty.
func Encode(entries []Entry) []byte {
	if len(entries) == 0 {
		return nil
	}
	// The initial capacity assumes 128 bytes per entry.
	data := append(make([]byte, 0, 128*len(entries)), formatVersion)
	for i := range entries {
		entry := &entries[i]
		for _, text := range entry.listStringFields() {
			data = appendString(data, *text)
		}
		for _, number := range [...]int64{entry.FirstRequestMs, entry.LastRequestMs - entry.FirstRequestMs, int64(entry.Branch), int64(entry.Round), int64(len(entry.DisabledCapabilities))} {
			data = binary.AppendVarint(data, number)
		}
		for _, capability := range entry.DisabledCapabilities {
			data = appendString(data, capability)
		}
		for _, number := range entry.listIntegerFields() {
			data = binary.AppendVarint(data, *number)
		}
		for _, cost := range entry.listCostFields() {
			data = appendFloat(data, *cost)
		}
		data = appendFloat(data, entry.HoldoutFraction)
	}
	return data
}

func (e *Entry) listStringFields() [6]*string {
	return [...]*string{&e.Session, &e.RootSession, &e.Tenant, &e.Model, &e.Group, (*string)(&e.Reason)}
}

func appendString(data []byte, text string) []byte {
	return append(binary.AppendVarint(data, int64(len(text))), text...)
}

func appendFloat(data []byte, value float64) []byte {
	return binary.AppendVarint(data, int64(math.Float64bits(value)))
}

// ErrMalformed reports that encoded entries cannot be decoded.
var ErrMalformed = errors.New("decode ledger entries: malformed data")

// Decode appends the entries encoded in data to entries. On failure Decode appends nothing and returns codec.ErrNewerFormat
// or ErrMalformed.
func Decode(entries []Entry, data []byte) ([]Entry, error) {
	switch {
	case len(data) == 0:
		return entries, nil
	case data[0] > formatVersion:
		return entries, codec.ErrNewerFormat
	}
	decoder, initialCount := entryDecoder{data: data, dataString: string(data), offset: 1, hasFailed: data[0] == 0}, len(entries)
	for decoder.offset < len(data) && !decoder.hasFailed {
		entries = append(entries, Entry{})
		entry := &entries[len(entries)-1]
		for _, text := range entry.listStringFields() {
			*text = decoder.readString()
		}
		entry.FirstRequestMs = decoder.readVarint()
		entry.LastRequestMs, entry.Branch, entry.Round = entry.FirstRequestMs+decoder.readVarint(), uint64(decoder.readVarint()), uint64(decoder.readVarint())
		for remainingCount := decoder.readVarint(); remainingCount > 0 && !decoder.hasFailed; remainingCount-- {
			entry.DisabledCapabilities = append(entry.DisabledCapabilities, decoder.readString())
		}
		for _, number := range entry.listIntegerFields() {
			*number = decoder.readVarint()
		}
		for _, cost := range entry.listCostFields() {
			*cost = decoder.readFloat()
		}
		if data[0] > 1 {
			entry.HoldoutFraction = decoder.readFloat()
		}
	}
	if decoder.hasFailed {
		return entries[:initialCount], ErrMalformed
	}
	return entries, nil
}

// entryDecoder reads the fields of encoded entries in sequence. hasFailed stays set after the first invalid field.
type entryDecoder struct {
	data []byte
	// dataString is a copy of data. Every decoded string is a substring of dataString, which avoids one allocation per
	// string.
	dataString string
	offset     int
	hasFailed  bool
}

func (d *entryDecoder) readVarint() int64 {
	number, sizeBytes := binary.Varint(d.data[d.offset:])
	if sizeBytes <= 0 {
		d.hasFailed = true
		return 0
	}
	d.offset += sizeBytes
	return number
}

func (d *entryDecoder) readFloat() float64 {
	value := math.Float64frombits(uint64(d.readVarint()))
	d.hasFailed = d.hasFailed || math.IsNaN(value) || math.IsInf(value, 0)
	return value
}

func (d *entryDecoder) readString() string {
	sizeBytes := d.readVarint()
	if sizeBytes < 0 || sizeBytes > int64(len(d.data)-d.offset) {
		d.hasFailed = true
		return ""
	}
	d.offset += int(sizeBytes)
	return d.dataString[d.offset-int(sizeBytes) : d.offset]
}
