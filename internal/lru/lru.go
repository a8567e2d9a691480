// Package lru provides Cache, a least-recently-used cache that is bounded in bytes and safe for concurrent use.
package lru

import (
	"math"
	"sync"

	"github.com/hashicorp/golang-lru/v2/simplelru"
)

// Cache evicts its least recently used values to keep their total size within maxBytes. The caller supplies the size of
// each value.
type Cache[K comparable, V any] struct {
	maxBytes int

	mu         sync.Mutex
	totalBytes int
	entries    *simplelru.LRU[K, entry[V]]
}

type entry[V any] struct {
	value     V
	sizeBytes int
}

// New returns an empty cache with a capacity of maxBytes.
func New[K comparable, V any](maxBytes int) *Cache[K, V] {
	cache := &Cache[K, V]{maxBytes: max(maxBytes, 0)}
	// NewLRU fails only for a size that is not positive.
	cache.entries, _ = simplelru.NewLRU(math.MaxInt, func(_ K, evictedEntry entry[V]) { cache.totalBytes -= evictedEntry.sizeBytes })
	return cache
}

// Get returns the value of key and marks it as most recently used.
func (c *Cache[K, V]) Get(key K) (V, bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	cachedEntry, ok := c.entries.Get(key)
	return cachedEntry.value, ok
}

// Put sets the value of key. If sizeBytes exceeds the capacity, Put only removes the previous value, so that one value
// cannot evict all others.
func (c *Cache[K, V]) Put(key K, value V, sizeBytes int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if sizeBytes > c.maxBytes {
		c.entries.Remove(key)
		return
	}
	replacedEntry, _ := c.entries.Peek(key)
	c.entries.Add(key, entry[V]{value, sizeBytes})
	c.totalBytes += sizeBytes - replacedEntry.sizeBytes
	for c.totalBytes > c.maxBytes {
		c.entries.RemoveOldest()
	}
}

// Remove deletes the value of key, if there is one.
func (c *Cache[K, V]) Remove(key K) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.entries.Remove(key)
}

// Keys returns the keys, the least recently used first.
func (c *Cache[K, V]) Keys() []K {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.entries.Keys()
}

// Bytes returns the total size of the cached values.
func (c *Cache[K, V]) Bytes() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.totalBytes
}

// Len returns the number of cached values.
func (c *Cache[K, V]) Len() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.entries.Len()
}
