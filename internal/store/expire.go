package store

import (
	"context"
	"errors"
	"time"

	"github.com/secateur/secateur/subjects"
)

// Expire removes the sessions without a write during retention, and audit events older than retention, by the servers'
// clock. It returns the number of removed sessions. Any number of workers may call it concurrently.
func (s *Store) Expire(ctx context.Context, retention time.Duration) (int, error) {
	var expiredCount int
	var errs []error
	for _, shard := range s.shards {
		shardExpiredCount, err := s.expireShard(ctx, shard, retention)
		expiredCount, errs = expiredCount+shardExpiredCount, append(errs, err)
	}
	return expiredCount, errors.Join(errs...)
}

func (s *Store) expireShard(ctx context.Context, shard streamShard, retention time.Duration) (expiredCount int, err error) {
	logInfo, err := s.requireStreamInfo(ctx, shard.logStream)
	if err != nil {
		return 0, err
	}
	cutoff := logInfo.TimeStamp.Add(-retention)
	// An expired session's epoch precedes its last write, but comes from a worker's clock, so the bound allows for
	// clock skew.
	maxExpiredEpoch := cutoff.Add(min(retention/2, maxClockSkew)).UnixMilli()
	runRemoval := func(remove func() error) error {
		return s.runRecordedRemoval(ctx, shard, expiredEpochKey, maxExpiredEpoch, remove)
	}
	if logInfo.State.Msgs > 0 && logInfo.State.FirstTime.Before(cutoff) {
		if err := s.expireEvents(ctx, shard, cutoff, logInfo.State.LastSeq); err != nil {
			return 0, err
		}
		if expiredCount, err = s.expireSessions(ctx, shard, cutoff, runRemoval); err != nil {
			return expiredCount, err
		}
	}
	blobInfo, err := s.requireStreamInfo(ctx, shard.blobStream)
	if err != nil || blobInfo.State.Msgs == 0 || blobInfo.State.FirstTime.After(cutoff) {
		return expiredCount, err
	}
	return expiredCount, errors.Join(
		s.expireOrphans(ctx, shard, cutoff, "*.0"),
		s.expireOrphans(ctx, shard, cutoff, "*"+lossRecordSuffix),
		s.expireForgetMetadata(ctx, shard, cutoff, runRemoval))
}

// expireForgetMetadata purges the forgotten-epoch metadata older than cutoff. The expired epoch that runRemoval records
// supersedes it.
func (s *Store) expireForgetMetadata(ctx context.Context, shard streamShard, cutoff time.Time, runRemoval func(func() error) error) error {
	filter := shard.formatBlobSubject(metadataToken, "*"+forgottenSuffix)
	oldestPage, _, err := s.readPage(ctx, shard.blobStream, getRequest{Sequence: 1, NextBySubject: filter, BatchSize: 1})
	if err != nil || len(oldestPage) == 0 {
		return err
	}
	lastSequence, _, err := s.findLastMessage(ctx, shard.blobStream, filter)
	if err != nil {
		return err
	}
	if lastSequence, err = s.findLastSequenceBefore(ctx, shard.blobStream, cutoff, lastSequence); err != nil || lastSequence < oldestPage[0].Sequence {
		return err
	}
	return runRemoval(func() error { return s.purgeThrough(ctx, shard.blobStream, filter, lastSequence) })
}

// findLastSequenceBefore returns the sequence up to which the stream is older than cutoff, or lastSequence if the whole
// stream is.
func (s *Store) findLastSequenceBefore(ctx context.Context, streamName string, cutoff time.Time, lastSequence uint64) (uint64, error) {
	recentPage, _, err := s.readPage(ctx, streamName, getRequest{StartTime: cutoff, NextBySubject: ">", BatchSize: 1})
	if len(recentPage) > 0 {
		lastSequence = recentPage[0].Sequence - 1
	}
	return lastSequence, err
}

func (s *Store) expireEvents(ctx context.Context, shard streamShard, cutoff time.Time, lastSequence uint64) error {
	lastSequence, err := s.findLastSequenceBefore(ctx, shard.logStream, cutoff, lastSequence)
	if err != nil {
		return err
	}
	return s.purgeThrough(ctx, shard.logStream, shard.formatAuditSubject(subjects.AnySession), lastSequence)
}

func (s *Store) expireSessions(ctx context.Context, shard streamShard, cutoff time.Time, runRemoval func(func() error) error) (expiredCount int, err error) {
	countsBySubject, err := s.countBySubject(ctx, shard.logStream, shard.formatLogSubject(subjects.AnySession))
	if err != nil {
		return 0, err
	}
	// The map's random iteration order reduces conflicts between workers that sweep concurrently.
	for subject := range countsBySubject {
		sequence, lastWriteTime, err := s.findLastMessage(ctx, shard.logStream, subject)
		if err == nil && sequence > 0 && lastWriteTime.Before(cutoff) {
			if err = runRemoval(func() error { return s.removeSession(ctx, extractToken(subject), sequence) }); err == nil {
				expiredCount++
			}
		}
		if err != nil && !errors.Is(err, ErrConflict) {
			return expiredCount, err
		}
	}
	return expiredCount, nil
}

// expireOrphans removes the sessions that have a blob subject matching suffixPattern, no log record, and no blob write
// since cutoff.
func (s *Store) expireOrphans(ctx context.Context, shard streamShard, cutoff time.Time, suffixPattern string) error {
	blobCountsBySubject, err := s.countBySubject(ctx, shard.blobStream, shard.formatBlobSubject(subjects.AnySession, suffixPattern))
	if err != nil || len(blobCountsBySubject) == 0 {
		return err
	}
	recordCountsBySubject, err := s.countBySubject(ctx, shard.logStream, shard.formatLogSubject(subjects.AnySession))
	if err != nil {
		return err
	}
	for subject := range blobCountsBySubject {
		token := extractToken(subject)
		if recordCountsBySubject[shard.formatLogSubject(token)] > 0 {
			continue
		}
		sequence, lastWriteTime, err := s.findLastMessage(ctx, shard.blobStream, shard.formatBlobSubject(token, ">"))
		if err == nil && sequence > 0 && lastWriteTime.Before(cutoff) {
			err = s.removeSession(ctx, token, 0)
		}
		if err != nil && !errors.Is(err, ErrConflict) {
			return err
		}
	}
	return nil
}
