package main

import "github.com/secateur/secateur/internal/testkit/fakeprovider"

var geminiCLI = agentDriver{
	program: ".bin/gemini",
	urlFlag: "--gemini-url",
	buildLaunchConfig: func(environment agentEnvironment, turn turn) launchConfig {
		args := []string{"--skip-trust", "-p", turn.prompt}
		if turn.isResume {
			args = append(args, "-r", "latest")
		}
		return launchConfig{
			args: args, env: []string{"GOOGLE_GEMINI_BASE_URL=" + environment.baseURL, "GEMINI_API_KEY=AIza-dummy", disableGoogleMetadataEnv},
			files: map[string]string{".gemini/settings.json": `{"security":{"auth":{"selectedType":"gemini-api-key"}}}`},
		}
	},
	newReadCall: func(path string) fakeprovider.Call { return newCall("read_file", `{"file_path":%q}`, path) },
}

const disableGoogleMetadataEnv = "METADATA_SERVER_DETECTION=none"

// These drivers set the model explicitly, since Claude Code defaults to older models on the cloud providers.
var (
	claudeCodeOnBedrock = newCloudClaudeCode("--bedrock-url", func(url string) []string {
		return []string{
			"CLAUDE_CODE_USE_BEDROCK=1", "ANTHROPIC_BEDROCK_BASE_URL=" + url, "AWS_REGION=" + fakeprovider.AWSRegion,
			"AWS_BEARER_TOKEN_BEDROCK=ABSK-dummy", "AWS_EC2_METADATA_DISABLED=true", "ANTHROPIC_MODEL=us.anthropic.claude-opus-5-6",
		}
	})
	claudeCodeOnVertex = newCloudClaudeCode("--vertex-url", func(url string) []string {
		return []string{
			"CLAUDE_CODE_USE_VERTEX=1", "ANTHROPIC_VERTEX_BASE_URL=" + url + "/v1", "CLOUD_ML_REGION=us-east5", "ANTHROPIC_VERTEX_PROJECT_ID=project",
			"CLAUDE_CODE_SKIP_VERTEX_AUTH=1", "ANTHROPIC_CUSTOM_HEADERS=Authorization: Bearer ya29.dummy", disableGoogleMetadataEnv, "ANTHROPIC_MODEL=claude-opus-5-6",
		}
	})
)

func newCloudClaudeCode(urlFlag string, buildEnv func(url string) []string) agentDriver {
	driver := claudeCode
	driver.vendor, driver.urlFlag = "", urlFlag
	driver.buildLaunchConfig = func(environment agentEnvironment, turn turn) launchConfig {
		return launchConfig{args: claudeCode.buildLaunchConfig(environment, turn).args, env: buildEnv(environment.baseURL)}
	}
	return driver
}
