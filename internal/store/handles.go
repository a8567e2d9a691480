package store

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"

	"github.com/zeebo/xxh3"

	"github.com/secateur/secateur/internal/codec"
	"github.com/secateur/secateur/internal/recallid"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/pipeline"
	"github.com/secateur/secateur/subjects"
)

// handlesToken is the subject token of the handle index in the blob streams. The index consists of pages: one message
// holds many handles of a round, because each write waits for the disk. A page's subject ends in <bucket>.<session
// hash>.<page>.<first handle's hash>. A handle encodes its bucket and page, so a recall needs no session ID, and a
// removal purges a subject prefix.
const handlesToken subjects.Token = "=handles"

// indexVersion is the format version of index pages and grants.
const indexVersion = 1

type indexPage struct {
	Version int            `json:"v"`
	Token   subjects.Token `json:"token"`
	Tenant  string         `json:"tenant,omitempty"`
	Entries []indexEntry   `json:"lines"`
}

type indexEntry struct {
	_msgpack struct{} `msgpack:",as_array"` //nolint:unused // read by the encoder
	// HandleHash is stored instead of the handle, so reading the index reveals no usable handle.
	HandleHash [16]byte
	Body       BodyLocation
	IsStored   bool
	Ordinal    int
}

// ResultLocation identifies the tool result that a handle refers to.
type ResultLocation struct {
	Token  subjects.Token
	Tenant string
	// Body is valid only if IsStored is true.
	Body     BodyLocation
	IsStored bool
	Ordinal  int
}

// hashSecret returns the truncated SHA-256 of secret. Secrets are random, so no salt or key stretching is needed.
func hashSecret(secret string) [16]byte {
	sum := sha256.Sum256([]byte(secret))
	return [16]byte(sum[:])
}

// NewHandleGenerator returns a randomly seeded handle generator for the session.
func (s *Store) NewHandleGenerator(token subjects.Token) recallid.Generator {
	generator := recallid.Generator{Bucket: s.computeHandleBucket(token)}
	rand.Read(generator.Seed[:])
	return generator
}

// computeHandleBucket returns a bucket that, modulo the shard count, equals the session's shard index, so a handle also
// identifies its shard.
func (s *Store) computeHandleBucket(token subjects.Token) int {
	return int(xxh3.HashString(string(token)) % uint64(recallid.BucketCount/len(s.shards)*len(s.shards)))
}

// hashSessionToken returns the hash that represents a session in index subjects.
func hashSessionToken(token subjects.Token) string { return wire.ComputeDigest([]byte(token)).String() }

// indexHandles writes the index pages for handles. It must run before envelope is committed, so that every handle
// returned to a client can be resolved.
func (s *Store) indexHandles(ctx context.Context, session *Session, envelope *logEnvelope, handles []pipeline.Handle, tenant string) error {
	if len(handles) == 0 {
		return nil
	}
	var newLocations locationSet
	newLocations.addBodies(envelope.Bodies, envelope.PreviousSequence+1)
	entriesByPage := map[recallid.Location][]indexEntry{}
	for _, issuedHandle := range handles {
		entry := indexEntry{HandleHash: hashSecret(issuedHandle.ID), Ordinal: issuedHandle.Ordinal}
		if entry.Body, entry.IsStored = session.bodyLocations.findLocation(issuedHandle.MessageDigest); !entry.IsStored {
			entry.Body, entry.IsStored = newLocations.findLocation(issuedHandle.MessageDigest)
		}
		if location, isValid := recallid.ParseLocation(issuedHandle.ID); isValid {
			entriesByPage[location] = append(entriesByPage[location], entry)
		}
	}
	shard := s.selectShard(session.Token)
	for location, entries := range entriesByPage {
		subjectSuffix := fmt.Sprintf("%d.%s.%d.%x", location.Bucket, hashSessionToken(session.Token), location.Page, entries[0].HandleHash)
		if err := s.putIndexEntry(ctx, shard, shard.formatBlobSubject(handlesToken, subjectSuffix), &indexPage{indexVersion, session.Token, tenant, entries}); err != nil {
			return err
		}
	}
	return nil
}

// FindHandle returns the location of the result that handleID refers to, or nil if no session has the handle.
func (s *Store) FindHandle(ctx context.Context, handleID string) (*ResultLocation, error) {
	location, isValid := recallid.ParseLocation(handleID)
	if !isValid {
		return nil, nil
	}
	shard, handleHash := s.shards[location.Bucket%len(s.shards)], hashSecret(handleID)
	var upgradeErr error
	for message, err := range s.scanLeader(ctx, shard.blobStream, shard.formatBlobSubject(handlesToken, fmt.Sprintf("%d.*.%d.*", location.Bucket, location.Page)), 1) {
		if err != nil {
			return nil, err
		}
		var page indexPage
		if err := wire.UnmarshalStored(message.Data, &page); errors.Is(err, codec.ErrNewerFormat) || page.Version > indexVersion {
			upgradeErr = newUpgradeError("the handle index")
			continue
		}
		for _, entry := range page.Entries {
			if entry.HandleHash == handleHash {
				return &ResultLocation{page.Token, page.Tenant, entry.Body, entry.IsStored, entry.Ordinal}, nil
			}
		}
	}
	return nil, upgradeErr
}

// purgeIndex removes a session's handles and grants, up to lastSequence of its blob stream.
func (s *Store) purgeIndex(ctx context.Context, token subjects.Token, lastSequence uint64) error {
	shard, sessionHash := s.selectShard(token), hashSessionToken(token)
	if err := s.purgeThrough(ctx, shard.blobStream, shard.formatBlobSubject(handlesToken, fmt.Sprintf("%d.%s.>", s.computeHandleBucket(token), sessionHash)), lastSequence); err != nil {
		return err
	}
	return s.purgeThrough(ctx, shard.blobStream, shard.formatBlobSubject(grantsToken, "*."+sessionHash+".*"), lastSequence)
}
