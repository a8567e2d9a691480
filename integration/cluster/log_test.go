//go:build unix

package cluster

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/zeebo/xxh3"

	"github.com/secateur/secateur/integration/cluster/internal/checker"
	"github.com/secateur/secateur/internal/store"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/pipeline"
)

// readLog replays a log stream from its start into sessions. It uses a consumer, so that it is independent of the
// product's read path.
func (f *faultFixture) readLog(shard int, sessions []*session) error {
	ctx := f.t.Context()
	stream, err := f.adminJS.Stream(ctx, store.FormatLogStreamName(shard))
	if err != nil {
		return err
	}
	consumer, err := stream.OrderedConsumer(ctx, jetstream.OrderedConsumerConfig{})
	if err != nil {
		return err
	}
	messages, err := consumer.Messages()
	if err != nil {
		return err
	}
	defer messages.Stop()
	replayByID := map[string]*sessionReplay{}
	for _, agentSession := range sessions {
		if xxh3.HashString(agentSession.ID)%shardCount == uint64(shard) {
			agentSession.LogStream, agentSession.Commits, agentSession.Rounds, agentSession.Events, agentSession.ReplayError, agentSession.referencedDigests = store.FormatLogStreamName(shard), nil, nil, nil, "", nil
			agentSession.BlobStream, agentSession.ClearingTimes = store.FormatBlobStreamName(shard), nil
			replayByID[agentSession.ID] = &sessionReplay{session: agentSession}
		}
	}
	for pendingCount := stream.CachedInfo().State.Msgs; pendingCount > 0; {
		message, err := messages.Next(jetstream.NextMaxWait(10 * time.Second))
		if err != nil {
			return err
		}
		metadata, err := message.Metadata()
		if err != nil {
			return err
		}
		subjectTokens := strings.Split(message.Subject(), ".")
		if err := replayByID[subjectTokens[3]].applyMessage(subjectTokens[2], message.Data(), metadata.Timestamp); err != nil {
			return err
		}
		pendingCount = metadata.NumPending
	}
	return nil
}

// sessionReplay rebuilds the state of one session from its log.
type sessionReplay struct {
	*session
	state pipeline.State
}

func (r *sessionReplay) applyMessage(kind string, data []byte, storedAt time.Time) error {
	if kind == "audit" {
		var event wire.Event
		err := wire.JSON.Unmarshal(data, &event)
		if event.ServerCleared != nil && event.Round == 0 {
			r.ClearingTimes = append(r.ClearingTimes, time.UnixMilli(event.TimestampMs))
		} else {
			r.Events = append(r.Events, checker.Event{Epoch: event.Epoch, Round: event.Round, IsRollback: event.IsRollback, Branch: event.Branch})
		}
		return err
	}
	if r.ReplayError == "" {
		if err := r.applyRecord(data, storedAt); err != nil {
			r.ReplayError = err.Error()
		}
	}
	return nil
}

// recordSummary holds the fields of a record that the checker needs.
type recordSummary struct {
	Branch     uint64 `json:"branch"`
	Checkpoint *struct {
		Number uint64 `json:"number"`
	} `json:"note"`
	Decision *struct {
		TimestampMs int64       `json:"at"`
		Reason      wire.Reason `json:"reason"`
	} `json:"decision"`
	Continuations []recordSummary `json:"then"`
}

func (r *sessionReplay) applyRecord(data []byte, storedAt time.Time) error {
	var envelope struct {
		Number uint64 `json:"n"`
		Record struct {
			Data []byte `json:"data"`
		} `json:"record"`
	}
	var record pipeline.Record
	var firstChange recordSummary
	if err := errors.Join(wire.Msgpack.Unmarshal(data, &envelope), record.UnmarshalBinary(envelope.Record.Data), wire.Msgpack.Unmarshal(envelope.Record.Data, &firstChange)); err != nil {
		return err
	}
	if envelope.Number != r.state.Revision()+1 {
		return fmt.Errorf("record %d is out of sequence after record %d", envelope.Number, r.state.Revision())
	}
	if err := r.state.Apply(&record); err != nil {
		return err
	}
	for _, change := range append([]recordSummary{firstChange}, firstChange.Continuations...) {
		if change.Checkpoint != nil {
			r.Rounds = append(r.Rounds, checker.Round{Epoch: r.state.Epoch(), Number: change.Checkpoint.Number, StoredAt: storedAt})
		}
		if change.Decision == nil { // The record is an outcome or a page.
			continue
		}
		history, _ := r.state.ListBranchDigests(change.Branch)
		summary, _ := r.state.SummarizeBranch(change.Branch)
		commit := checker.Commit{RequestedAt: time.UnixMilli(change.Decision.TimestampMs), StoredAt: storedAt, Branch: change.Branch, Reason: change.Decision.Reason, HistoryDigest: checker.CombineDigests(history), DisabledCapabilities: summary.DisabledCapabilities}
		for _, replacement := range summary.Replacements {
			commit.EditedIndexes = append(commit.EditedIndexes, replacement.Index)
		}
		r.Commits = append(r.Commits, commit)
		for _, digest := range history {
			if i, found := slices.BinarySearch(r.referencedDigests, digest); !found {
				r.referencedDigests = slices.Insert(r.referencedDigests, i, digest)
			}
		}
	}
	return nil
}
