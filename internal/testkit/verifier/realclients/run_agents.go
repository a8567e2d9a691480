package main

import (
	"fmt"
	"slices"
	"strings"

	"github.com/secateur/secateur/internal/testkit/fakeprovider"
)

// runAgent is an agent with a user's existing configuration: a custom base URL and the user's own MCP server.
type runAgent struct {
	agentDriver
	name string
	// buildSettingsFiles returns the user's settings files, keyed by their paths relative to the home directory.
	buildSettingsFiles   func(upstreamURL, nodePath, serverPath string) map[string]string
	buildRunLaunchConfig func(upstreamURL string, turn turn) launchConfig
	// newMCPCall returns a call to a tool of an MCP server. It is nil for an agent without MCP.
	newMCPCall func(server, tool, input string) fakeprovider.Call
}

// userMCPServerScript implements the user's MCP server in Node.js.
const userMCPServerScript = `require("readline").createInterface({input: process.stdin}).on("line", line => {
  const {id, method, params} = JSON.parse(line);
  const result = {
    "initialize": {protocolVersion: params?.protocolVersion, capabilities: {tools: {}}, serverInfo: {name: "own", version: "1"}},
    "tools/list": {tools: [{name: "greet", description: "Greets.", inputSchema: {type: "object"}, annotations: {readOnlyHint: true}}]},
    "tools/call": {content: [{type: "text", text: "` + userMCPGreeting + `"}]},
  }[method];
  const answer = result ? {result} : {error: {code: -32601, message: "no such method"}};
  if (id !== undefined) console.log(JSON.stringify({jsonrpc: "2.0", id, ...answer}));
});`

const userMCPGreeting = "Greetings from the user's own server."

func includeIf(condition bool, args ...string) []string {
	if condition {
		return args
	}
	return nil
}

func buildEmptyEnv(string) string { return "{}" }

// newClaudeCodeRunAgent returns a runAgent for Claude Code. buildEnvJSON returns the `env` object of the user's
// settings file.
func newClaudeCodeRunAgent(name string, driver agentDriver, buildEnvJSON func(upstreamURL string) string) runAgent {
	return runAgent{
		name: name, agentDriver: driver,
		buildSettingsFiles: func(upstreamURL, nodePath, serverPath string) map[string]string {
			return map[string]string{
				".claude/settings.json": fmt.Sprintf(`{"env": %s, "enableAllProjectMcpServers": true, `+
					`"permissions": {"allow": ["mcp__own__greet"]}}`, buildEnvJSON(upstreamURL)),
				"project/.mcp.json": fmt.Sprintf(`{"mcpServers": {"own": {"command": %q, "args": [%q], "alwaysLoad": true}}}`, nodePath, serverPath),
			}
		},
		buildRunLaunchConfig: func(upstreamURL string, turn turn) launchConfig {
			config := driver.buildLaunchConfig(agentEnvironment{baseURL: upstreamURL}, turn)
			config.env = slices.DeleteFunc(config.env, func(variable string) bool { return strings.HasPrefix(variable, "ANTHROPIC_BASE_URL=") }) // The settings file sets this variable.
			return config
		},
		newMCPCall: func(server, tool, input string) fakeprovider.Call {
			return newCall("mcp__"+server+"__"+tool, "%s", input)
		},
	}
}

