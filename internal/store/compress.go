package store

import (
	"github.com/klauspost/compress/s2"

	"github.com/secateur/secateur/internal/wire"
)

// Workers compress bodies, and stream compression is off, for two reasons. A server blocks a stream's writes while it
// compresses a block. And after a crash under sync_interval: always, nats-server 2.15.3 appends uncompressed records to
// the compressed last block of a replicated stream, which is unreadable at the next start.

// maxUncompressedBytes bounds the allocation that a corrupt record can cause in a reader.
const maxUncompressedBytes = 2 * wire.MaxMessageBytes

// computeCompressBufferSize returns the scratch capacity that compressBodies needs to compress uncompressedBytes
// without allocating.
func computeCompressBufferSize(uncompressedBytes int) int {
	return s2.MaxEncodedLen(min(uncompressedBytes, maxUncompressedBytes))
}

// compressBodies returns data compressed with S2, in scratch if that is large enough, and len(data). It returns data
// and 0 if compression saves nothing or data exceeds maxUncompressedBytes.
func compressBodies(scratch, data []byte) (_ []byte, uncompressedBytes int) {
	if len(data) <= maxUncompressedBytes {
		if compressedData := s2.Encode(scratch[:cap(scratch)], data); len(compressedData) < len(data) { //nolint:staticcheck // S2 is the stored format, and released workers cannot read its successor MinLZ
			return compressedData, len(data)
		}
	}
	return data, 0
}

func decompressBodies(compressedData []byte, uncompressedBytes int) ([]byte, error) {
	if declaredBytes, err := s2.DecodedLen(compressedData); err != nil || declaredBytes != uncompressedBytes {
		return nil, errBlobLost
	}
	data, err := s2.Decode(nil, compressedData)
	if err != nil {
		return nil, errBlobLost
	}
	return data, nil
}
