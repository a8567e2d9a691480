package store

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/zeebo/xxh3"

	"github.com/secateur/secateur/subjects"
)

// errBlobLost's text is part of a damage error, and so of a loss ID; see newDamagedError.
var errBlobLost = errors.New("names a blob that is missing or altered")

// blobRef identifies a blob by the checksum and size of its content.
type blobRef struct {
	Checksum uint64 `json:"sum"`
	Size     int    `json:"size"`
}

func (b *blobRef) formatChunkName(chunkIndex int) string {
	return fmt.Sprintf("%016x.%d", b.Checksum, chunkIndex)
}

// packPayload returns data as an inline payload, or writes it as a blob if it is longer than maxInlineBytes.
func (s *Store) packPayload(ctx context.Context, token subjects.Token, data []byte, maxInlineBytes int) (payload, error) {
	if len(data) <= maxInlineBytes {
		return payload{Data: data}, nil
	}
	blob := &blobRef{xxh3.Hash(data), len(data)}
	return payload{Blob: blob}, s.writeBlob(ctx, token, blob, data)
}

func (s *Store) writeBlob(ctx context.Context, token subjects.Token, blob *blobRef, data []byte) error {
	shard, chunkIndex := s.selectShard(token), 0
	for chunk := range slices.Chunk(data, s.chunkBytes) {
		if err := s.putBlobMessage(ctx, shard, shard.formatBlobSubject(token, blob.formatChunkName(chunkIndex)), chunk); err != nil {
			return err
		}
		chunkIndex++
	}
	return nil
}

// unpackPayload returns the bytes of source. It fails with errBlobLost if the blob is missing or altered, and with a
// *wire.Error if the read fails.
func (s *Store) unpackPayload(ctx context.Context, token subjects.Token, source payload) ([]byte, error) {
	if source.Blob == nil {
		return source.Data, nil
	}
	data, err := s.readBlob(ctx, token, source.Blob)
	if err == nil && (len(data) != source.Blob.Size || xxh3.Hash(data) != source.Blob.Checksum) {
		return nil, errBlobLost
	}
	return data, err
}

// readBlob concatenates blob's chunks. If a replica lacks a chunk, readBlob queries the leader before it returns
// errBlobLost.
func (s *Store) readBlob(ctx context.Context, token subjects.Token, blob *blobRef) ([]byte, error) {
	shard := s.selectShard(token)
	var chunks [][]byte
	for readBytes := 0; readBytes < blob.Size; {
		subject := shard.formatBlobSubject(token, blob.formatChunkName(len(chunks)))
		chunk, err := s.readSingleMessage(ctx, shard.blobStream, subject)
		if err == nil && len(chunk) == 0 && s.IsReplicated() {
			var message storedMessage
			message, err = s.readFromLeader(ctx, shard.blobStream, getRequest{LastBySubject: subject})
			chunk = message.Data
		}
		if err != nil {
			return nil, err
		}
		if len(chunk) == 0 {
			return nil, errBlobLost
		}
		chunks, readBytes = append(chunks, chunk), readBytes+len(chunk)
	}
	return slices.Concat(chunks...), nil
}

func (s *Store) deleteBlob(ctx context.Context, token subjects.Token, blob *blobRef) error {
	if blob == nil {
		return nil
	}
	shard := s.selectShard(token)
	return s.purge(ctx, shard.blobStream, shard.formatBlobSubject(token, fmt.Sprintf("%016x.*", blob.Checksum)))
}

// purgeThrough removes the messages that match filter, up to and including lastSequence.
func (s *Store) purgeThrough(ctx context.Context, streamName, filter string, lastSequence uint64) error {
	if lastSequence == 0 { // the server treats a purge sequence of 1 as unbounded
		return nil
	}
	return s.purge(ctx, streamName, filter, jetstream.WithPurgeSequence(lastSequence+1))
}

func (s *Store) purge(ctx context.Context, streamName, filter string, options ...jetstream.StreamPurgeOpt) error {
	stream, err := s.lookupStream(ctx, streamName)
	if err != nil {
		return err
	}
	if err := stream.Purge(ctx, append(options, jetstream.WithPurgeSubject(filter))...); err != nil {
		return classifyError("purge "+streamName, err)
	}
	return nil
}
