//go:build unix

package cluster

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net/http"
	"path"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tidwall/gjson"

	"github.com/secateur/secateur/integration/cluster/internal/checker"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/subjects"
)

const (
	callsPerSession        = 80
	callsPerPause          = 30
	maxConversations       = 3
	compactionMessageCount = 20
	recoveryTimeout        = time.Minute
)

// session is a simulated agent's set of interleaved conversations under one session ID.
type session struct {
	// Session.ID is the subject token. The agent sends uuid, from which the proxy derives poolID.
	*checker.Session
	uuid, poolID       string
	random             *rand.Rand
	provider           *sessionProvider
	proxies            []*proxy
	activeProxy        *proxy
	waitForInterval    func()
	lastConversationID int
	conversations      []*conversation
	// referencedDigests holds the sorted digests of the messages that the session's log references.
	referencedDigests []wire.Digest
}

func (s *session) generateName() string { return fmt.Sprint("f", s.random.Uint32()) }

func (s *session) appendRandomToolCall(conversation *conversation) *conversation {
	sizeBytes := 150 + s.random.IntN(350)
	switch sample := s.random.IntN(40_000); {
	case sample == 0:
		sizeBytes = 1200 << 10 // sent in fragments
	case sample < 40:
		sizeBytes = 80 << 10 // stored as a blob
	}
	file := s.generateName()
	return conversation.appendToolCall(file, strings.Repeat(file+" ", sizeBytes/(len(file)+1)))
}

// forkConversation returns a new conversation with the first messageCount messages of parent.
func (s *session) forkConversation(parent *conversation, messageCount int) *conversation {
	s.lastConversationID++
	return &conversation{id: s.lastConversationID, sessionProfile: parent.sessionProfile, messages: slices.Clone(parent.messages[:messageCount])}
}

func (s *session) forkFromEarlierRequest(parent *conversation) *conversation {
	return s.forkConversation(parent, parent.requestLengths[max(0, len(parent.requestLengths)-1-s.random.IntN(6))])
}

func (s *session) startConversation(kind string, newConversation *conversation) {
	if s.conversations = append(s.conversations, newConversation); len(s.conversations) > maxConversations {
		evictedIndex := 1 + s.random.IntN(maxConversations-1)
		s.conversations = slices.Delete(s.conversations, evictedIndex, evictedIndex+1)
	}
	s.sendRequest(kind, newConversation, "")
}

// runRandomStep advances a random conversation. It compacts a long history. Otherwise it picks by fixed probabilities a
// fork, a retry, a sub-agent, a provider fault, a new user turn or, most often, a tool call.
func (s *session) runRandomStep() {
	conversation := pickRandom(s.random, s.conversations)
	switch sample := s.random.IntN(100); {
	case len(conversation.messages) >= compactionMessageCount:
		keptMessages := conversation.messages[conversation.requestLengths[max(0, len(conversation.requestLengths)-4)]:]
		if *conversation = *s.forkConversation(conversation, 0).appendUserMessage("Summary " + s.generateName()); !conversation.hasBoundThinking { // Bound thinking would be invalid after the summary.
			conversation.messages = append(conversation.messages, keptMessages...)
		}
		s.sendRequest("compaction", conversation, "")
	case sample < 3:
		s.startConversation("fork", s.appendRandomToolCall(s.forkFromEarlierRequest(conversation)))
	case sample < 6:
		s.sendRequest("retry", s.forkFromEarlierRequest(conversation), "")
	case sample < 8:
		s.startConversation("sub-agent", s.forkConversation(conversation, len(conversation.messages)).appendUserMessage("You are the sub-agent "+s.generateName()))
	case sample < 9:
		s.startConversation("sub-agent", s.appendRandomToolCall(s.forkConversation(conversation, 0).appendUserMessage("Search.")))
	case sample < 13:
		s.sendRequest("overloaded", s.appendRandomToolCall(conversation), faultOverloaded)
		s.sendRequest("retry", conversation, "")
	case sample < 15:
		s.sendRequest("too long", s.appendRandomToolCall(conversation), faultPromptTooLong)
	case sample < 23 && len(s.Calls) > callsPerSession*3/4: // A rejection disables a session's rounds, so it is injected only in the last quarter.
		s.sendRequest("edits rejected", s.appendRandomToolCall(conversation), faultRejectEdits)
	case sample < 30:
		s.sendRequest("turn", conversation.appendReply("Done.").appendUserMessage("Now "+s.generateName()), "")
	default:
		s.sendRequest("step", s.appendRandomToolCall(conversation), "")
	}
}

// computeDelay returns the delay before the next request. It occasionally lets the cache expire. During an outage it
// backs off exponentially, up to 32 times agentInterval, so that a busy machine can process the resent requests.
func (s *session) computeDelay() time.Duration {
	degradedCount := 0
	for degradedCount < len(s.Calls) && s.Calls[len(s.Calls)-1-degradedCount].IsDegraded() {
		degradedCount++
	}
	if degradedCount > 0 {
		return time.Duration(s.random.Int64N(int64(agentInterval << min(degradedCount-1, 5))))
	}
	if s.random.IntN(callsPerPause) == 0 && !s.IsAuto { // In mode auto, a cache is cold only after a minute.
		return cacheTTL
	}
	return 0
}

