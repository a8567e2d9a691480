package worker

import (
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/subjects"
)

const (
	heartbeatInterval = time.Second
	// maxMissedHeartbeats is the number of missed heartbeats after which a worker is removed from the member list.
	// Clients fail over much sooner.
	maxMissedHeartbeats = 4
)

// membership tracks the live workers of the pool. Each worker publishes a heartbeat every heartbeatInterval and a final
// announcement at shutdown. A peer's missed heartbeat counts only if this worker received its own previous heartbeat,
// so a paused or partitioned worker does not remove its peers. The member list is only an optimization: a stale list
// causes extra reads and changes no answer.
type membership struct {
	nc     *nats.Conn
	selfID wire.Digest
	// memberList is nil until another worker's announcement arrives, so clients of a single-worker pool keep using the
	// plain session subjects.
	memberList atomic.Pointer[wire.MemberList]

	// Only the goroutine of runMembershipLoop accesses the remaining fields.
	missedHeartbeatsByWorker map[wire.Digest]int
	// hasEcho is true if this worker received its own last heartbeat. If not, missing heartbeats may be caused by this
	// worker's connection.
	hasEcho bool
}

func newMembership(nc *nats.Conn) *membership {
	return &membership{nc: nc, selfID: wire.Digest(rand.Uint64()), missedHeartbeatsByWorker: map[wire.Digest]int{}}
}

func (m *membership) formatAddress() subjects.WorkerName {
	return subjects.WorkerName(m.selfID.String())
}

func (m *membership) publishAnnouncement(status string) {
	_ = m.nc.Publish(subjects.Workers, []byte(status+" "+m.selfID.String())) // peers tolerate a lost announcement
}

func (m *membership) handleAnnouncement(announcement []byte) {
	status, encodedID, _ := strings.Cut(string(announcement), " ")
	workerID, isValid := wire.ParseDigest(encodedID)
	_, isKnown := m.missedHeartbeatsByWorker[workerID]
	switch {
	case !isValid:
	case workerID == m.selfID:
		m.hasEcho = true
	case status == wire.AnnouncementLeaving && isKnown:
		delete(m.missedHeartbeatsByWorker, workerID)
		m.rebuildMemberList(m.selfID)
	case status == wire.AnnouncementAlive:
		if m.missedHeartbeatsByWorker[workerID] = 0; !isKnown {
			m.rebuildMemberList(m.selfID)
			m.publishAnnouncement(wire.AnnouncementAlive) // so that a new worker does not wait for the next heartbeat
		}
	}
}

func (m *membership) sendHeartbeat() {
	for workerID := range m.missedHeartbeatsByWorker {
		if m.hasEcho {
			m.missedHeartbeatsByWorker[workerID]++
		}
		if m.missedHeartbeatsByWorker[workerID] > maxMissedHeartbeats {
			delete(m.missedHeartbeatsByWorker, workerID)
			m.rebuildMemberList(m.selfID)
		}
	}
	m.hasEcho = false
	m.publishAnnouncement(wire.AnnouncementAlive)
}

func (m *membership) leavePool() {
	if m.memberList.Load() != nil {
		m.rebuildMemberList()
	}
	m.publishAnnouncement(wire.AnnouncementLeaving)
}

// rebuildMemberList replaces the member list with the other live workers and additionalIDs.
func (m *membership) rebuildMemberList(additionalIDs ...wire.Digest) {
	m.memberList.Store(new(wire.NewMemberList(slices.AppendSeq(additionalIDs, maps.Keys(m.missedHeartbeatsByWorker)))))
}

// countWorkers returns the size of the member list, which includes this worker until it leaves the pool.
func (m *membership) countWorkers() int {
	if memberList := m.memberList.Load(); memberList != nil {
		return len(memberList.Workers)
	}
	return 1
}

// isPreferredWorker reports whether this worker is the preferred worker of the session token.
func (m *membership) isPreferredWorker(token subjects.Token) bool {
	memberList := m.memberList.Load()
	if memberList == nil {
		return true
	}
	preferredIndex := memberList.FindPreferredWorker(string(token), func(int) bool { return true })
	return preferredIndex >= 0 && memberList.Workers[preferredIndex] == m.selfID
}

// findMemberListUpdate returns the encoded member list if clientTag is set and differs from the current tag, and ""
// otherwise.
func (m *membership) findMemberListUpdate(clientTag string) string {
	if memberList := m.memberList.Load(); memberList != nil && clientTag != "" && clientTag != memberList.Tag {
		return memberList.Names
	}
	return ""
}
