package launcher_test

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/secateur/secateur/internal/testkit/check"
)

func TestRun_CloudProviderIsProxiedOrRunsDirectly(t *testing.T) {
	t.Parallel()
	fixture := newUserFixture(t)
	// Every upstream is the fake provider, and the static credentials prevent a credential lookup.
	commonEnv := append(fixture.env, "AWS_EC2_METADATA_DISABLED=true", "AWS_REGION=us-east-1", "AWS_ACCESS_KEY_ID=AKID", "AWS_SECRET_ACCESS_KEY=dummy")
	const bedrockURLVariable, vertexURLVariable, geminiURLVariable = "ANTHROPIC_BEDROCK_BASE_URL", "ANTHROPIC_VERTEX_BASE_URL", "GOOGLE_GEMINI_BASE_URL"
	for _, testCase := range []struct{ env, args, variable, fallbackReason string }{
		{"CLAUDE_CODE_USE_BEDROCK=1 AWS_BEARER_TOKEN_BEDROCK=dummy", "claude", bedrockURLVariable, ""},
		{"CLAUDE_CODE_USE_BEDROCK=1", "claude", bedrockURLVariable, "--bedrock-sign"},
		{"CLAUDE_CODE_USE_BEDROCK=1", "--bedrock-sign claude", bedrockURLVariable, ""},
		{"CLAUDE_CODE_USE_VERTEX=1", "claude", vertexURLVariable, ""},
		{"CLAUDE_CODE_USE_VERTEX=1 VERTEX_REGION_CLAUDE_HAIKU=eu", "claude", vertexURLVariable, "second region"},
		{"GEMINI_API_KEY=dummy", "gemini", geminiURLVariable, ""},
		{"GOOGLE_GENAI_USE_GCA=true", "gemini", geminiURLVariable, "Google login"},
	} {
		fixture.env = slices.Concat(commonEnv, strings.Fields(testCase.env), []string{testCase.variable + "=" + fixture.upstreamURL})
		run := fixture.startRun(strings.Fields(testCase.args)...)
		assertContains(t, run.readStderr(), testCase.fallbackReason)
		check.Equal(t, testCase.env+" runs directly", run.Env[testCase.variable] == fixture.upstreamURL, testCase.fallbackReason != "")
		if geminiHome := run.Env["GEMINI_CLI_HOME"]; testCase.args == "gemini" && testCase.fallbackReason == "" {
			assertContains(t, string(check.Must(os.ReadFile(filepath.Join(geminiHome, ".gemini/settings.json")))), "gemini-api-key")
			check.NoError(t, os.WriteFile(filepath.Join(geminiHome, ".gemini/projects.json"), []byte("{}"), 0o600))
		}
		run.exitWithCode(0)
	}
	savedPaths := check.Must(filepath.Glob(filepath.Join(fixture.homeDir, ".gemini", "*.json")))
	check.Equal(t, "files in the user's home directory", savedPaths, []string{filepath.Join(fixture.homeDir, ".gemini", "projects.json")})
}
