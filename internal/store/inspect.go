package store

import (
	"context"
	"encoding/json/v2"
	"fmt"

	"github.com/nats-io/nats.go/jetstream"
)

// maxListedDeletions bounds the list of deleted sequences that a server returns along with its lost-data report.
// Streams with more deletions are not inspected.
const maxListedDeletions = 2 << 20

var bucketLoss = Loss{
	ID: computeLossID(LostBucket, ""), Kind: LostBucket, DetectedBy: "record", Stream: stateStream,
	Detail: "the logs hold records, but the snapshot bucket is missing; run `replayer`",
}

// InspectBucket reports a loss if the pool has records and no bucket.
func (s *Store) InspectBucket(ctx context.Context) error {
	info, err := fetchStreamInfo(ctx, s.js, stateStream)
	if info != nil {
		s.reportedLossIDs.Remove(bucketLoss.ID) // allow a later loss of the bucket to be reported
	}
	if err != nil || info != nil {
		return err
	}
	for _, shard := range s.shards {
		logInfo, err := s.requireStreamInfo(ctx, shard.logStream)
		if err != nil {
			return err
		}
		if logInfo.State.Msgs == 0 {
			continue
		}
		// In a new pool, another worker may have created the bucket and served a request since the first check.
		if info, err = fetchStreamInfo(ctx, s.js, stateStream); err == nil && info == nil {
			s.reportLoss(ctx, bucketLoss)
		}
		return err
	}
	return nil
}

// InspectFiles reports the data that a server has truncated from its files since it started. At a corrupt record a
// server drops the remainder of the block without logging. Replicated streams are skipped, because replicas repair each
// other.
func (s *Store) InspectFiles(ctx context.Context) error {
	if s.IsReplicated() {
		return nil
	}
	streamNames := []string{stateStream}
	for _, shard := range s.shards {
		streamNames = append(streamNames, shard.logStream, shard.blobStream)
	}
	for _, streamName := range streamNames {
		if err := s.inspectStream(ctx, streamName); err != nil {
			return err
		}
	}
	return nil
}

func (s *Store) inspectStream(ctx context.Context, streamName string) error {
	if info, err := fetchStreamInfo(ctx, s.js, streamName); err != nil || info == nil || info.State.NumDeleted > maxListedDeletions {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	// jetstream.StreamState lacks the "lost" field, and the server sets that field only if deleted_details is
	// requested.
	reply, err := s.nc.RequestWithContext(ctx, "$JS.API.STREAM.INFO."+streamName, []byte(`{"deleted_details":true}`))
	var response struct {
		Error *jetstream.APIError `json:"error"`
		State struct {
			LostData struct {
				Sequences []uint64 `json:"msgs"`
				Bytes     uint64   `json:"bytes"`
			} `json:"lost"`
		} `json:"state"`
	}
	if err == nil {
		err = json.Unmarshal(reply.Data, &response)
	}
	if err == nil && response.Error != nil {
		err = response.Error
	}
	if err != nil {
		return classifyError("inspect "+streamName, err)
	}
	if lostData := response.State.LostData; lostData.Bytes > 0 || len(lostData.Sequences) > 0 {
		s.reportLoss(ctx, Loss{
			ID: computeLossID(LostFile, "", streamName, s.nc.ConnectedServerId(), lostData.Bytes), Kind: LostFile, DetectedBy: "server", Stream: streamName,
			Detail: fmt.Sprintf("the server has dropped %d bytes of the stream's files, which were corrupt or truncated", lostData.Bytes),
		})
	}
	return nil
}
