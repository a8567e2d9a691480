package store

import (
	"context"
	"errors"
	"maps"
	"slices"

	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/subjects"
)

// ReadBodies scans the session's log and returns the original messages with the given digests. Digests without a
// readable body are omitted from the result.
func (s *Store) ReadBodies(ctx context.Context, token subjects.Token, digests []wire.Digest) (map[wire.Digest][]byte, error) {
	pendingDigests := make(map[wire.Digest]bool, len(digests))
	for _, digest := range digests {
		pendingDigests[digest] = true
	}
	bodiesByDigest := make(map[wire.Digest][]byte, len(pendingDigests))
	shard := s.selectShard(token)
	for message, err := range s.scanSubject(ctx, shard.logStream, shard.formatLogSubject(token), 1) {
		if err != nil {
			return nil, err
		}
		if len(pendingDigests) == 0 {
			break
		}
		// An undecodable record is skipped, so that the bodies of the other records stay readable.
		if envelope, err := decodeEnvelope(message.Data); err == nil {
			if err := s.collectBodies(ctx, token, envelope, pendingDigests, bodiesByDigest); err != nil {
				return nil, err
			}
		}
	}
	return bodiesByDigest, nil
}

// FindBodyLocation returns the location of the message with digest, and whether that message was ever stored.
func (s *Session) FindBodyLocation(digest wire.Digest) (BodyLocation, bool) {
	return s.bodyLocations.findLocation(digest)
}

// ReadBodiesAt is like ReadBodies, but reads only the records at locations. A location with Sequence 0 requires a full
// scan.
func (s *Store) ReadBodiesAt(ctx context.Context, token subjects.Token, locations ...BodyLocation) (map[wire.Digest][]byte, error) {
	digestsBySequence := map[uint64]map[wire.Digest]bool{}
	for _, location := range locations {
		if digestsBySequence[location.Sequence] == nil {
			digestsBySequence[location.Sequence] = map[wire.Digest]bool{}
		}
		digestsBySequence[location.Sequence][location.Digest] = true
	}
	bodiesByDigest, shard := map[wire.Digest][]byte{}, s.selectShard(token)
	for sequence, pendingDigests := range digestsBySequence {
		if sequence == 0 {
			scannedBodies, err := s.ReadBodies(ctx, token, slices.Collect(maps.Keys(pendingDigests)))
			if err != nil {
				return nil, err
			}
			maps.Copy(bodiesByDigest, scannedBodies)
			continue
		}
		message, err := s.readFromLeader(ctx, shard.logStream, getRequest{Sequence: sequence, NextBySubject: shard.formatLogSubject(token)})
		if envelope, decodeErr := decodeEnvelope(message.Data); err == nil && decodeErr == nil {
			err = s.collectBodies(ctx, token, envelope, pendingDigests, bodiesByDigest)
		}
		if err != nil {
			return nil, err
		}
	}
	return bodiesByDigest, nil
}

// HasStoredBody reports whether the message with digest was ever written for the session. If it was and ReadBodies
// omits it, the body is lost.
func (s *Session) HasStoredBody(digest wire.Digest) bool {
	return s.bodyLocations.containsDigest(digest)
}

// collectBodies adds envelope's readable bodies that are in pendingDigests to bodiesByDigest, and deletes them from
// pendingDigests.
func (s *Store) collectBodies(ctx context.Context, token subjects.Token, envelope *logEnvelope, pendingDigests map[wire.Digest]bool, bodiesByDigest map[wire.Digest][]byte) error {
	if envelope.Contents == nil || !slices.ContainsFunc(envelope.Bodies, func(body bodyEntry) bool { return pendingDigests[body.Digest] }) {
		return nil
	}
	contents, err := s.unpackPayload(ctx, token, *envelope.Contents)
	if err == nil && envelope.UncompressedBytes > 0 {
		contents, err = decompressBodies(contents, envelope.UncompressedBytes)
	}
	if errors.Is(err, errBlobLost) {
		repairedBodies, err := s.readRepairedBodies(ctx, token, envelope, pendingDigests)
		maps.Copy(bodiesByDigest, repairedBodies)
		maps.DeleteFunc(pendingDigests, func(digest wire.Digest, _ bool) bool { return repairedBodies[digest] != nil })
		return err
	} else if err != nil {
		return err
	}
	for _, body := range envelope.Bodies {
		data := contents[:body.Size:body.Size]
		contents = contents[body.Size:]
		if pendingDigests[body.Digest] && wire.ComputeDigest(data) == body.Digest {
			bodiesByDigest[body.Digest] = data
			delete(pendingDigests, body.Digest)
		}
	}
	return nil
}
