package contentcoding

import (
	"strings"

	"github.com/klauspost/compress/zstd"
)

// maxBrotliWindowBytes is the largest window that the brotli format allows.
const maxBrotliWindowBytes = 16 << 20

// ComputeWindowBytes returns the size of the window that a decoder allocates for content, in addition to its output. It
// returns 0 for encodings whose window is small.
func ComputeWindowBytes(encoding string, content []byte) int {
	switch strings.ToLower(encoding) {
	case "br":
		return maxBrotliWindowBytes
	case "zstd":
		var header zstd.Header
		if header.Decode(content) != nil {
			return 0
		}
		if header.SingleSegment {
			header.WindowSize = header.FrameContentSize
		}
		return int(min(header.WindowSize, maxZstdWindowBytes))
	}
	return 0
}
