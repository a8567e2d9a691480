//go:build unix

package cluster

import (
	"errors"
	"fmt"
	"net/http"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"golang.org/x/sync/errgroup"

	"github.com/secateur/secateur/integration/cluster/internal/checker"
	"github.com/secateur/secateur/internal/rollup"
	"github.com/secateur/secateur/internal/store"
	"github.com/secateur/secateur/internal/store/replay"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/subjects"
)

// collectObservations adds the stored data and the product's loss reports to the calls that the agents recorded. It
// stops the proxies and workers, and compares views before and after the bucket is rebuilt.
func (f *faultFixture) collectObservations(sessions []*session) {
	t := f.t
	for _, proxySlot := range f.proxies {
		if instance := proxySlot.activeInstance.Load(); instance.Stop() != 0 {
			t.Errorf("a proxy exited with a non-zero code:\n%s", instance.Stderr())
		}
	}
	for shard := range shardCount {
		retryUntilSuccess(t, "wait for current replicas", func() error { return f.checkReplicasCurrent(store.FormatLogStreamName(shard)) })
		retryUntilSuccess(t, "read the log", func() error { return f.readLog(shard, sessions) })
	}
	var sessionStore *store.Store
	retryUntilSuccess(t, "open the store", func() (err error) {
		sessionStore, err = store.Open(t.Context(), f.adminJS.Conn())
		return err
	})
	f.retryForEachSession(sessions, "read the bodies", f.newBodyChecker(sessionStore))
	f.readLedger(rollup.NewReader(sessionStore), sessions)
	// The pool rejects requests for a session whose log cannot be replayed, and the checker reports that session.
	validSessions := slices.DeleteFunc(slices.Clone(sessions), func(agentSession *session) bool { return agentSession.ReplayError != "" })
	f.retryForEachSession(validSessions, "peek", f.newViewReader(func(agentSession *session, views []checker.Edits) { agentSession.LiveViews = views }))

	for _, worker := range f.workers {
		worker.Kill()
	}
	for _, child := range f.processes {
		if filepath.Base(child.command.Path) == "worker" {
			f.run.LossReports = append(f.run.LossReports, parseLossReports(child)...)
		}
	}
	f.startReplayer("--verify")
	f.collectReplayerReports()
	if len(validSessions) < len(sessions) {
		return // The replayer would fail on the invalid logs.
	}
	retryUntilSuccess(t, "delete the bucket", f.deleteBucket)
	f.replayers = nil
	f.startReplayer()
	f.collectReplayerReports()
	f.startWorker(f.url)
	f.retryForEachSession(validSessions, "peek", f.newViewReader(func(agentSession *session, views []checker.Edits) { agentSession.ReplayedViews = views }))
}

func (f *faultFixture) checkReplicasCurrent(streamName string) error {
	stream, err := f.adminJS.Stream(f.t.Context(), streamName)
	if err != nil || len(f.nodes) == 1 {
		return err
	}
	raftGroup := stream.CachedInfo().Cluster
	if raftGroup.Leader == "" || slices.ContainsFunc(raftGroup.Replicas, func(peer *jetstream.PeerInfo) bool { return !peer.Current }) {
		return fmt.Errorf("stream %s has no leader, or has a lagging replica", streamName)
	}
	return nil
}

func parseLossReports(child process) (reports []checker.LossReport) {
	for line := range strings.Lines(child.Stderr()) {
		var report checker.LossReport
		if strings.Contains(line, store.LossMessage) && wire.JSON.Unmarshal([]byte(line), &report) == nil {
			reports = append(reports, report)
		}
	}
	return reports
}

// collectReplayerReports waits for each replayer and records its losses and problems. Only the last replayer must
// produce a report, since a fault may have interrupted the others.
func (f *faultFixture) collectReplayerReports() {
	for i, replayer := range f.replayers {
		for replayer.isRunning() { // The replay of a long run exceeds the timeout of Wait.
			time.Sleep(50 * time.Millisecond)
		}
		replayer.Wait()
		// Only bucket losses are taken from the log. Other lines may repeat an old loss record with a new timestamp.
		f.run.LossReports = append(f.run.LossReports, slices.DeleteFunc(parseLossReports(replayer), func(lossReport checker.LossReport) bool { return lossReport.Kind != checker.BucketStream })...)
		var report replay.Report
		if err := wire.JSON.Unmarshal([]byte(replayer.Stdout()), &report); err != nil && i == len(f.replayers)-1 {
			f.t.Errorf("the replayer failed on a healthy cluster: %s", replayer.Stderr())
		}
		for _, loss := range report.Losses {
			f.run.LossReports = append(f.run.LossReports, checker.LossReport{Kind: string(loss.Kind), SessionID: loss.Session, Stream: loss.Stream, Detail: loss.Detail, ReportedAt: loss.FoundAt})
		}
		for _, problem := range report.Problems {
			f.run.ReplayProblems = append(f.run.ReplayProblems, checker.ReplayProblem{SessionID: problem.Session, Detail: problem.Message})
		}
	}
}

// retryForEachSession calls processSession for up to 8 sessions concurrently, and retries the sessions that fail.
func (f *faultFixture) retryForEachSession(sessions []*session, operation string, processSession func(*session) error) {
	pendingSessions := slices.Clone(sessions)
	retryUntilSuccess(f.t, operation, func() error {
		var group errgroup.Group
		group.SetLimit(8)
		for i, agentSession := range pendingSessions {
			group.Go(func() (err error) {
				if err = processSession(agentSession); err == nil {
					pendingSessions[i] = nil
				}
				return err
			})
		}
		err := group.Wait()
		pendingSessions = slices.DeleteFunc(pendingSessions, func(agentSession *session) bool { return agentSession == nil })
		return err
	})
}

// newViewReader returns a function that peeks at each conversation of a session and passes the edits to saveViews. It
// uses a new proxy, which has no cached edits that could affect the result.
func (f *faultFixture) newViewReader(saveViews func(*session, []checker.Edits)) func(*session) error {
	peekProxy := f.startProxy(f.url, 5*time.Second)
	return func(agentSession *session) error {
		var views []checker.Edits
		for _, conversation := range agentSession.conversations {
			path, body := conversation.buildPeekRequest()
			response, err := peekProxy.postRequest(newSessionProvider(), agentSession.uuid, path, body, "")
			if err != nil || response.status != http.StatusOK || response.reason == "degraded" {
				return errors.Join(err, fmt.Errorf("%s: status %d, %s: %.200s", agentSession.ID, response.status, response.reason, response.body))
			}
			edits, _ := conversation.findEdits(response.providerAttempt)
			views = append(views, edits)
		}
		saveViews(agentSession, views)
		return nil
	}
}

func (f *faultFixture) newBodyChecker(sessionStore *store.Store) func(*session) error {
	return func(agentSession *session) error {
		bodyByDigest, err := sessionStore.ReadBodies(f.t.Context(), subjects.Token(agentSession.ID), agentSession.referencedDigests)
		agentSession.MissingBodyCount = 0
		for _, digest := range agentSession.referencedDigests {
			if wire.ComputeDigest(bodyByDigest[digest]) != digest {
				agentSession.MissingBodyCount++
			}
		}
		return err
	}
}
