package store

import (
	"fmt"
	"strconv"
	"testing"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/secateur/secateur/internal/synthetic"
	"github.com/secateur/secateur/internal/testkit/check"
)

// BenchmarkBlobs compares the blob stream with a JetStream Object Store, which is the basis for using a plain stream.
func BenchmarkBlobs(b *testing.B) {
	for _, sizeBytes := range []int{100 << 10, 1 << 20} {
		store, ctx, data := newStore(b, ""), b.Context(), synthetic.New(1).GenerateUserMessage(sizeBytes)
		objectStore := check.Must(store.js.CreateObjectStore(ctx, jetstream.ObjectStoreConfig{Bucket: "compared", Compression: true}))
		var blobPayload payload
		var objectName string
		writeCount := 0
		for _, benchmark := range []struct {
			name string
			run  func()
		}{
			{"write/blob", func() {
				writeCount++
				copy(data, strconv.Itoa(writeCount))
				blobPayload = check.Must(store.packPayload(ctx, "a", data, 0))
			}},
			{"write/object", func() {
				writeCount++
				objectName = strconv.Itoa(writeCount)
				check.Must(objectStore.PutBytes(ctx, objectName, data))
			}},
			{"read/blob", func() { check.Must(store.unpackPayload(ctx, "a", blobPayload)) }},
			{"read/object", func() { check.Must(objectStore.GetBytes(ctx, objectName)) }},
		} {
			benchmark.run() // write once, so that a read benchmark can run alone
			b.Run(fmt.Sprintf("%dKB/%s", sizeBytes>>10, benchmark.name), func(b *testing.B) {
				for b.Loop() {
					benchmark.run()
				}
			})
		}
	}
}
