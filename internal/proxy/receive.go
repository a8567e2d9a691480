package proxy

import (
	"bytes"
	"errors"
	"io"
	"net/http"
	"time"

	"github.com/secateur/secateur/internal/gateway/contentcoding"
)

const (
	// maxBodyBytes bounds the buffered size of a request, both before and after decompression.
	maxBodyBytes = 32 << 20
	// chunkBytes is the allocation step for a body, and the minimum that must arrive within one BodyTimeout.
	chunkBytes = 32 << 10
	// preallocationFactor is the maximum ratio of declared to received size at which a body gets its full buffer. The
	// bytes received until then are copied, so a smaller factor slows every request.
	preallocationFactor = 4
	// timeoutsPerBody limits the total upload time, in multiples of BodyTimeout, for an upload that barely meets the
	// minimum rate.
	timeoutsPerBody = 15
)

var errBodyTooLarge = errors.New("request body exceeds the size limit for pruning")

// receiveBody reads and decompresses the body of r. After errBodyTooLarge the payload holds the bytes that were read.
func (p *payload) receiveBody(w http.ResponseWriter, r *http.Request, timeout time.Duration) (err error) {
	switch {
	case r.ContentLength > maxBodyBytes:
		return errBodyTooLarge
	case !p.reservation.hasCapacity(int(r.ContentLength)):
		return errOverBudget
	}
	controller := http.NewResponseController(w)
	bodyReader := &minRateReader{Reader: r.Body, controller: controller, timeout: timeout, finalDeadline: time.Now().Add(timeoutsPerBody * timeout)}
	p.rawBody, err = p.readAll(bodyReader, int(r.ContentLength))
	_ = controller.SetReadDeadline(time.Time{}) // This fails only if no deadline could be set.
	if err != nil {
		return err
	}
	if encoding := r.Header.Get("Content-Encoding"); !contentcoding.IsIdentity(encoding) {
		return p.decompressBody(encoding)
	}
	p.text = p.rawBody.bytes
	return nil
}

func (p *payload) decompressBody(encoding string) error {
	windowBytes := contentcoding.ComputeWindowBytes(encoding, p.rawBody.bytes)
	if err := p.reservation.reserveBytes(windowBytes); err != nil {
		return err
	}
	defer p.reservation.releaseBytes(windowBytes)
	decoder, err := contentcoding.NewReader(encoding, bytes.NewReader(p.rawBody.bytes))
	if err != nil {
		p.decodeErr = err
		return nil
	}
	defer decoder.Close()
	startIndex := len(p.buffers)
	decodedBuffer, err := p.readAll(decoder, -1)
	if err == nil {
		p.text = decodedBuffer.bytes
		return nil
	}
	p.releaseBuffersFrom(startIndex)
	if errors.Is(err, errBodyTooLarge) || errors.Is(err, errOverBudget) {
		return err
	}
	p.decodeErr = err
	return nil
}

// shouldPreallocate reports whether to allocate declaredBytes, which is negative if the length is unknown. It does so
// if:
//   - the body fits into one chunk;
//   - at least one part in preallocationFactor has been received; or
//   - some data has been received and the budget is nearly unused.
func (p *payload) shouldPreallocate(declaredBytes, receivedBytes int) bool {
	isSizeConfirmed := declaredBytes <= max(receivedBytes*preallocationFactor, chunkBytes)
	return declaredBytes >= 0 && (isSizeConfirmed || receivedBytes > 0 && p.reservation.canPreallocate(declaredBytes))
}

// readAll reads all of r into one buffer. It allocates chunks until shouldPreallocate accepts declaredBytes or r ends,
// and then copies them into the final buffer.
func (p *payload) readAll(r io.Reader, declaredBytes int) (*buffer, error) {
	startIndex, receivedBytes, isEOF := len(p.buffers), 0, false
	for !isEOF && !p.shouldPreallocate(declaredBytes, receivedBytes) {
		chunk, err := p.acquireBuffer(chunkBytes)
		if err == nil {
			isEOF, err = chunk.fillFrom(r, chunkBytes)
		}
		if err != nil {
			return nil, err
		}
		if receivedBytes += len(chunk.bytes); receivedBytes > maxBodyBytes {
			return nil, errBodyTooLarge
		}
	}
	sizeBytes := max(declaredBytes, receivedBytes)
	bodyBuffer, err := p.reservation.acquireBuffer(sizeBytes)
	if err != nil {
		return nil, err
	}
	for _, chunk := range p.buffers[startIndex:] {
		bodyBuffer.bytes = append(bodyBuffer.bytes, chunk.bytes...)
	}
	p.releaseBuffersFrom(startIndex)
	p.buffers = append(p.buffers, bodyBuffer)
	_, err = bodyBuffer.fillFrom(r, sizeBytes)
	return bodyBuffer, err
}

// fillFrom reads from r until the buffer holds sizeBytes. Unlike io.ReadFull, it distinguishes EOF from a truncated
// body.
func (b *buffer) fillFrom(r io.Reader, sizeBytes int) (isEOF bool, err error) {
	for len(b.bytes) < sizeBytes && err == nil {
		var n int
		n, err = r.Read(b.bytes[len(b.bytes):sizeBytes])
		b.bytes = b.bytes[:len(b.bytes)+n]
	}
	if errors.Is(err, io.EOF) {
		return true, nil
	}
	return false, err
}

// A minRateReader fails with os.ErrDeadlineExceeded if chunkBytes do not arrive within timeout, or at finalDeadline.
type minRateReader struct {
	io.Reader
	controller    *http.ResponseController
	timeout       time.Duration
	finalDeadline time.Time
	// pendingBytes must still arrive before the read deadline is extended.
	pendingBytes int
}

func (r *minRateReader) Read(buf []byte) (int, error) {
	if r.pendingBytes <= 0 {
		r.pendingBytes = chunkBytes
		// This fails only for a ResponseWriter without a connection.
		_ = r.controller.SetReadDeadline(time.Now().Add(min(r.timeout, time.Until(r.finalDeadline))))
	}
	n, err := r.Reader.Read(buf)
	r.pendingBytes -= n
	return n, err
}
