package store

import (
	"cmp"
	"errors"

	"github.com/secateur/secateur/internal/codec"
	"github.com/secateur/secateur/internal/wire"
)

// formatVersion is the format version of written envelopes. All earlier versions are readable.
const formatVersion = 2

// logEnvelope is the encoded form of one log message: a record with its ledger entries and new bodies.
type logEnvelope struct {
	Version int `json:"v"`
	// Ledger holds the record's ledger entries. It must remain the second field, because extractLedgerEntries reads it
	// at a fixed offset.
	Ledger []byte `json:"ledger,omitempty"`
	// Number is the record's 1-based index in the session. It is 0 in a tombstone, which ends the session.
	Number uint64 `json:"n"`
	// PreviousSequence is the stream sequence of the preceding message on the subject.
	PreviousSequence uint64 `json:"prev,omitempty"`
	// PreviousChecksum is the low 32 bits of the preceding message's checksum, or 0. It detects sequence reuse by a
	// server that lost the end of a file.
	PreviousChecksum uint32  `json:"after,omitempty"`
	Record           payload `json:"record"`
	// Bodies lists the messages that are concatenated in Contents.
	Bodies   []bodyEntry `json:"bodies,omitempty"`
	Contents *payload    `json:"contents,omitempty"`
	// UncompressedBytes is the total size of the bodies if Contents is compressed, and 0 otherwise.
	UncompressedBytes int `json:"inflated,omitempty"`
}

type bodyEntry struct {
	_msgpack struct{} `msgpack:",as_array"` //nolint:unused // read by the encoder
	Digest   wire.Digest
	Size     int
}

// payload holds either inline bytes or a reference to a blob.
type payload struct {
	Data []byte   `json:"data,omitempty"`
	Blob *blobRef `json:"blob,omitempty"`
}

func (p *payload) countBytes() int {
	switch {
	case p == nil:
		return 0
	case p.Blob != nil:
		return p.Blob.Size
	}
	return len(p.Data)
}

func (e *logEnvelope) isTombstone() bool { return e.Number == 0 }

// isSuccessorOf reports whether the record was computed from the state at position.
func (e *logEnvelope) isSuccessorOf(position Position) bool {
	return e.Number == position.Number+1 && (e.PreviousChecksum == 0 || e.PreviousChecksum == uint32(position.checksum))
}

func (e *logEnvelope) encode() ([]byte, error) {
	e.Version = formatVersion
	// The capacity is an estimate: 192 bytes for the keys and scalar fields, and 16 per body entry.
	capacity := 192 + len(e.Ledger) + len(e.Record.Data) + 16*len(e.Bodies)
	if e.Contents != nil {
		capacity += len(e.Contents.Data)
	}
	return wire.Msgpack.Append(make([]byte, 0, capacity), e)
}

// decodeEnvelope decodes and validates a log message. An error other than codec.ErrNewerFormat is a cause for
// newDamagedError: its text completes the sentence "the record ...", quotes no record content, and must not change.
func decodeEnvelope(data []byte) (*logEnvelope, error) {
	var envelope logEnvelope
	err := wire.UnmarshalStored(data, &envelope)
	if err != nil && envelope.Version == 0 { // decoding may have failed before the version field
		var header struct {
			Version int `json:"v"`
		}
		_ = wire.Msgpack.Unmarshal(data, &header)
		envelope.Version = header.Version
	}
	switch {
	case envelope.Version > formatVersion, envelope.Version == formatVersion && errors.Is(err, codec.ErrNewerFormat):
		return nil, codec.ErrNewerFormat
	case err != nil || envelope.Version < 1:
		return nil, errors.New("cannot be decoded")
	}
	if envelope.UncompressedBytes < 0 || envelope.UncompressedBytes > maxUncompressedBytes {
		return nil, errors.New("cannot be decoded")
	}
	remainingBytes := cmp.Or(envelope.UncompressedBytes, envelope.Contents.countBytes())
	for _, body := range envelope.Bodies {
		if body.Size < 0 || body.Size > remainingBytes {
			return nil, errors.New("lists more bodies than it holds")
		}
		remainingBytes -= body.Size
	}
	return &envelope, nil
}
