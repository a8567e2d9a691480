package main

import (
	"fmt"

	"github.com/secateur/secateur/internal/testkit/fakeprovider"
)

// The drivers in this file select no model, so each agent uses its default.

const anthropicKey, openAIKey = "sk-ant-dummy", "sk-proj-dummy"

func newCall(name, inputFormat string, args ...any) fakeprovider.Call {
	return fakeprovider.Call{Name: name, Input: fmt.Sprintf(inputFormat, args...)}
}

var claudeCode = agentDriver{
	program: ".bin/claude",
	vendor:  fakeprovider.Anthropic,
	buildLaunchConfig: func(environment agentEnvironment, turn turn) launchConfig {
		args := []string{"-p", turn.prompt}
		if turn.isResume {
			args = append(args, "-c")
		}
		return launchConfig{args: args, env: []string{"ANTHROPIC_BASE_URL=" + environment.baseURL, "ANTHROPIC_API_KEY=" + anthropicKey}}
	},
	newReadCall: func(path string) fakeprovider.Call { return newCall("Read", `{"file_path":%q}`, path) },
	subAgentCalls: []fakeprovider.Call{
		newCall("Agent", `{"description":"look","prompt":%q,"subagent_type":"general-purpose","run_in_background":false}`, subAgentPrompt),
	},
	compactionTurn: turn{prompt: "/compact", replies: []fakeprovider.Reply{{Text: "<summary>" + summaryText + "</summary>"}}},
}

var codex = agentDriver{
	program: "@openai/codex/bin/codex.js",
	vendor:  fakeprovider.OpenAI,
	buildLaunchConfig: func(environment agentEnvironment, turn turn) launchConfig {
		args := []string{
			"-c", "model_provider=secateur",
			"-c", fmt.Sprintf(`model_providers.secateur={name="Secateur",base_url="%s/v1",env_key="OPENAI_API_KEY",`+
				`wire_api="responses",supports_websockets=false}`, environment.baseURL),
		}
		if turn.isCompaction {
			args = append(args, "-c", fmt.Sprint("model_auto_compact_token_limit=", compactionLimitTokens))
		}
		args = append(args, "exec", "--skip-git-repo-check")
		if turn.isResume {
			args = append(args, "resume", "--last")
		}
		return launchConfig{args: append(args, turn.prompt), env: []string{"OPENAI_API_KEY=" + openAIKey}}
	},
	newReadCall: func(path string) fakeprovider.Call {
		return fakeprovider.Call{Name: "exec", IsCustom: true, Input: fmt.Sprintf(`text((await tools.exec_command({cmd: "cat %s"})).output)`, path)}
	},
	subAgentCalls: []fakeprovider.Call{
		{Namespace: "collaboration", Name: "spawn_agent", Input: fmt.Sprintf(`{"task_name":"look","message":%q}`, subAgentPrompt)},
		{Namespace: "collaboration", Name: "wait_agent", Input: `{"timeout_ms":60000}`},
	},
	compactionTurn: turn{prompt: followUpPrompt, replies: []fakeprovider.Reply{{Text: summaryText}, {Text: finalReplyText}}},
}

var opencode = agentDriver{
	program: ".bin/opencode",
	vendor:  fakeprovider.Anthropic,
	buildLaunchConfig: func(environment agentEnvironment, turn turn) launchConfig {
		args, modelsField := []string{"run", turn.prompt}, ""
		if turn.isResume {
			args = append(args, "-c")
		}
		if turn.isCompaction {
			modelsField = fmt.Sprintf(`,"models":{"claude-sonnet-4-6":{"limit":{"context":%d,"output":1000}}}`, compactionLimitTokens)
		}
		return launchConfig{args: args, env: []string{
			fmt.Sprintf(`OPENCODE_CONFIG_CONTENT={"provider":{"anthropic":{"options":{"baseURL":"%s/v1"}%s}}}`, environment.baseURL, modelsField),
			"ANTHROPIC_API_KEY=" + anthropicKey, "OPENCODE_DISABLE_MODELS_FETCH=1", "OPENCODE_DISABLE_AUTOUPDATE=1", "npm_config_offline=true",
		}}
	},
	newReadCall:   func(path string) fakeprovider.Call { return newCall("read", `{"filePath":%q}`, path) },
	subAgentCalls: []fakeprovider.Call{newCall("task", `{"description":"look","prompt":%q,"subagent_type":"general"}`, subAgentPrompt)},
	// OpenCode's summary request has no tools, so it consumes none of these replies.
	compactionTurn: turn{prompt: followUpPrompt, replies: []fakeprovider.Reply{{Text: finalReplyText}}},
}
