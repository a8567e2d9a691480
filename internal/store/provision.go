package store

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/secateur/secateur/internal/rollup"
	"github.com/secateur/secateur/kv"
	"github.com/secateur/secateur/subjects"
)

const (
	// MaxShards bounds the shard count. It far exceeds the number of servers over which a cluster can spread stream
	// leaders.
	MaxShards = 256
	// maxReplicas is JetStream's own limit.
	maxReplicas = 5
	// defaultFragmentBytes holds eight of the largest messages at once.
	defaultFragmentBytes = 256 << 20
	// fragmentMaxAge bounds how long an abandoned upload occupies memory.
	fragmentMaxAge = 2 * time.Minute
	stateStream    = "KV_" + kv.Bucket
)

// Layout configures the streams. A zero field keeps the existing value, or selects the default for a new stream. A
// limit of -1 means unlimited.
type Layout struct {
	ReplicaCount int `json:"replicas"`
	ShardCount   int `json:"shards"`
	// MaxLogBytes and MaxBlobBytes apply to each shard.
	MaxLogBytes      int64 `json:"maxLogBytes"`
	MaxBlobBytes     int64 `json:"maxBlobBytes"`
	MaxStateBytes    int64 `json:"maxStateBytes"`
	MaxFragmentBytes int64 `json:"maxFragmentBytes"`
}

// Provision creates or updates every stream and the bucket, and returns the effective layout. It rejects a change of
// the shard count once a log has data, and a limit below a stream's current size, which would drop the oldest records.
func Provision(ctx context.Context, nc *nats.Conn, requestedLayout Layout) (Layout, error) {
	js, err := newJetStream(nc)
	if err != nil {
		return Layout{}, err
	}
	layout, currentShardCount, err := resolveLayout(ctx, js, requestedLayout)
	if err != nil {
		return Layout{}, err
	}
	// The first log stream, whose shard count is authoritative, is updated last, so that an interrupted run can be
	// repeated.
	configs := append(layout.buildShardConfigs(), layout.buildFragmentConfig())
	configs = append(configs[1:], configs[0])
	if err := validateUpdate(ctx, js, layout, currentShardCount, configs); err != nil {
		return Layout{}, err
	}
	if _, err := js.CreateOrUpdateKeyValue(ctx, layout.buildBucketConfig()); err != nil {
		return Layout{}, fmt.Errorf("provision bucket %s: %w", kv.Bucket, err)
	}
	for _, config := range configs {
		if _, err := js.CreateOrUpdateStream(ctx, config); err != nil {
			return Layout{}, fmt.Errorf("provision stream %s: %w", config.Name, err)
		}
	}
	for shardIndex := layout.ShardCount; shardIndex < currentShardCount; shardIndex++ {
		for _, streamName := range []string{FormatLogStreamName(shardIndex), FormatBlobStreamName(shardIndex)} {
			if err := js.DeleteStream(ctx, streamName); err != nil && !errors.Is(err, jetstream.ErrStreamNotFound) {
				return Layout{}, fmt.Errorf("delete the empty stream %s: %w", streamName, err)
			}
		}
	}
	return layout, nil
}

// Ensure creates the missing log and blob streams, modifies no existing stream, and opens the store. It fails if
// requestedLayout.ShardCount is set and differs from the cluster's shard count.
func Ensure(ctx context.Context, nc *nats.Conn, requestedLayout Layout) (*Store, error) {
	js, err := newJetStream(nc)
	if err != nil {
		return nil, err
	}
	if err := requestedLayout.validate(); err != nil {
		return nil, err
	}
	// Among workers that start concurrently, the worker that creates the first log stream determines the layout.
	initialLayout := Layout{ReplicaCount: cmp.Or(requestedLayout.ReplicaCount, 1), ShardCount: cmp.Or(requestedLayout.ShardCount, 1), MaxLogBytes: requestedLayout.MaxLogBytes}
	// A server skips a stream whose configuration is corrupt. If the first log stream is missing for that reason, the
	// second still has the shard count.
	if secondLogInfo, err := fetchStreamInfo(ctx, js, FormatLogStreamName(1)); err != nil {
		return nil, err
	} else if secondLogInfo != nil {
		if initialLayout.ShardCount, err = parseShardCount(secondLogInfo); err != nil {
			return nil, err
		}
		initialLayout.ReplicaCount, initialLayout.MaxLogBytes = secondLogInfo.Config.Replicas, secondLogInfo.Config.MaxBytes
	}
	if err := createStreamIfMissing(ctx, js, initialLayout.buildShardConfigs()[0]); err != nil {
		return nil, err
	}
	layout, currentShardCount, err := resolveLayout(ctx, js, Layout{MaxBlobBytes: requestedLayout.MaxBlobBytes})
	if err != nil {
		return nil, err
	}
	if requestedLayout.ShardCount != 0 && requestedLayout.ShardCount != currentShardCount {
		return nil, fmt.Errorf("--shards is %d but the cluster's shard count is %d, so sessions would map to the wrong streams; omit the flag to use the cluster's count", requestedLayout.ShardCount, currentShardCount)
	}
	for _, config := range layout.buildShardConfigs()[1:] {
		if err := createStreamIfMissing(ctx, js, config); err != nil {
			return nil, err
		}
	}
	if err := checkAtomicPublish(ctx, js); err != nil {
		return nil, err
	}
	return Open(ctx, nc)
}

