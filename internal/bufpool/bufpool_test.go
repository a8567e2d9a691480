package bufpool

import "testing"

func TestGet_ReturnsEmptyBufferWithCapacity(t *testing.T) {
	for _, size := range []int{0, 10, 4000, 10, maxPooledBytes, maxPooledBytes + 1, 10} {
		buffer := Get(size)
		if len(buffer.Bytes) != 0 || cap(buffer.Bytes) < size || cap(buffer.Bytes) > max(size, maxPooledBytes) {
			t.Fatalf("Get(%d) has length %d and capacity %d, expected length 0 and a sufficient, bounded capacity", size, len(buffer.Bytes), cap(buffer.Bytes))
		}
		buffer.Bytes = append(buffer.Bytes, make([]byte, size)...)
		buffer.Release()
	}
}
