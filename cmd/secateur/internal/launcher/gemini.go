package launcher

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/secateur/secateur/internal/gateway/provider"
)

const geminiDir, geminiAuthAPIKey, geminiAuthVertex = ".gemini", "gemini-api-key", "vertex-ai"

var geminiAuthKeys = []string{"security", "auth", "selectedType"}

// detectGeminiAuth returns Gemini CLI's authentication type, and whether a settings file selects it explicitly.
func detectGeminiAuth(agent *Agent) (authType string, isExplicit bool, err error) {
	var settings settingsLayers
	err = settings.addFiles(filepath.Join(agent.resolveDir("GEMINI_CLI_HOME"), geminiDir, "settings.json"), filepath.Join(geminiDir, "settings.json"),
		cmp.Or(agent.getenv("GEMINI_CLI_SYSTEM_SETTINGS_PATH"), "/etc/gemini-cli/settings.json"))
	switch authType = settings.lookup(geminiAuthKeys...).value; {
	case authType != "":
		return authType, true, err
	case agent.getenv("GOOGLE_GENAI_USE_GCA") == "true":
	case agent.getenv("GOOGLE_GENAI_USE_VERTEXAI") == "true":
		authType = geminiAuthVertex
	case agent.getenv("GEMINI_API_KEY") != "":
		authType = geminiAuthAPIKey
	}
	return authType, false, err
}

func listGeminiRoutes(agent *Agent) ([]Route, error) {
	authType, _, err := detectGeminiAuth(agent)
	switch {
	case err != nil:
		return nil, err
	case authType == geminiAuthAPIKey, authType == "gateway":
		return []Route{agent.newEnvRoute("GOOGLE_GEMINI_BASE_URL", provider.Gemini, "")}, nil
	case authType == geminiAuthVertex:
		route := agent.newEnvRoute("GOOGLE_VERTEX_BASE_URL", provider.Vertex, "")
		if route.regionalURL = buildVertexURL(agent.getenv("GOOGLE_CLOUD_LOCATION")); agent.getenv("GOOGLE_API_KEY") != "" {
			route.regionalURL = buildVertexURL("global")
		}
		return []Route{route}, nil
	}
	return nil, errors.New("the agent uses a Google login, whose terms forbid intermediary software; use an API key or Vertex AI to enable pruning")
}

// configureGemini declares the recall server in an extension, because Gemini CLI has no flag for an MCP server. It
// points GEMINI_CLI_HOME at a temporary directory that contains the extension and symlinks to the entries of the user's
// home directory. Close copies back the files that the agent creates in the temporary .gemini directory.
func configureGemini(agent *Agent, routes []Route, recall RecallServer) error {
	manifestPath, err := agent.writeTempFile("gemini-extension.json", fmt.Sprintf(`{"name":%[1]q,"version":"1.0.0","mcpServers":{%[1]q:{"command":%s,"args":%s,"env":%s}}}`,
		serverName, marshalJSON(recall.Program), marshalJSON(recall.Args), marshalJSON(recall.Env)))
	if err != nil {
		return err
	}
	userHome, tempHome := agent.resolveDir("GEMINI_CLI_HOME"), filepath.Join(filepath.Dir(manifestPath), "home")
	userConfigDir, tempConfigDir := filepath.Join(userHome, geminiDir), filepath.Join(tempHome, geminiDir)
	extensionDir, generatedNames := filepath.Join(tempConfigDir, "extensions", serverName), []string{"extensions"}
	// Gemini CLI stores sessions in tmp and history. Both must exist in the user's directory to be linked and to
	// persist after the run.
	err = errors.Join(os.MkdirAll(filepath.Join(userConfigDir, "tmp"), 0o700), os.MkdirAll(filepath.Join(userConfigDir, "history"), 0o700),
		os.MkdirAll(extensionDir, 0o700), os.Rename(manifestPath, filepath.Join(extensionDir, filepath.Base(manifestPath))))
	// When a base URL is set, Gemini CLI does not infer the authentication type from the environment.
	if authType, isExplicit, _ := detectGeminiAuth(agent); len(routes) > 0 && !isExplicit {
		var userSettings settingsLayers
		generatedNames, err = append(generatedNames, "settings.json"), errors.Join(err, userSettings.addJSON("", "{}"), userSettings.addFiles(filepath.Join(userConfigDir, "settings.json")))
		err = errors.Join(err, os.WriteFile(filepath.Join(tempConfigDir, "settings.json"), []byte(setJSONMember(userSettings[len(userSettings)-1].value, marshalJSON(authType), geminiAuthKeys...)), 0o600))
	}
	err = errors.Join(err, linkEntries(userHome, tempHome, geminiDir), linkEntries(userConfigDir, tempConfigDir, generatedNames...), linkEntries(filepath.Join(userConfigDir, "extensions"), filepath.Dir(extensionDir), serverName))
	if err != nil {
		return fmt.Errorf("install the recall extension for Gemini CLI: %w", err)
	}
	agent.onClose = func() error { return copyFiles(tempConfigDir, userConfigDir, generatedNames...) }
	agent.setenv("GEMINI_CLI_HOME", tempHome)
	agent.args = slices.Insert(agent.args, 0, "--allowed-tools=mcp_"+serverName+"_recall")
	return setBaseURLVariables(agent, routes, recall)
}

func linkEntries(sourceDir, targetDir string, excludedNames ...string) (err error) {
	sourceDir, _ = filepath.Abs(sourceDir) // Abs fails only without a working directory.
	entries, _ := os.ReadDir(sourceDir)    // If sourceDir cannot be listed, the agent could not list it either.
	for _, entry := range entries {
		if !slices.Contains(excludedNames, entry.Name()) {
			err = errors.Join(err, os.Symlink(filepath.Join(sourceDir, entry.Name()), filepath.Join(targetDir, entry.Name())))
		}
	}
	return err
}

// copyFiles recursively copies the regular files that the agent created next to the symlinks or in place of a symlink.
func copyFiles(sourceDir, targetDir string, excludedNames ...string) error {
	entries, err := os.ReadDir(sourceDir)
	for _, entry := range entries {
		sourcePath, targetPath := filepath.Join(sourceDir, entry.Name()), filepath.Join(targetDir, entry.Name())
		switch {
		case slices.Contains(excludedNames, entry.Name()):
		case entry.IsDir():
			err = errors.Join(err, os.MkdirAll(targetPath, 0o700), copyFiles(sourcePath, targetPath))
		case entry.Type().IsRegular():
			data, copyErr := os.ReadFile(sourcePath)
			if copyErr == nil {
				copyErr = os.WriteFile(targetPath, data, 0o600)
			}
			err = errors.Join(err, copyErr)
		}
	}
	return err
}
