package main

import (
	"fmt"

	"github.com/secateur/secateur/internal/testkit/fakeprovider"
)

// piAPI is a provider API under its name in pi. OpenClaw configures its providers in the same format.
type piAPI struct {
	name, basePath, model, apiKey string
	vendor                        fakeprovider.Vendor
}

var piAPIs = []piAPI{
	{"anthropic-messages", "", "claude-sonnet-4-6", anthropicKey, fakeprovider.Anthropic},
	{"openai-completions", "/v1", "gpt-5.4", openAIKey, fakeprovider.OpenAI},
	{"openai-responses", "/v1", "gpt-5.4", openAIKey, fakeprovider.OpenAI},
}

func (api piAPI) formatProviders(environment agentEnvironment) string {
	return fmt.Sprintf(`{"secateur": {"baseUrl": %q, "api": %q, "apiKey": %q, "models": [`+
		`{"id": %[4]q, "name": %[4]q, "reasoning": true, "contextWindow": 200000, "maxTokens": 8192}]}}`,
		environment.baseURL+api.basePath, api.name, api.apiKey, api.model)
}

func newReadCall(path string) fakeprovider.Call { return newCall("read", `{"path":%q}`, path) }

func newPiDriver(api piAPI) agentDriver {
	return agentDriver{
		program: "@mariozechner/pi-coding-agent/dist/cli.js", vendor: api.vendor, newReadCall: newReadCall,
		buildLaunchConfig: func(environment agentEnvironment, turn turn) launchConfig {
			providerName, providers := "secateur", api.formatProviders(environment)
			if api.vendor == fakeprovider.Anthropic {
				providerName, providers = "anthropic", fmt.Sprintf(`{"anthropic": {"baseUrl": %q}}`, environment.baseURL)
			}
			return launchConfig{
				args: []string{
					"--offline", "--provider", providerName, "--model", api.model, "--thinking", "low",
					"--no-extensions", "--no-skills", "--no-context-files", "--session", environment.homeDir + "/session.jsonl", "-p", turn.prompt,
				},
				env:   []string{"PI_OFFLINE=1", "PI_SKIP_VERSION_CHECK=1", "PI_TELEMETRY=0", "ANTHROPIC_API_KEY=" + anthropicKey},
				files: map[string]string{".pi/agent/models.json": `{"providers": ` + providers + "}"},
			}
		},
	}
}

const openClawProgram = "openclaw/openclaw.mjs"

const openClawConfig = `{
  update: {checkOnStart: false}, telemetry: {enabled: false}, logging: {file: "%[1]s/openclaw.log"},
  models: {mode: "replace", catalogRefresh: {enabled: false}, providers: %[2]s},
  agents: {defaults: {
    workspace: "%[1]s/project", skipBootstrap: true, model: {primary: "secateur/%[3]s"},
    heartbeat: {every: "0m"}, contextPruning: {mode: "off"},
  }},
  tools: {allow: ["read"], codeMode: {enabled: false}},
  plugins: {allow: ["anthropic"], slots: {memory: "none"}},
}`

func newOpenClawDriver(api piAPI) agentDriver {
	return agentDriver{
		program: openClawProgram, vendor: api.vendor, newReadCall: newReadCall,
		buildLaunchConfig: func(environment agentEnvironment, turn turn) launchConfig {
			return newOpenClawLaunchConfig(turn.prompt, fmt.Sprintf(openClawConfig, environment.homeDir, api.formatProviders(environment), api.model))
		},
	}
}

func newOpenClawLaunchConfig(prompt, config string) launchConfig {
	return launchConfig{
		args: []string{"agent", "--local", "--session-key", "agent:main:test", "--thinking", "low", "--message", prompt},
		env: []string{
			"DO_NOT_TRACK=1", "OPENCLAW_OFFLINE=1", "OPENCLAW_NO_AUTO_UPDATE=1", "OPENCLAW_DISABLE_BONJOUR=1", "OPENCLAW_NO_RESPAWN=1",
		},
		files: map[string]string{".openclaw/openclaw.json": config},
	}
}
