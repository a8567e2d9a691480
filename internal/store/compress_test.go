package store

import (
	"bytes"
	"testing"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/secateur/secateur/internal/synthetic"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/wire"
)

func TestLayout_DisablesServerCompression(t *testing.T) {
	for _, replicaCount := range []int{1, 3} {
		layout := Layout{ReplicaCount: replicaCount, ShardCount: 1}
		for _, stream := range layout.buildShardConfigs() {
			if stream.Compression != jetstream.NoCompression || layout.buildBucketConfig().Compression {
				t.Errorf("replicas = %d: stream %s or the bucket has compression enabled, expected none", replicaCount, stream.Name)
			}
		}
	}
}

func TestAppend_CompressesBodies(t *testing.T) {
	store, ctx, history := newStore(t, ""), t.Context(), synthetic.GenerateSession(1, 600<<10)
	session := NewSession("a")
	for _, messageCount := range []int{3, len(history)} { // the first append stores bodies inline, the second in a blob
		check.NoError(t, store.Append(ctx, session, computeStep(session, history[:messageCount])))
	}
	if totalBytes := countStoredBytes(t, store); totalBytes > 400<<10 {
		t.Errorf("stored bytes = %d for 600 KiB of text, expected at most 400 KiB", totalBytes)
	}
	bodies := check.Must(store.ReadBodies(ctx, "a", session.State.ListDigests()))
	for i, message := range history {
		if !bytes.Equal(bodies[wire.ComputeDigest(message)], message) {
			t.Fatalf("stored body of message %d differs from the original", i)
		}
	}
}

func TestDecompressBodies_RejectsWrongSize(t *testing.T) {
	compressedData, uncompressedBytes := compressBodies(nil, make([]byte, 1000))
	for _, wrongSize := range []int{uncompressedBytes - 1, uncompressedBytes + 1} {
		if _, err := decompressBodies(compressedData, wrongSize); err == nil {
			t.Errorf("decompressBodies accepted %d bytes with expected size %d, expected an error", uncompressedBytes, wrongSize)
		}
	}
}
