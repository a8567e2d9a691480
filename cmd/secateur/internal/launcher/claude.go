package launcher

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
)

// claudeManagedDirs maps GOOS to the directory of the administrator's managed settings, which override every flag.
var claudeManagedDirs = map[string]string{
	"linux": "/etc/claude-code", "darwin": "/Library/Application Support/ClaudeCode", "windows": `C:\Program Files\ClaudeCode`,
}

func listClaudeRoutes(agent *Agent) ([]Route, error) {
	settings, err := loadClaudeSettings(agent)
	if err != nil {
		return nil, err
	}
	managedPath := filepath.Join(claudeManagedDirs[runtime.GOOS], "managed-settings.json")
	if err := settings.addFiles(managedPath); err != nil {
		return nil, err
	}
	lookupVariable := func(name string) setting {
		return cmp.Or(settings.lookup("env", name), setting{agent.getenv(name), name})
	}
	route, err := selectClaudeRoute(lookupVariable)
	if err != nil {
		return nil, err
	}
	if route.userBaseURL.source == managedPath {
		return nil, fmt.Errorf("managed settings file %s sets the base URL, which no flag can override", managedPath)
	}
	return []Route{route}, nil
}

func loadClaudeSettings(agent *Agent) (settings settingsLayers, err error) {
	sourcesFlag := agent.findLastFlag("--setting-sources")
	projectDir, _ := os.Getwd() // On error the paths are relative, which is equivalent.
	for _, file := range []setting{
		{filepath.Join(agent.resolveDir("CLAUDE_CONFIG_DIR", ".claude"), "settings.json"), "user"},
		{filepath.Join(projectDir, ".claude", "settings.json"), "project"},
		{filepath.Join(projectDir, ".claude", "settings.local.json"), "local"},
	} {
		if sourcesFlag == (flagOccurrence{}) || strings.Contains(sourcesFlag.value, file.source) {
			if err := settings.addFiles(file.value); err != nil {
				return nil, err
			}
		}
	}
	flagSettings, err := loadClaudeFlagSettings(agent)
	return append(settings, flagSettings...), err
}

// loadClaudeFlagSettings reads the user's --settings flag, whose value is inline JSON or a path.
func loadClaudeFlagSettings(agent *Agent) (flagSettings settingsLayers, err error) {
	value := agent.findLastFlag("--settings").value
	if value == "" || strings.HasPrefix(strings.TrimSpace(value), "{") {
		err = flagSettings.addJSON("--settings", value)
	} else if _, err = os.Stat(value); err == nil {
		err = flagSettings.addFiles(value)
	}
	return flagSettings, err
}

func configureClaude(agent *Agent, routes []Route, recall RecallServer) error {
	// Without alwaysLoad, Claude Code defers the tool, and loading it later would change `tools`.
	serverJSON := fmt.Sprintf(`{"command":%s,"args":%s,"alwaysLoad":true}`, marshalJSON(recall.Program), marshalJSON(recall.Args))
	mcpConfig, err := agent.formatJSONArgument("mcp.json", setJSONMember("{}", serverJSON, "mcpServers", serverName))
	if err != nil {
		return err
	}
	extraArgs := []string{"--mcp-config=" + mcpConfig, "--allowedTools=mcp__" + serverName + "__recall"}
	if len(routes) > 0 {
		settings, err := buildClaudeProxySettings(agent, routes)
		if err != nil {
			return err
		}
		// Claude Code uses only the last --settings flag, so the merged settings replace the user's flags.
		for _, occurrence := range slices.Backward(agent.findFlags("--settings")) {
			agent.args = slices.Delete(agent.args, occurrence.startIndex, occurrence.endIndex)
		}
		extraArgs = append(extraArgs, "--settings="+settings)
	}
	agent.args = append(extraArgs, agent.args...)
	return setBaseURLVariables(agent, routes, recall)
}

// buildClaudeProxySettings returns a --settings value that merges the base URLs of routes into the user's value.
// Environment variables are insufficient, because a base URL in a settings file overrides them.
func buildClaudeProxySettings(agent *Agent, routes []Route) (string, error) {
	flagSettings, err := loadClaudeFlagSettings(agent)
	if err != nil {
		return "", err
	}
	settings, formatArgument := "{}", agent.formatJSONArgument
	if len(flagSettings) > 0 {
		if settings = flagSettings[0].value; flagSettings[0].source != "--settings" {
			formatArgument = agent.writeTempFile // The user's file may contain an API key, which must not appear in the arguments.
		}
	}
	for _, route := range routes {
		settings = setJSONMember(settings, marshalJSON(route.agentBaseURL), "env", route.name)
	}
	return formatArgument("settings.json", settings)
}
