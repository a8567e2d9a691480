package lru_test

import (
	"testing"

	"github.com/secateur/secateur/internal/lru"
)

func TestCache_EvictsToStayWithinMaxBytes(t *testing.T) {
	cache := lru.New[string, int](10)
	assertContents := func(step string, expectedBytes int, expectedKeys ...string) {
		t.Helper()
		if cache.Bytes() != expectedBytes || cache.Len() != len(expectedKeys) {
			t.Fatalf("%s: cache has %d values of %d bytes, expected %d values of %d bytes", step, cache.Len(), cache.Bytes(), len(expectedKeys), expectedBytes)
		}
		for _, key := range expectedKeys {
			if _, ok := cache.Get(key); !ok {
				t.Fatalf("%s: Get(%s) missed, expected a hit", step, key)
			}
		}
	}
	cache.Put("a", 1, 4)
	cache.Put("b", 2, 4)
	assertContents("both fit", 8, "b", "a")
	cache.Put("c", 3, 4)
	assertContents("the least recently used value is evicted", 8, "a", "c")
	cache.Put("a", 4, 6)
	assertContents("a replacement counts once", 10, "a", "c")
	if value, _ := cache.Get("a"); value != 4 {
		t.Fatalf("Get(\"a\") = %d after replacement, expected 4", value)
	}
	cache.Put("a", 5, 11)
	assertContents("an oversized value only removes its predecessor", 4, "c")
	cache.Remove("c")
	assertContents("removal", 0)
}
