// Package store persists sessions in JetStream. The log stream is the source of truth: it has one subject per session,
// and every write is a compare-and-set on the subject's last sequence. Blobs hold data that is too large for a record,
// and snapshots bound the number of records that a load replays.
//
// Store is the entry point, and Session is a session's state at a Position in its log. Layout configures the streams,
// and Loss describes detected data loss.
package store

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"sync"
	"sync/atomic"

	lru "github.com/hashicorp/golang-lru/v2"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/zeebo/xxh3"

	"github.com/secateur/secateur/kv"
	"github.com/secateur/secateur/subjects"
)

// FragmentStream is the name of the stream that stages fragments of messages too large for one request.
const FragmentStream = "SECATEUR_FRAGMENTS"

const (
	// shardCountKey is the key of the shard count in a log stream's metadata.
	shardCountKey    = "secateur.shards"
	blobStreamPrefix = "SECATEUR_BLOBS_"
	// maxChunkBytes leaves room for headers within the default max_payload.
	maxChunkBytes = 512 << 10
	// maxConcurrentReads keeps the pages in flight well below the 64 MB at which a server disconnects a slow consumer.
	maxConcurrentReads = 24
	// maxConcurrentBatches is below the server's limit of 50 open atomic batches per stream.
	maxConcurrentBatches = 16
)

// ErrNotProvisioned indicates that the streams do not exist.
var ErrNotProvisioned = errors.New("this NATS account has no Secateur streams; start a worker or run `secateur init`")

// Store reads and writes the log streams, blob streams and snapshot bucket. It is safe for concurrent use.
type Store struct {
	nc           *nats.Conn
	js           jetstream.JetStream
	snapshots    *kv.SnapshotStore
	shards       []streamShard
	replicaCount int
	chunkBytes   int
	// readerPool has maxConcurrentReads entries, each nil until first used. It also serves as the read semaphore.
	readerPool     chan *directReader
	batchSemaphore chan struct{}
	streamsByName  sync.Map // values are jetstream.Stream

	lossWatcher      atomic.Pointer[LossWatcher]
	verifyGeneration atomic.Int64
	reportedLossIDs  *lru.Cache[string, struct{}]
	recentCommits    commitCache
}

// streamShard holds the names of one shard's log and blob streams, and their subject prefix.
type streamShard struct {
	logStream, blobStream string
	subjectPrefix         string
}

// Open returns a Store on the streams that Provision or Ensure created.
func Open(ctx context.Context, nc *nats.Conn) (*Store, error) {
	js, err := newJetStream(nc)
	if err != nil {
		return nil, err
	}
	firstLogInfo, err := fetchStreamInfo(ctx, js, FormatLogStreamName(0))
	if err != nil {
		return nil, err
	}
	if firstLogInfo == nil {
		return nil, ErrNotProvisioned
	}
	shardCount, err := parseShardCount(firstLogInfo)
	if err != nil {
		return nil, err
	}
	store := &Store{
		nc: nc, js: js, snapshots: kv.New(js), replicaCount: firstLogInfo.Config.Replicas,
		chunkBytes: min(maxChunkBytes, int(nc.MaxPayload())/2),
		readerPool: make(chan *directReader, maxConcurrentReads), batchSemaphore: make(chan struct{}, maxConcurrentBatches),
	}
	if store.reportedLossIDs, err = lru.New[string, struct{}](maxReportedLossIDs); err != nil {
		return nil, err
	}
	for shardIndex := range shardCount {
		store.shards = append(store.shards, newShard(shardIndex))
	}
	for range maxConcurrentReads {
		store.readerPool <- nil
	}
	return store, nil
}

// Close unsubscribes the store's inboxes. It is needed only if the connection outlives the store.
func (s *Store) Close() {
	for range maxConcurrentReads {
		(<-s.readerPool).close()
	}
	for range maxConcurrentReads {
		s.readerPool <- nil
	}
}

// ShardCount returns the number of shards.
func (s *Store) ShardCount() int { return len(s.shards) }

