package main

import (
	"github.com/secateur/secateur/internal/testkit/fakeprovider"
	"github.com/secateur/secateur/internal/testkit/verifier"
)

// proxySession is a session of one agent through `secateur proxy`.
type proxySession struct {
	name          string
	driver        agentDriver
	extraSettings string // fields of the proxy's settings, in addition to mode and ttl
	expected      verifier.Expectation
	hasCapture    bool // --record writes a capture of the session
}

// agentDriver specifies how to launch one agent and how to call its tools.
type agentDriver struct {
	program           string // path relative to node_modules
	vendor            fakeprovider.Vendor
	urlFlag           string // the proxy's upstream flag, for a provider other than Anthropic and OpenAI
	buildLaunchConfig func(environment agentEnvironment, turn turn) launchConfig
	newReadCall       func(path string) fakeprovider.Call

	// subAgentCalls run a sub-agent to completion. If it is nil, the session has no compaction either.
	subAgentCalls []fakeprovider.Call
	// compactionTurn is the turn in which buildLaunchConfig must trigger a compaction.
	compactionTurn turn
}

// agentEnvironment is an agent's home directory and the base URL of its provider.
type agentEnvironment struct{ homeDir, baseURL string }

// launchConfig holds the arguments, environment variables and files for one invocation of an agent.
type launchConfig struct {
	args, env []string
	files     map[string]string // keyed by path relative to the home directory
}

func listProxySessions() []proxySession {
	sessions := []proxySession{
		{name: "claude-code", driver: claudeCode, hasCapture: true,
			expected: verifier.Expectation{RequiresSubAgentAndCompaction: true, NoRoundReason: "bound-thinking"}},
		{name: "claude-code-drop", driver: claudeCode, extraSettings: `boundThinking: "drop"`,
			expected: verifier.Expectation{RequiresSubAgentAndCompaction: true, RequiresDroppedThinking: true}},
		{name: "codex", driver: codex, hasCapture: true, expected: verifier.Expectation{RequiresSubAgentAndCompaction: true}},
		{name: "opencode", driver: opencode, hasCapture: true, expected: verifier.Expectation{RequiresSubAgentAndCompaction: true}},
		{name: "gemini", driver: geminiCLI},
		{name: "claude-code-bedrock", driver: claudeCodeOnBedrock, extraSettings: `boundThinking: "drop"`,
			expected: verifier.Expectation{RequiresSubAgentAndCompaction: true, RequiresDroppedThinking: true}},
		{name: "claude-code-vertex", driver: claudeCodeOnVertex, extraSettings: `boundThinking: "drop"`,
			expected: verifier.Expectation{RequiresSubAgentAndCompaction: true, RequiresDroppedThinking: true}},
	}
	for _, api := range piAPIs {
		sessions = append(sessions, proxySession{name: "pi-" + api.name, driver: newPiDriver(api)}, proxySession{name: "openclaw-" + api.name, driver: newOpenClawDriver(api)})
	}
	return sessions
}
