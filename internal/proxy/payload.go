package proxy

import (
	"io"
	"net"
	"net/http"
	"slices"
	"sync"
)

// A payload is a request body held in buffers that are reserved in the memory budget. Each attempt reads it through a
// payloadReader. The buffers are freed once the payload is finalized and no reader is open, or immediately by release.
type payload struct {
	rawBody *buffer
	// text is the decompressed rawBody, unless decompression failed with decodeErr.
	text      []byte
	decodeErr error

	// A transport may still read after the response has begun or ended. From the first attachBody call, mu guards the
	// fields below.
	mu          sync.Mutex
	reservation budgetReservation
	buffers     []*buffer
	// attemptBodies holds the segments of each attempt. Requests refer to them by index, because a response keeps its
	// request reachable.
	attemptBodies [][][]byte
	// readers are the readers that are still open.
	readers []*payloadReader
	// isFinalized is set once no further attempt will be made.
	isFinalized bool
}

func (p *payload) acquireBuffer(sizeBytes int) (*buffer, error) {
	buf, err := p.reservation.acquireBuffer(sizeBytes)
	if err == nil {
		p.buffers = append(p.buffers, buf)
	}
	return buf, err
}

func (p *payload) releaseBuffersFrom(startIndex int) {
	p.reservation.releaseBuffers(p.buffers[startIndex:]...)
	p.buffers = slices.Delete(p.buffers, startIndex, len(p.buffers))
}

// finalize frees the memory as soon as the transport has finished reading the body that it is sending.
func (p *payload) finalize() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.isFinalized = true
	p.freeIfUnused()
}

// release frees the memory immediately, and makes open readers fail.
func (p *payload) release() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, reader := range p.readers {
		reader.segments, reader.err = nil, http.ErrBodyReadAfterClose
	}
	p.isFinalized, p.readers = true, nil
	p.freeIfUnused()
}

func (p *payload) freeIfUnused() {
	if p.isFinalized && len(p.readers) == 0 {
		p.rawBody, p.text, p.attemptBodies = nil, nil, nil
		p.releaseBuffersFrom(0)
	}
}

// attachBody sets the body of outbound to segments, which may alias the payload's buffers.
func (p *payload) attachBody(outbound *http.Request, segments [][]byte) {
	outbound.ContentLength, outbound.TransferEncoding = 0, nil
	for _, segment := range segments {
		outbound.ContentLength += int64(len(segment))
	}
	if outbound.ContentLength == 0 {
		outbound.Body = nil
		return
	}
	bodyIndex := p.addAttemptBody(segments)
	outbound.Body = p.openReader(bodyIndex)
	outbound.GetBody = func() (io.ReadCloser, error) { return p.openReader(bodyIndex), nil }
}

// restoreRequest returns a copy of an oversized request whose body is the buffered prefix followed by the unread
// remainder. It finalizes the payload.
func (p *payload) restoreRequest(r *http.Request) *http.Request {
	var segments [][]byte
	for _, buf := range p.buffers {
		segments = append(segments, buf.bytes)
	}
	restoredRequest := *r
	restoredRequest.Body = io.NopCloser(io.MultiReader(p.openReader(p.addAttemptBody(segments)), r.Body))
	p.finalize()
	return &restoredRequest
}

func (p *payload) addAttemptBody(segments [][]byte) (bodyIndex int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.attemptBodies = append(p.attemptBodies, segments)
	return len(p.attemptBodies) - 1
}

func (p *payload) openReader(bodyIndex int) *payloadReader {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.isFinalized {
		return &payloadReader{payload: p, err: http.ErrBodyReadAfterClose}
	}
	reader := &payloadReader{payload: p, segments: slices.Clone(p.attemptBodies[bodyIndex])}
	p.readers = append(p.readers, reader)
	return reader
}

type payloadReader struct {
	payload  *payload
	segments net.Buffers
	// err is set once the reader is exhausted or closed.
	err error
}

func (r *payloadReader) Read(buf []byte) (int, error) {
	r.payload.mu.Lock()
	defer r.payload.mu.Unlock()
	if r.err != nil {
		return 0, r.err
	}
	n, err := r.segments.Read(buf)
	if err != nil {
		r.closeWithError(err)
	}
	return n, err
}

func (r *payloadReader) Close() error {
	r.payload.mu.Lock()
	defer r.payload.mu.Unlock()
	r.closeWithError(http.ErrBodyReadAfterClose)
	return nil
}

func (r *payloadReader) closeWithError(err error) {
	owner := r.payload
	r.segments, r.err = nil, err
	owner.readers = slices.DeleteFunc(owner.readers, func(reader *payloadReader) bool { return reader == r })
	owner.freeIfUnused()
}
