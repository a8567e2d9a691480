// Package launcher starts an agent so that it sends its model requests to a proxy and has the recall tool, without
// modifying the user's files.
//
// An Agent is the child process, and a launchConfig holds the rules for one supported program. A Route is one base URL
// of the agent, a RecallServer describes the MCP server that provides the tool, and a Frontend wraps the proxy of a
// run.
package launcher

import (
	"path/filepath"
	"slices"
	"strings"

	"github.com/secateur/secateur/internal/gateway/provider"
)

// serverName is the name under which agents register Secateur's MCP server. Agents include it in the tool's name.
const serverName = "secateur"

// A launchConfig holds all behavior that is specific to one agent.
type launchConfig struct {
	// command is the name of the agent's program, without directory and extension.
	command string
	// hasMCP is true if configureAgent declares the recall tool.
	hasMCP bool
	// listRoutes reads the agent's base URLs from its settings, the most likely route first.
	listRoutes func(*Agent) ([]Route, error)
	// configureAgent extends the agent's arguments and environment. Without a proxy, the list of routes may be empty.
	configureAgent func(*Agent, []Route, RecallServer) error
}

var launchConfigs = []launchConfig{
	{command: "claude", hasMCP: true, listRoutes: listClaudeRoutes, configureAgent: configureClaude},
	{command: "codex", hasMCP: true, listRoutes: listCodexRoutes, configureAgent: configureCodex},
	{command: "opencode", hasMCP: true, listRoutes: listOpencodeRoutes, configureAgent: configureOpencode},
	{command: "gemini", hasMCP: true, listRoutes: listGeminiRoutes, configureAgent: configureGemini},
	{command: "pi", listRoutes: listPiRoutes, configureAgent: configurePi},
}

var defaultLaunchConfig = launchConfig{listRoutes: listEnvRoutes, configureAgent: setBaseURLVariables}

func findLaunchConfig(program string) launchConfig {
	name := strings.ToLower(filepath.Base(program))
	// Windows and npm add these extensions.
	if extension := filepath.Ext(name); slices.Contains([]string{".exe", ".cmd", ".bat", ".js"}, extension) {
		name = strings.TrimSuffix(name, extension)
	}
	if i := slices.IndexFunc(launchConfigs, func(config launchConfig) bool { return config.command == name }); i >= 0 {
		return launchConfigs[i]
	}
	return defaultLaunchConfig
}

// RecallServer describes how an agent starts the MCP server that provides the recall tool.
type RecallServer struct {
	Program string
	Args    []string
	// Env holds the secrets, because any local user can read a process's arguments.
	Env map[string]string
	// url is the proxy's MCP endpoint, or "" without a proxy.
	url string
}

// SecretVariable names the environment variable with the secret that authorizes recall searches. It has no flag,
// because other users can read a process's arguments.
const SecretVariable = "SECATEUR_RECALL_SECRET"

const anthropicURLVariable, openAIURLVariable = "ANTHROPIC_BASE_URL", "OPENAI_BASE_URL"

// newEnvRoute returns a route whose base URL is in the environment variable name, as the official SDKs expect.
func (a *Agent) newEnvRoute(name string, api *provider.Provider, pathSuffix string) Route {
	return Route{name: name, API: api, pathSuffix: pathSuffix, userBaseURL: setting{a.getenv(name), name}}
}

func listEnvRoutes(agent *Agent) ([]Route, error) {
	return []Route{agent.newEnvRoute(anthropicURLVariable, provider.Anthropic, ""), agent.newEnvRoute(openAIURLVariable, provider.OpenAI, "/v1")}, nil
}

func setBaseURLVariables(agent *Agent, routes []Route, _ RecallServer) error {
	for _, route := range routes {
		agent.setenv(route.name, route.agentBaseURL)
	}
	return nil
}
