package simulate

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/secateur/secateur/internal/agentlog"
)

// requestTrace holds the deduplication keys of a session's billed requests, to detect the same requests in other logs.
type requestTrace struct {
	deduplicationKeys []uint64
	lastRequestMs     int64
}

// duplicateSet holds the requests of a session that are charged to other sessions.
type duplicateSet struct {
	deduplicationKeys map[uint64]bool
	// ownerName is the name of the session that is charged for the last duplicate.
	ownerName string
}

// findDuplicates assigns a request that occurs in several sessions to the session that ended first. That session is the
// parent of a resumed session, and usually the parent of a fork.
func findDuplicates(logs []logResult) map[*Session]duplicateSet {
	var sessions []*Session
	for _, log := range logs {
		for i := range log.sessions {
			sessions = append(sessions, &log.sessions[i])
		}
	}
	slices.SortStableFunc(sessions, func(a, b *Session) int {
		return cmp.Or(cmp.Compare(a.requestTrace.lastRequestMs, b.requestTrace.lastRequestMs), cmp.Compare(a.RequestCount, b.RequestCount))
	})
	ownerByDeduplicationKey, duplicatesBySession := map[uint64]*Session{}, map[*Session]duplicateSet{}
	for _, session := range sessions {
		duplicates := duplicateSet{deduplicationKeys: map[uint64]bool{}}
		for _, deduplicationKey := range session.requestTrace.deduplicationKeys {
			if owner := ownerByDeduplicationKey[deduplicationKey]; owner == nil {
				ownerByDeduplicationKey[deduplicationKey] = session
			} else if owner != session && deduplicationKey != 0 {
				duplicates.deduplicationKeys[deduplicationKey], duplicates.ownerName = true, owner.Name
			}
		}
		if duplicates.ownerName != "" {
			duplicatesBySession[session] = duplicates
		}
	}
	return duplicatesBySession
}

// excludeDuplicates replays each session with duplicate requests a second time, without counting the duplicates.
// Keeping all logs in memory until the duplicates are known would need far more memory.
func excludeDuplicates(ctx context.Context, files []string, logs []logResult, options *Options) {
	duplicatesBySession := findDuplicates(logs)
	var group errgroup.Group
	group.SetLimit(maxConcurrentLogs)
	for i := range logs {
		group.Go(func() error {
			logs[i].replayDuplicatedSessions(ctx, files[i], duplicatesBySession, options)
			return nil
		})
	}
	_ = group.Wait() // errors are recorded in logs
}

func (log *logResult) replayDuplicatedSessions(ctx context.Context, path string, duplicatesBySession map[*Session]duplicateSet, options *Options) {
	recordedSessions, keptSessions := log.pipedSessions, []Session(nil)
	for i, session := range log.sessions {
		duplicates, err := duplicatesBySession[&log.sessions[i]], ctx.Err()
		if duplicates.ownerName != "" && recordedSessions == nil && err == nil {
			recordedSessions, err = agentlog.Read(path)
		}
		if duplicates.ownerName != "" && err == nil {
			session, err = duplicates.replay(ctx, recordedSessions, &session, options)
		}
		if err != nil {
			log.errs = append(log.errs, err)
			continue
		}
		keptSessions = append(keptSessions, session)
	}
	log.sessions = keptSessions
}

func (d duplicateSet) replay(ctx context.Context, recordedSessions []agentlog.Session, originalSession *Session, options *Options) (Session, error) {
	index := slices.IndexFunc(recordedSessions, func(candidate agentlog.Session) bool { return candidate.Name == originalSession.Name })
	if index < 0 {
		return Session{}, fmt.Errorf("%s: log changed during the simulation, and no longer contains the session", originalSession.Name)
	}
	session, err := replayExcluding(ctx, &recordedSessions[index], d.deduplicationKeys, options)
	if err != nil {
		return Session{}, fmt.Errorf("%s: %w", originalSession.Name, err)
	}
	billedCount := len(session.requestTrace.deduplicationKeys)
	session.Notes = append(session.Notes, fmt.Sprintf("%d of its %d requests repeat those of %s, and are counted there", billedCount-session.RequestCount, billedCount, d.ownerName))
	return session, nil
}
