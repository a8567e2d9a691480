package proxy

import (
	"errors"
	"math/bits"
	"sync"
	"sync/atomic"
)

var errOverBudget = errors.New("request bodies in memory exceed --body-budget; retry shortly")

// A memoryBudget bounds the memory of all request bodies. Each request reserves bytes through its budgetReservation before
// it allocates them. A reservation over the limit fails immediately with errOverBudget instead of waiting.
type memoryBudget struct {
	limitBytes int64
	usedBytes  atomic.Int64
}

// A budgetReservation tracks one request's share of a memoryBudget. It is not safe for concurrent use.
type budgetReservation struct {
	budget    *memoryBudget
	usedBytes int64
}

// canReserveBytes reports whether extraBytes fit into a budget that has totalBytes in use. The only request in progress may
// exceed the limit, because a retry could not succeed either.
func (r *budgetReservation) canReserveBytes(totalBytes int64, extraBytes int) bool {
	return totalBytes == r.usedBytes || int64(extraBytes) <= r.budget.limitBytes-totalBytes
}

func (r *budgetReservation) hasCapacity(sizeBytes int) bool {
	return r.canReserveBytes(r.budget.usedBytes.Load(), sizeBytes)
}

// canPreallocate reports whether sizeBytes may be allocated before the data arrives. Preallocation stops at an eighth
// of the limit, so that stalled uploads leave most of the budget to other requests.
func (r *budgetReservation) canPreallocate(sizeBytes int) bool {
	return r.budget.usedBytes.Load()+int64(sizeBytes) <= min(r.budget.limitBytes/8, maxBodyBytes)
}

func (r *budgetReservation) reserveBytes(sizeBytes int) error {
	for {
		totalBytes := r.budget.usedBytes.Load()
		if !r.canReserveBytes(totalBytes, sizeBytes) {
			return errOverBudget
		}
		if r.budget.usedBytes.CompareAndSwap(totalBytes, totalBytes+int64(sizeBytes)) {
			r.usedBytes += int64(sizeBytes)
			return nil
		}
	}
}

func (r *budgetReservation) releaseBytes(sizeBytes int) {
	r.usedBytes -= int64(sizeBytes)
	r.budget.usedBytes.Add(-int64(sizeBytes))
}

// A buffer is memory whose capacity is reserved in a budgetReservation.
type buffer struct{ bytes []byte }

func (b *buffer) Bytes() []byte { return b.bytes }

// bufferPools has one pool for each power of two, so that a small body never takes a large buffer.
var bufferPools [bits.UintSize]sync.Pool

func selectBufferPool(sizeBytes int) *sync.Pool {
	return &bufferPools[bits.Len(uint(max(sizeBytes, 1)-1))]
}

// acquireBuffer returns an empty buffer with a capacity of at least sizeBytes.
func (r *budgetReservation) acquireBuffer(sizeBytes int) (*buffer, error) {
	if buf, _ := selectBufferPool(sizeBytes).Get().(*buffer); buf != nil && cap(buf.bytes) >= sizeBytes {
		if r.reserveBytes(cap(buf.bytes)) == nil {
			return buf, nil
		}
		selectBufferPool(sizeBytes).Put(buf)
	}
	// Add up to an eighth within the size class, so that the session's next, slightly longer request can reuse the
	// buffer.
	sizeBytes = min(sizeBytes+sizeBytes/8, 1<<bits.Len(uint(max(sizeBytes, 1)-1)))
	if err := r.reserveBytes(sizeBytes); err != nil {
		return nil, err
	}
	return &buffer{make([]byte, 0, sizeBytes)}, nil
}

// releaseBuffers returns buffers to their pools and their capacity to the budget. No references into them may remain.
func (r *budgetReservation) releaseBuffers(buffers ...*buffer) {
	for _, buf := range buffers {
		r.releaseBytes(cap(buf.bytes))
		buf.bytes = buf.bytes[:0]
		selectBufferPool(cap(buf.bytes)).Put(buf)
	}
}