// sendRequest sends one model request and records it in Calls.
func (s *session) sendRequest(kind string, conversation *conversation, injectedFault providerFault) {
	if s.activeProxy == nil || s.random.IntN(3) == 0 {
		s.activeProxy = pickRandom(s.random, s.proxies)
	}
	requestPath, body := conversation.buildRequest()
	call := &checker.Call{Kind: kind, ConversationID: conversation.id, History: computeDigests(conversation.messages)}
	time.Sleep(s.computeDelay())
	s.waitForInterval()
	call.StartTime = time.Now()
	response, err := s.activeProxy.postRequest(s.provider, s.uuid, requestPath, body, injectedFault)
	call.EndTime, call.ProxyPID, call.Reason, call.AttemptCount = time.Now(), response.pid, response.reason, response.attemptCount
	call.Edits, call.Capabilities = conversation.findEdits(response.providerAttempt)
	if call.IsAccepted = err == nil && response.status == http.StatusOK; call.IsAccepted {
		call.BilledUsage = response.computeUsage()
	}
	// An injected failure contains the providerFault's text, and is expected to reach the agent.
	if !call.IsAccepted && (injectedFault == "" || !strings.Contains(response.body, string(injectedFault))) {
		call.Failure = fmt.Sprintf("status %d, error %v: %.200s", response.status, err, response.body)
	}
	if call.IsAccepted && conversation.hasBoundThinking {
		conversation.thinkingBlock = gjson.Get(response.body, "content.0").Raw + ","
	}
	conversation.requestLengths, s.Calls = append(conversation.requestLengths, len(conversation.messages)), append(s.Calls, call)
}

func pickProfile(random *rand.Rand) sessionProfile {
	profile := sessionProfile{route: pickRandom(random, routes), tenant: pickRandom(random, []string{"", "", "", unlimitedTenant, unlimitedTenant, costLimitedTenant})}
	if profile.breakpoint = profile.shortBreakpoint; profile.tenant != "" && random.IntN(2) == 0 {
		profile.breakpoint = profile.longBreakpoint
	}
	return profile
}

// workload is a set of concurrent simulated agents, each of which runs one session at a time.
type workload struct {
	requestCount atomic.Int64
	isStopping   atomic.Bool
	cancel       context.CancelFunc
	agentGroup   sync.WaitGroup

	mu       sync.Mutex
	sessions []*session
}

// startWorkload starts agentCount agents, each of which sends at most one request per interval.
func startWorkload(t *testing.T, proxies []*proxy, agentCount int, interval time.Duration) *workload {
	agentLoad := &workload{}
	ctx, cancel := context.WithCancel(t.Context())
	agentLoad.cancel = cancel
	for agentIndex := range agentCount {
		agentLoad.agentGroup.Go(func() {
			random := rand.New(rand.NewPCG(*seedFlag, uint64(agentIndex)))
			nextRequestTime := time.Now().Add(interval * time.Duration(agentIndex) / time.Duration(agentCount))
			waitForInterval := func() {
				time.Sleep(max(checker.MinCallGap, time.Until(nextRequestTime)))
				nextRequestTime = time.Now().Add(interval)
				agentLoad.requestCount.Add(1)
			}
			for !agentLoad.isStopping.Load() && ctx.Err() == nil {
				id := fmt.Sprintf("%08x-0000-4000-8000-%012x", agentIndex, time.Now().UnixMilli())
				firstConversation := &conversation{sessionProfile: pickProfile(random)}
				poolID := path.Join(firstConversation.tenant, id)
				agentSession := &session{
					Session: &checker.Session{ID: string(check.Must(subjects.Encode(poolID))), Route: firstConversation.name, IsAuto: firstConversation.tenant != ""},
					uuid:    id, poolID: poolID, provider: newSessionProvider(),
					random: rand.New(rand.NewPCG(random.Uint64(), 1)), proxies: proxies, waitForInterval: waitForInterval,
				}
				agentSession.startConversation("step", agentSession.appendRandomToolCall(firstConversation.appendUserMessage("Do the task.")))
				// A session ends only with a non-degraded call, so that every outage has a measured end.
				for ctx.Err() == nil && (agentSession.Calls[len(agentSession.Calls)-1].IsDegraded() || !agentLoad.isStopping.Load() && len(agentSession.Calls) < callsPerSession) {
					agentSession.runRandomStep()
				}
				agentSession.provider = nil
				agentLoad.mu.Lock()
				agentLoad.sessions = append(agentLoad.sessions, agentSession)
				agentLoad.mu.Unlock()
			}
		})
	}
	t.Cleanup(agentLoad.agentGroup.Wait)
	return agentLoad
}

// stopAgents waits until every agent has had a response from the pool, and returns all sessions. It fails the test for
// each session that is still degraded after recoveryTimeout.
func (w *workload) stopAgents(t *testing.T) []*session {
	t.Helper()
	w.isStopping.Store(true)
	defer time.AfterFunc(recoveryTimeout, w.cancel).Stop()
	w.agentGroup.Wait()
	for _, agentSession := range w.sessions {
		if agentSession.Calls[len(agentSession.Calls)-1].IsDegraded() {
			t.Errorf("session %s did not recover within %s", agentSession.ID, recoveryTimeout)
		}
	}
	return w.sessions
}
