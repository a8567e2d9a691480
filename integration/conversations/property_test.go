package conversations

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"net/http"
	"slices"
	"testing"
	"time"

	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/wire"
)

var (
	seedCount = flag.Int("seeds", 6, "number of seeds that the property test runs")
	firstSeed = flag.Int("first-seed", 0, "first seed of the property test")
)

const (
	actionsPerSeed   = 450
	maxConversations = 6
)

// trackedAgent is a conversation with the view of it that the provider last accepted.
type trackedAgent struct {
	*agent
	name         string
	acceptedView []string
	// lastProxy served the last request. isUnreported is true if that proxy was killed before it could report the
	// request to the pool.
	lastProxy                *proxyInstance
	isDegraded, isUnreported bool
}

// simulation interleaves conversations under one session ID over two proxies. Each action, drawn at random by weight,
// extends or forks a conversation or injects a fault, and sendAndVerify checks every response.
type simulation struct {
	*fixture
	random        *rand.Rand
	proxies       [2]*proxyInstance
	conversations []*trackedAgent
	isOutage      bool

	trace        []string
	countsByKind map[string]int
	violations   []string
}

func (s *simulation) run(seed int) {
	s.random, s.countsByKind = rand.New(rand.NewPCG(uint64(seed), 9)), map[string]int{}
	s.proxies = [2]*proxyInstance{s.startProxy(), s.startProxy()}
	id := []string{"5b0a4d0e-0c53-4d0b-9d0c-1f2e3d4c5b6a", "", "team"}[seed%3]
	model := []string{nonBindingModel, chatModel, bindingModel, chatModel}[seed%4]
	s.addConversation("main", s.newAgent(id, model, "Do the task."))
	s.conversations[0].addReadCall("first")
	actions := []struct {
		weight int
		run    func(*trackedAgent)
	}{
		{60, s.sendStep}, {4, s.sendUserTurn}, {3, s.startFork}, {3, s.sendRetry}, {1, s.startDuplicate}, {3, s.startSubAgent}, {4, s.sendSideRequest}, {1, s.compactHistory},
		{2, s.injectOverload}, {7, s.expireCache}, {3, s.restartProxy}, {2, s.toggleOutage},
	}
	for actionIndex := range actionsPerSeed {
		s.advanceClock(time.Second)
		conversation := s.conversations[s.random.IntN(len(s.conversations))]
		// A rejection disables the session's rounds, so rejections are injected only in the last quarter.
		if actionIndex > actionsPerSeed*3/4 && s.random.IntN(12) == 0 {
			conversation.addReadCall(s.generateName())
			s.sendAndVerify(conversation, "rejected step", faultRejectEdits)
			continue
		}
		if s.isOutage && s.random.IntN(6) == 0 {
			s.toggleOutage(conversation)
		}
		// 93 is the sum of the weights in actions.
		remainingWeight := s.random.IntN(93)
		for _, action := range actions {
			if remainingWeight -= action.weight; remainingWeight < 0 {
				action.run(conversation)
				break
			}
		}
	}
}

func (s *simulation) generateName() string { return fmt.Sprint("f", s.random.Uint32()) }

func (s *simulation) addConversation(kind string, baseAgent *agent) {
	conversation := &trackedAgent{agent: baseAgent, name: fmt.Sprint(kind, len(s.trace))}
	if s.conversations = append(s.conversations, conversation); len(s.conversations) > maxConversations {
		evictedIndex := 1 + s.random.IntN(maxConversations-1)
		s.conversations = slices.Delete(s.conversations, evictedIndex, evictedIndex+1)
	}
	s.sendAndVerify(conversation, kind, "")
}

func (s *simulation) sendStep(conversation *trackedAgent) {
	if len(conversation.messages) > 50 {
		s.compactHistory(conversation)
		return
	}
	conversation.addReadCall(s.generateName())
	s.sendAndVerify(conversation, "step", "")
}

func (s *simulation) sendUserTurn(conversation *trackedAgent) {
	conversation.addAssistantMessage("Done.").addUserMessage("Now " + s.generateName())
	s.sendAndVerify(conversation, "turn", "")
}

// forkRecentRequest returns a new conversation whose history is one of the last maxLookback requests of conversation.
func (s *simulation) forkRecentRequest(conversation *trackedAgent, maxLookback int) *agent {
	return conversation.forkAt(conversation.requestLengths[max(0, len(conversation.requestLengths)-1-s.random.IntN(maxLookback))])
}