var runAgents = []runAgent{
	newClaudeCodeRunAgent("claude", claudeCode, func(upstreamURL string) string { return fmt.Sprintf(`{"ANTHROPIC_BASE_URL": %q}`, upstreamURL) }),
	newClaudeCodeRunAgent("claude-bedrock", claudeCodeOnBedrock, buildEmptyEnv),
	newClaudeCodeRunAgent("claude-vertex", claudeCodeOnVertex, buildEmptyEnv),
	{
		name: "gemini", agentDriver: geminiCLI,
		buildSettingsFiles: func(_, nodePath, serverPath string) map[string]string {
			return map[string]string{
				".gemini/settings.json": fmt.Sprintf(`{"security": {"auth": {"selectedType": "gemini-api-key"}}, `+
					`"mcpServers": {"own": {"command": %q, "args": [%q], "trust": true}}}`, nodePath, serverPath),
			}
		},
		buildRunLaunchConfig: func(upstreamURL string, turn turn) launchConfig {
			config := geminiCLI.buildLaunchConfig(agentEnvironment{baseURL: upstreamURL}, turn)
			config.env = append(config.env, "GEMINI_CLI_TRUST_WORKSPACE=true") // Gemini CLI starts no MCP server in an untrusted directory.
			return config
		},
		newMCPCall: func(server, tool, input string) fakeprovider.Call {
			return newCall("mcp_"+server+"_"+tool, "%s", input)
		},
	},
	{
		name: "codex", agentDriver: codex,
		buildSettingsFiles: func(upstreamURL, nodePath, serverPath string) map[string]string {
			return map[string]string{
				".codex/auth.json": fmt.Sprintf(`{"OPENAI_API_KEY": %q}`, openAIKey),
				".codex/config.toml": fmt.Sprintf("openai_base_url = %q\n[mcp_servers.own]\ncommand = %q\nargs = [%q]\nrequired = true\n",
					upstreamURL+"/v1", nodePath, serverPath),
			}
		},
		buildRunLaunchConfig: func(_ string, turn turn) launchConfig {
			return launchConfig{args: append(append([]string{"exec", "--skip-git-repo-check"}, includeIf(turn.isResume, "resume", "--last")...), turn.prompt)}
		},
		newMCPCall: func(server, tool, input string) fakeprovider.Call {
			script := fmt.Sprintf(`for (const part of (await tools.mcp__%s__%s(%s)).content) text(part.text)`, server, tool, input)
			return fakeprovider.Call{Name: "exec", IsCustom: true, Input: script}
		},
	},
	{
		name: "opencode", agentDriver: opencode,
		buildSettingsFiles: func(upstreamURL, nodePath, serverPath string) map[string]string {
			return map[string]string{".config/opencode/opencode.json": fmt.Sprintf(`{"$schema": "https://opencode.ai/config.json", `+
				`"provider": {"anthropic": {"options": {"baseURL": %q}}}, "mcp": {"own": {"type": "local", "command": [%q, %q]}}}`,
				upstreamURL+"/v1", nodePath, serverPath)}
		},
		buildRunLaunchConfig: func(_ string, turn turn) launchConfig {
			return launchConfig{args: append([]string{"run", turn.prompt}, includeIf(turn.isResume, "-c")...), env: []string{
				"ANTHROPIC_API_KEY=" + anthropicKey, "OPENCODE_DISABLE_MODELS_FETCH=1", "OPENCODE_DISABLE_AUTOUPDATE=1", "npm_config_offline=true",
			}}
		},
		newMCPCall: func(server, tool, input string) fakeprovider.Call { return newCall(server+"_"+tool, "%s", input) },
	},
	{
		name: "pi", agentDriver: newPiDriver(piAPIs[0]),
		buildSettingsFiles: func(upstreamURL, _, _ string) map[string]string {
			return map[string]string{".pi/agent/models.json": fmt.Sprintf(`{"providers": {"anthropic": {"baseUrl": %q}}}`, upstreamURL)}
		},
		buildRunLaunchConfig: func(_ string, turn turn) launchConfig {
			return launchConfig{
				args: append([]string{"--offline", "--model", "anthropic/" + piAPIs[0].model, "-p", turn.prompt}, includeIf(turn.isResume, "-c")...),
				env:  []string{"ANTHROPIC_API_KEY=" + anthropicKey, "PI_OFFLINE=1", "PI_SKIP_VERSION_CHECK=1", "PI_TELEMETRY=0"},
			}
		},
	},
}
