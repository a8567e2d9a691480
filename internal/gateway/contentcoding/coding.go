// Package contentcoding decodes HTTP content codings: gzip, deflate, brotli and zstd. NewReader returns the decoder,
// and ComputeWindowBytes estimates its memory use.
package contentcoding

import (
	"fmt"
	"io"
	"strings"

	"github.com/andybalholm/brotli"
	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zlib"
	"github.com/klauspost/compress/zstd"
)

// maxZstdWindowBytes prevents a small zstd input from forcing a large allocation. It is the largest window that the
// zstd command accepts by default.
const maxZstdWindowBytes = 128 << 20

// IsIdentity reports whether the Content-Encoding value encoding denotes unencoded content.
func IsIdentity(encoding string) bool {
	return encoding == "" || strings.EqualFold(encoding, "identity")
}

// NewReader returns a decoder of r for the Content-Encoding value encoding. The decoder reads r only during calls of
// its own methods, and returns decoded data without waiting for more input.
func NewReader(encoding string, r io.Reader) (io.ReadCloser, error) {
	if IsIdentity(encoding) {
		return io.NopCloser(r), nil
	}
	switch strings.ToLower(encoding) {
	case "gzip", "x-gzip":
		reader, err := gzip.NewReader(r)
		if err != nil {
			return nil, err
		}
		// Checking for a second gzip member would delay the end of the first member.
		reader.Multistream(false)
		return reader, nil
	case "deflate":
		return zlib.NewReader(r)
	case "br":
		return io.NopCloser(brotli.NewReader(r)), nil
	case "zstd":
		reader, err := zstd.NewReader(r, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(maxZstdWindowBytes))
		if err != nil {
			return nil, err
		}
		return reader.IOReadCloser(), nil
	}
	return nil, fmt.Errorf("unknown Content-Encoding %q", encoding)
}