func (s *simulation) startFork(conversation *trackedAgent) {
	if fork := s.forkRecentRequest(conversation, 12); s.random.IntN(2) == 0 {
		s.addConversation("fork", fork.addReadCall(s.generateName()))
	} else {
		s.addConversation("fork", fork.addUserMessage("Try "+s.generateName()))
	}
}

func (s *simulation) sendRetry(conversation *trackedAgent) {
	s.sendAndVerify(&trackedAgent{agent: s.forkRecentRequest(conversation, 6), name: "retry of " + conversation.name}, "retry", "")
}

func (s *simulation) startDuplicate(conversation *trackedAgent) {
	s.addConversation("duplicate", s.newAgent(conversation.sessionID, conversation.model, "Do the task."))
	duplicate := s.conversations[len(s.conversations)-1]
	duplicate.addReadCall("first")
	s.sendAndVerify(duplicate, "step", "")
}

func (s *simulation) startSubAgent(conversation *trackedAgent) {
	subAgent := conversation.forkAt(len(conversation.messages))
	switch s.random.IntN(3) {
	case 0:
		subAgent = s.newAgent(conversation.sessionID, conversation.model, "Search.").addReadCall(s.generateName())
	case 1:
		subAgent.addAssistantMessage("I will delegate.")
	}
	s.addConversation("sub-agent", subAgent.addUserMessage("You are the sub-agent "+s.generateName()))
}

func (s *simulation) sendSideRequest(conversation *trackedAgent) {
	sideAgent := conversation.forkAt(len(conversation.messages)).addUserMessage("Give it a title.")
	if sideAgent.model != bindingModel { // with bindingModel, changing the tools would be a caller error
		sideAgent.toolName = []string{"", "title", "read"}[s.random.IntN(3)]
	}
	s.sendAndVerify(&trackedAgent{agent: sideAgent, name: "side of " + conversation.name}, "side request", "")
}

func (s *simulation) compactHistory(conversation *trackedAgent) {
	if len(conversation.requestLengths) < 8 {
		return
	}
	keptMessages := conversation.messages[conversation.requestLengths[len(conversation.requestLengths)-7]:]
	if conversation.model == bindingModel {
		keptMessages = nil
	}
	conversation.agent = s.newAgent(conversation.sessionID, conversation.model, "Summary "+s.generateName())
	conversation.messages, conversation.acceptedView = append(conversation.messages, keptMessages...), nil
	s.sendAndVerify(conversation, "compaction", "")
}

func (s *simulation) injectOverload(conversation *trackedAgent) {
	conversation.addReadCall(s.generateName())
	s.sendAndVerify(conversation, "failed step", faultOverloaded)
	s.sendAndVerify(conversation, "step", "")
}

func (s *simulation) expireCache(*trackedAgent) {
	s.recordEvent("pause", "")
	s.advanceClock(time.Hour)
}

func (s *simulation) restartProxy(*trackedAgent) {
	proxyIndex := s.random.IntN(2)
	s.recordEvent("restart", fmt.Sprint("proxy ", proxyIndex))
	s.proxies[proxyIndex].kill()
	for _, conversation := range s.conversations {
		conversation.isUnreported = conversation.isUnreported || s.isOutage && conversation.isDegraded && conversation.lastProxy == s.proxies[proxyIndex]
	}
	s.proxies[proxyIndex] = s.startProxy()
}

func (s *simulation) toggleOutage(*trackedAgent) {
	if s.isOutage = !s.isOutage; s.isOutage {
		s.recordEvent("outage", "")
		s.pool.RestartWorkers(0)
		return
	}
	s.trace = append(s.trace, "outage ended")
	s.pool.RestartWorkers(2)
	for _, testProxy := range s.proxies {
		testProxy.waitForOutcomes()
	}
}

func (s *simulation) recordEvent(kind, detail string) {
	s.countsByKind[kind]++
	s.trace = append(s.trace, kind+": "+detail)
}

