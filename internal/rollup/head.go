package rollup

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"

	"github.com/nats-io/nuid"
	"github.com/zeebo/xxh3"

	"github.com/secateur/secateur/internal/codec"
	"github.com/secateur/secateur/internal/ledger"
	"github.com/secateur/secateur/internal/wire"
)

const (
	// HeadName is the name of the value that stores a shard's head. Every shard with totals has this value.
	HeadName    = "totals.head"
	headVersion = 1
)

// head is the root record of a shard's totals, which cover the log up to Cursor.
type head struct {
	Version int    `json:"v"`
	Cursor  Cursor `json:"cursor"`
	// RecentSums holds the encoded sums that are not yet in a segment.
	RecentSums []byte `json:"recent,omitempty"`
	// Segments is ordered oldest first.
	Segments []segment `json:"segments,omitempty"`

	revision uint64
}

// segment references an immutable list of sums, stored in one or more parts.
type segment struct {
	Name      string `json:"name"`
	SizeBytes int    `json:"size"`
	Checksum  uint64 `json:"sum"`
	// LastRequestMs is the Unix timestamp of the latest request in the segment.
	LastRequestMs int64 `json:"last"`
}

func readHead(ctx context.Context, shard Shard) (*head, error) {
	data, revision, err := shard.Get(ctx, HeadName)
	shardHead := &head{revision: revision}
	if err != nil || revision == 0 {
		return shardHead, err
	}
	if err = wire.UnmarshalStored(data, shardHead); shardHead.Version > headVersion {
		err = codec.ErrNewerFormat
	}
	return shardHead, translateDecodeError(err)
}

// translateDecodeError adds an upgrade hint to codec.ErrNewerFormat, and maps any other decoding error to ErrDamaged.
func translateDecodeError(err error) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, codec.ErrNewerFormat):
		return fmt.Errorf("read ledger: %w; upgrade this worker or command", err)
	}
	return ErrDamaged
}

func (h *head) write(ctx context.Context, shard Shard) error {
	h.Version = headVersion
	data, err := wire.Msgpack.Marshal(h)
	if err != nil {
		return err
	}
	return shard.Put(ctx, HeadName, data, h.revision)
}

// formatPartName returns the value name of a segment part. The suffix is never a bare number, because workers delete
// such values as blobs of a removed session.
func (s segment) formatPartName(partIndex int) string {
	return s.Name + ".part" + strconv.Itoa(partIndex)
}

// writeSegment stores sums as a new segment. The result has its Name set even on error, so that the caller can delete
// the written parts.
func writeSegment(ctx context.Context, shard Shard, sums []ledger.Entry) (segment, error) {
	data := ledger.Encode(sums)
	newSegment := segment{Name: nuid.Next(), SizeBytes: len(data), Checksum: xxh3.Hash(data)}
	for i := range sums {
		newSegment.LastRequestMs = max(newSegment.LastRequestMs, sums[i].LastRequestMs)
	}
	for partIndex, part := range slices.Collect(slices.Chunk(data, shard.MaxValueBytes())) {
		if err := shard.Put(ctx, newSegment.formatPartName(partIndex), part, 0); err != nil {
			return newSegment, err
		}
	}
	return newSegment, nil
}

// read loads and decodes the segment. read returns ErrDamaged on a checksum mismatch, which also occurs if a newer head
// has replaced the segment.
func (s segment) read(ctx context.Context, shard Shard) ([]ledger.Entry, error) {
	var data []byte
	for partIndex := 0; len(data) < s.SizeBytes; partIndex++ {
		part, _, err := shard.Get(ctx, s.formatPartName(partIndex))
		if err != nil {
			return nil, err
		}
		if len(part) == 0 {
			break
		}
		data = append(data, part...)
	}
	if xxh3.Hash(data) != s.Checksum {
		return nil, ErrDamaged
	}
	const typicalEntryBytes = 96 // estimates the entry count, only to preallocate the slice
	sums, err := ledger.Decode(make([]ledger.Entry, 0, len(data)/typicalEntryBytes), data)
	return sums, translateDecodeError(err)
}