// ComputeShardIndex returns the index of the session's shard. Stored data depends on this hash.
func (s *Store) ComputeShardIndex(token subjects.Token) int {
	return int(xxh3.HashString(string(token)) % uint64(len(s.shards)))
}

// FormatLogStreamName returns the name of the stream that holds a shard's records and audit events.
func FormatLogStreamName(shardIndex int) string { return "SECATEUR_LOG_" + strconv.Itoa(shardIndex) }

// FormatBlobStreamName returns the name of the stream that holds a shard's blobs.
func FormatBlobStreamName(shardIndex int) string { return blobStreamPrefix + strconv.Itoa(shardIndex) }

// FormatLogSubject returns the subject of a session's records. token may be subjects.AnySession.
func FormatLogSubject(shardIndex int, token subjects.Token) string {
	return newShard(shardIndex).formatLogSubject(token)
}

// FormatAuditSubject returns the subject of a session's audit events. token may be subjects.AnySession.
func FormatAuditSubject(shardIndex int, token subjects.Token) string {
	return newShard(shardIndex).formatAuditSubject(token)
}

func newShard(shardIndex int) streamShard {
	return streamShard{logStream: FormatLogStreamName(shardIndex), blobStream: FormatBlobStreamName(shardIndex), subjectPrefix: "secateur." + strconv.Itoa(shardIndex)}
}

func (s *Store) selectShard(token subjects.Token) streamShard {
	return s.shards[s.ComputeShardIndex(token)]
}

func (s streamShard) formatLogSubject(token subjects.Token) string {
	return s.subjectPrefix + ".log." + string(token)
}
func (s streamShard) formatAuditSubject(token subjects.Token) string {
	return s.subjectPrefix + ".audit." + string(token)
}

// formatBlobSubject returns the subject for a suffix of the form "<name>.<chunk>", or a filter if suffix has wildcards.
func (s streamShard) formatBlobSubject(token subjects.Token, suffix string) string {
	return s.subjectPrefix + ".blob." + string(token) + "." + suffix
}

// lookupStream returns a cached, shared stream handle. The handle's Info method is not safe for concurrent use, so call
// fetchStreamInfo instead.
func (s *Store) lookupStream(ctx context.Context, name string) (jetstream.Stream, error) {
	if stream, ok := s.streamsByName.Load(name); ok {
		return stream.(jetstream.Stream), nil
	}
	stream, err := s.js.Stream(ctx, name)
	if err != nil {
		return nil, classifyError("look up stream "+name, err)
	}
	s.streamsByName.Store(name, stream)
	return stream, nil
}

// fetchStreamInfo returns the stream's current info, or nil if the stream does not exist.
func fetchStreamInfo(ctx context.Context, js jetstream.JetStream, name string) (*jetstream.StreamInfo, error) {
	stream, err := js.Stream(ctx, name)
	switch {
	case errors.Is(err, jetstream.ErrStreamNotFound):
		return nil, nil
	case errors.Is(err, nats.ErrNoResponders), errors.Is(err, jetstream.ErrJetStreamNotEnabled), errors.Is(err, jetstream.ErrJetStreamNotEnabledForAccount):
		return nil, errors.New("JetStream is not enabled on this NATS server or account; start the server with -js, or from the shipped nats.conf")
	case err != nil:
		return nil, classifyError("look up stream "+name, err)
	}
	return stream.CachedInfo(), nil
}

// requireStreamInfo is like fetchStreamInfo, but fails if the stream does not exist.
func (s *Store) requireStreamInfo(ctx context.Context, name string) (*jetstream.StreamInfo, error) {
	info, err := fetchStreamInfo(ctx, s.js, name)
	if err == nil && info == nil {
		err = fmt.Errorf("stream %s is missing; run `secateur init`", name)
	}
	return info, err
}

func parseShardCount(logInfo *jetstream.StreamInfo) (int, error) {
	shardCount, err := strconv.Atoi(logInfo.Config.Metadata[shardCountKey])
	if err != nil || shardCount < 1 || shardCount > MaxShards {
		return 0, fmt.Errorf("stream %s was not created by Secateur: metadata key %s is missing or invalid", logInfo.Config.Name, shardCountKey)
	}
	return shardCount, nil
}
