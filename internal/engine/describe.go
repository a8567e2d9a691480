package engine

import (
	"cmp"
	"runtime"
	"sync"

	"github.com/secateur/secateur/internal/descriptor"
	"github.com/secateur/secateur/internal/format"
	"github.com/secateur/secateur/internal/wire"
)

// A page of an initial upload is parsed in up to maxChunks goroutines, each with about minChunkBytes or more.
const (
	// minChunkBytes trades latency against goroutine overhead: a page below twice this size is processed on the calling
	// goroutine.
	minChunkBytes = 128 << 10
	// maxChunks bounds the cores that one request occupies. A higher value shortens a large upload, but leaves fewer
	// cores to concurrent requests.
	maxChunks = 4
)

// processInChunks partitions messages into contiguous ranges and calls processRange on each, concurrently if the
// messages are large. It returns the error of the first range that fails.
func processInChunks(messages [][]byte, processRange func(startIndex, endIndex int) error) error {
	totalBytes := 0
	for _, message := range messages {
		totalBytes += len(message)
	}
	chunkCount := min(totalBytes/minChunkBytes, maxChunks, len(messages))
	if chunkCount < 2 {
		return processRange(0, len(messages))
	}
	chunkCount = min(chunkCount, runtime.GOMAXPROCS(0))
	errs, panics := make([]error, chunkCount), make([]any, chunkCount)
	var wg sync.WaitGroup
	for i := range chunkCount {
		wg.Go(func() {
			defer func() { panics[i] = recover() }()
			errs[i] = processRange(i*len(messages)/chunkCount, (i+1)*len(messages)/chunkCount)
		})
	}
	wg.Wait()
	for _, panicValue := range panics {
		if panicValue != nil {
			panic(panicValue) // on the calling goroutine, where the worker recovers and fails only this request
		}
	}
	return cmp.Or(errs...)
}

func computeDigests(messages [][]byte) []wire.Digest {
	digests := make([]wire.Digest, len(messages))
	_ = processInChunks(messages, func(startIndex, endIndex int) error { // hashing cannot fail
		for i := startIndex; i < endIndex; i++ {
			digests[i] = wire.ComputeDigest(messages[i])
		}
		return nil
	})
	return digests
}

// parseMessages returns the descriptors of messages. firstIndex is the index of messages[0] in the history.
func parseMessages(newParser func() *format.Parser, messages [][]byte, digests []wire.Digest, firstIndex int) ([]descriptor.Message, error) {
	descriptors := make([]descriptor.Message, len(messages))
	return descriptors, processInChunks(messages, func(startIndex, endIndex int) (err error) {
		parser := newParser()
		for i := startIndex; i < endIndex; i++ {
			if descriptors[i], err = parser.Describe(messages[i]); err != nil {
				return wire.Errorf(wire.CodeBadRequest, "message %d %v", firstIndex+i, err)
			}
			descriptors[i].Digest = digests[i]
		}
		return nil
	})
}
