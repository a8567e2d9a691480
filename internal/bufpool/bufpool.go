// Package bufpool pools Buffer values for the duration of one request. Allocating new memory for every copy of a turn
// would evict the program's working set from the CPU caches.
package bufpool

import "sync"

// maxPooledBytes is the largest capacity that the pool retains, so that one large message does not pin its memory.
const maxPooledBytes = 128 << 10

var pool = sync.Pool{New: func() any { return new(Buffer) }}

// Buffer is a byte slice obtained from Get.
type Buffer struct{ Bytes []byte }

// Get returns an empty buffer with a capacity of at least minCapacity bytes.
func Get(minCapacity int) *Buffer {
	if minCapacity > maxPooledBytes {
		return &Buffer{make([]byte, 0, minCapacity)}
	}
	buffer := pool.Get().(*Buffer)
	if cap(buffer.Bytes) < minCapacity {
		buffer.Bytes = make([]byte, 0, min(2*minCapacity, maxPooledBytes))
	}
	return buffer
}

// Release returns b to the pool. The caller must not retain any reference to b.Bytes.
func (b *Buffer) Release() {
	if cap(b.Bytes) <= maxPooledBytes {
		b.Bytes = b.Bytes[:0]
		pool.Put(b)
	}
}