// EnsureBucket creates the snapshot bucket if it is missing.
func (s *Store) EnsureBucket(ctx context.Context) error {
	if info, err := fetchStreamInfo(ctx, s.js, stateStream); err != nil || info != nil {
		return err
	}
	_, err := s.js.CreateKeyValue(ctx, Layout{ReplicaCount: s.replicaCount}.buildBucketConfig())
	if err != nil && !errors.Is(err, jetstream.ErrBucketExists) {
		return fmt.Errorf("create bucket %s: %w", kv.Bucket, err)
	}
	return nil
}

// EnsureFragments creates FragmentStream if it is missing. The stream uses memory storage, so a single server loses it
// on every restart.
func (s *Store) EnsureFragments(ctx context.Context) error {
	return createStreamIfMissing(ctx, s.js, Layout{ReplicaCount: s.replicaCount, MaxFragmentBytes: defaultFragmentBytes}.buildFragmentConfig())
}

func createStreamIfMissing(ctx context.Context, js jetstream.JetStream, config jetstream.StreamConfig) error {
	if info, err := fetchStreamInfo(ctx, js, config.Name); err != nil || info != nil {
		return err
	}
	if _, err := js.CreateStream(ctx, config); err != nil && !errors.Is(err, jetstream.ErrStreamNameAlreadyInUse) {
		return fmt.Errorf("create stream %s: %w", config.Name, err)
	}
	return nil
}

// resolveLayout fills layout's zero fields from the existing streams or the defaults. currentShardCount is 0 if the
// first log stream does not exist.
func resolveLayout(ctx context.Context, js jetstream.JetStream, layout Layout) (_ Layout, currentShardCount int, err error) {
	if err := layout.validate(); err != nil {
		return Layout{}, 0, err
	}
	for _, streamLimit := range []struct {
		streamName      string
		maxBytes        *int64
		defaultMaxBytes int64
	}{
		{FormatLogStreamName(0), &layout.MaxLogBytes, -1},
		{FormatBlobStreamName(0), &layout.MaxBlobBytes, -1},
		{stateStream, &layout.MaxStateBytes, -1},
		{FragmentStream, &layout.MaxFragmentBytes, defaultFragmentBytes},
	} {
		info, err := fetchStreamInfo(ctx, js, streamLimit.streamName)
		if err != nil {
			return Layout{}, 0, err
		}
		if info != nil {
			streamLimit.defaultMaxBytes = info.Config.MaxBytes
			layout.ReplicaCount = cmp.Or(layout.ReplicaCount, info.Config.Replicas)
		}
		if info != nil && streamLimit.streamName == FormatLogStreamName(0) {
			if currentShardCount, err = parseShardCount(info); err != nil {
				return Layout{}, 0, err
			}
		}
		*streamLimit.maxBytes = cmp.Or(*streamLimit.maxBytes, streamLimit.defaultMaxBytes)
	}
	layout.ReplicaCount, layout.ShardCount = cmp.Or(layout.ReplicaCount, 1), cmp.Or(layout.ShardCount, currentShardCount, 1)
	return layout, currentShardCount, nil
}