// sendAndVerify sends conversation through a random proxy. It records a violation if the request fails without an
// injected overload, or if a message of acceptedView changes. A change is allowed:
//   - in a round or a recovery;
//   - in an outage, unless the same proxy served the previous request while not degraded;
//   - after a proxy was killed before it reported the previous request.
func (s *simulation) sendAndVerify(conversation *trackedAgent, kind, fault string) {
	proxyIndex := s.random.IntN(2)
	actual := conversation.send(s.proxies[proxyIndex].url, fault)
	s.recordEvent(kind, fmt.Sprintf("%s, %d messages, proxy %d: %d %s %s, %d edits", conversation.name, len(conversation.messages), proxyIndex, actual.status, actual.reason, actual.recovery, actual.countEdits()))
	s.countsByKind["requests"]++
	// Conversations with identical tools and history are indistinguishable, so they share their tracked state.
	for _, peer := range s.conversations {
		if peer != conversation && peer.toolName == conversation.toolName && slices.Equal(peer.messages, conversation.messages) {
			defer func() {
				peer.acceptedView, peer.lastProxy, peer.isDegraded = conversation.acceptedView, conversation.lastProxy, conversation.isDegraded
			}()
			conversation.acceptedView, conversation.lastProxy, conversation.isDegraded, conversation.isUnreported = peer.acceptedView, peer.lastProxy, peer.isDegraded, peer.isUnreported
		}
	}
	if actual.status != http.StatusOK {
		if conversation.requestLengths = append(conversation.requestLengths, len(conversation.messages)); fault != faultOverloaded {
			s.violations = append(s.violations, fmt.Sprintf("action %d: request of %s failed: %.200s", len(s.trace)-1, conversation.name, actual.responseBody))
		}
		// A round that the failed request opened belongs to this conversation, so its view may change.
		if actual.reason == "pruned" {
			conversation.acceptedView = nil
		}
		return
	}
	isDegraded := actual.reason == "degraded"
	switch changedCount := countChangedMessages(conversation.acceptedView, actual.view); {
	case actual.reason == "pruned":
		s.countsByKind["rounds"]++
	case len(actual.attemptBodies) > 1:
		s.countsByKind["recovered"]++
	case changedCount == 0:
	case isDegraded:
		s.countsByKind["changed in an outage"]++
		if conversation.lastProxy == s.proxies[proxyIndex] && !conversation.isDegraded {
			s.violations = append(s.violations, fmt.Sprintf("action %d: degraded view of %s changed, although the proxy held its edits", len(s.trace)-1, conversation.name))
		}
	case conversation.isUnreported:
		s.countsByKind["changed after a proxy was killed in an outage"]++
	default:
		s.violations = append(s.violations, fmt.Sprintf("action %d: %d accepted messages of %s changed, expected 0", len(s.trace)-1, changedCount, conversation.name))
	}
	conversation.acceptedView, conversation.lastProxy, conversation.isDegraded, conversation.isUnreported = actual.view, s.proxies[proxyIndex], isDegraded, false
}

func buildConfig(seed int) wire.Config {
	config := wire.Config{BoundThinking: settings.ThinkingDrop, MinPrunableToolChars: new(int64(2000))}
	if seed%5 == 4 {
		config.Mode, config.KeepLastAssistants = settings.ModePayback, new(3)
	}
	// In mode auto, a model that binds its thinking uses server-side clearing, and the other models get edits.
	if seed%3 == 2 && seed%5 != 4 {
		config.Mode, config.BoundThinking, config.KeepLastAssistants = settings.ModeAuto, "", new(3)
	}
	return config
}

func TestRandomConversations_NoneFailsOrLosesPrefix(t *testing.T) {
	totalsByKind := map[string]int{}
	for seed := *firstSeed; seed < *firstSeed+*seedCount; seed++ {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			sim := &simulation{fixture: newFixture(t, buildConfig(seed))}
			sim.run(seed)
			for kind, count := range sim.countsByKind {
				totalsByKind[kind] += count
			}
			if len(sim.violations) > 0 {
				for traceIndex, line := range sim.trace {
					t.Log(traceIndex, line)
				}
				t.Errorf("violations = %q, expected none", sim.violations)
			}
		})
	}
	t.Log(totalsByKind)
	for _, kind := range []string{"fork", "retry", "duplicate", "sub-agent", "side request", "compaction", "restart", "outage", "rounds", "recovered"} {
		if totalsByKind[kind] == 0 {
			t.Errorf("count of %q events = 0, expected at least 1", kind)
		}
	}
}