func validateUpdate(ctx context.Context, js jetstream.JetStream, layout Layout, currentShardCount int, configs []jetstream.StreamConfig) error {
	for shardIndex := 0; layout.ShardCount != currentShardCount && shardIndex < currentShardCount; shardIndex++ {
		info, err := fetchStreamInfo(ctx, js, FormatLogStreamName(shardIndex))
		if err != nil {
			return err
		}
		if info != nil && info.State.Msgs > 0 {
			return fmt.Errorf("cannot change the shard count from %d to %d: stream %s holds data, and the count determines each session's shard", currentShardCount, layout.ShardCount, FormatLogStreamName(shardIndex))
		}
		if blobStream, err := js.Stream(ctx, FormatBlobStreamName(shardIndex)); err == nil && shardIndex >= layout.ShardCount {
			if _, err := blobStream.GetLastMsgForSubject(ctx, newShard(shardIndex).formatBlobSubject(ledgerToken, rollup.HeadName)); err == nil {
				return fmt.Errorf("cannot lower the shard count from %d to %d: stream %s holds ledger totals; purge that stream to discard them", currentShardCount, layout.ShardCount, FormatBlobStreamName(shardIndex))
			}
		}
	}
	for _, config := range configs {
		info, err := fetchStreamInfo(ctx, js, config.Name)
		if err != nil {
			return err
		}
		if info != nil && config.MaxBytes > 0 && info.State.Bytes > uint64(config.MaxBytes) {
			return fmt.Errorf("cannot limit stream %s to %d bytes: its size is %d bytes, and JetStream would drop the oldest messages", config.Name, config.MaxBytes, info.State.Bytes)
		}
	}
	return nil
}

func (l Layout) validate() error {
	switch {
	case l.ShardCount < 0 || l.ShardCount > MaxShards:
		return fmt.Errorf("the shard count must be from 1 to %d, not %d", MaxShards, l.ShardCount)
	case l.ReplicaCount < 0 || l.ReplicaCount > maxReplicas:
		return fmt.Errorf("the number of replicas must be from 1 to %d, not %d", maxReplicas, l.ReplicaCount)
	case min(l.MaxLogBytes, l.MaxBlobBytes, l.MaxStateBytes, l.MaxFragmentBytes) < -1:
		return fmt.Errorf("stream size limit is %d, expected a number of bytes or -1 for unlimited", min(l.MaxLogBytes, l.MaxBlobBytes, l.MaxStateBytes, l.MaxFragmentBytes))
	}
	return nil
}

// buildShardConfigs returns the log and blob stream configurations of every shard. They set no age limit and no
// per-subject limit on the log, because either would drop the first records of a live session.
func (l Layout) buildShardConfigs() []jetstream.StreamConfig {
	var configs []jetstream.StreamConfig
	for shardIndex := range l.ShardCount {
		shard := newShard(shardIndex)
		logConfig := jetstream.StreamConfig{
			Storage: jetstream.FileStorage, Discard: jetstream.DiscardNew,
			Replicas: l.ReplicaCount, AllowDirect: true,
		}
		blobConfig := logConfig

		logConfig.Name, logConfig.Description = shard.logStream, "Secateur: session records and audit events"
		logConfig.Subjects = []string{shard.formatLogSubject(subjects.AnySession), shard.formatAuditSubject(subjects.AnySession)}
		logConfig.RePublish = &jetstream.RePublish{Source: shard.formatAuditSubject(subjects.AnySession), Destination: subjects.Cleared}
		logConfig.Metadata = map[string]string{shardCountKey: strconv.Itoa(l.ShardCount)}
		logConfig.AllowAtomicPublish, logConfig.MaxBytes = true, l.MaxLogBytes

		blobConfig.Name, blobConfig.Description = shard.blobStream, "Secateur: large messages and snapshots"
		blobConfig.Subjects = []string{shard.formatBlobSubject(subjects.AnySession, ">")}
		// Blobs are content-addressed, so a rewrite replaces the earlier message and uses no more space.
		blobConfig.MaxMsgsPerSubject, blobConfig.MaxBytes = 1, l.MaxBlobBytes

		configs = append(configs, logConfig, blobConfig)
	}
	return configs
}

func (l Layout) buildFragmentConfig() jetstream.StreamConfig {
	return jetstream.StreamConfig{
		Name: FragmentStream, Description: "Secateur: pieces of messages on their way in",
		Subjects: []string{formatFragmentSubject(subjects.AnySession, ">")},
		Storage:  jetstream.MemoryStorage, Discard: jetstream.DiscardNew, Replicas: l.ReplicaCount, AllowDirect: true,
		MaxAge: fragmentMaxAge, MaxMsgsPerSubject: 1, MaxBytes: l.MaxFragmentBytes,
	}
}

func (l Layout) buildBucketConfig() jetstream.KeyValueConfig {
	return jetstream.KeyValueConfig{
		Bucket: kv.Bucket, Description: "Secateur: snapshots, derived from the log streams",
		Storage: jetstream.FileStorage, Replicas: l.ReplicaCount, MaxBytes: l.MaxStateBytes,
	}
}
