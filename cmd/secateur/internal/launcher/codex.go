package launcher

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"

	"github.com/pelletier/go-toml/v2"

	"github.com/secateur/secateur/internal/gateway/provider"
	"github.com/secateur/secateur/internal/mcpserver"
)

// Codex lists only the sessions of the active provider, so a run keeps the user's provider where possible. These route
// names denote Codex's built-in provider, and a provider that the launcher defines to read OPENAI_API_KEY.
const codexBuiltInProvider, codexEnvProvider = "openai", ""

// codexConfig is the subset of config.toml that determines the destinations of model requests and recall calls.
type codexConfig struct {
	Provider         string `toml:"model_provider" json:"provider,omitempty"`
	BaseURL          string `toml:"openai_base_url" json:"baseURL,omitempty"`
	CredentialsStore string `toml:"cli_auth_credentials_store" json:"credentials,omitempty"`
	Providers        map[string]struct {
		BaseURL string `toml:"base_url" json:"baseURL,omitempty"`
	} `toml:"model_providers" json:"providers"`
	Servers map[string]struct {
		URL string `toml:"url" json:"url,omitempty"`
	} `toml:"mcp_servers" json:"servers"`
}

func listCodexRoutes(agent *Agent) ([]Route, error) {
	codexHome := agent.resolveDir("CODEX_HOME", ".codex")
	settings, err := loadCodexSettings(agent, codexHome)
	if err != nil {
		return nil, err
	}
	route := agent.newEnvRoute(openAIURLVariable, provider.OpenAI, "/v1")
	route.name = cmp.Or(settings.lookup("provider").value, codexBuiltInProvider)
	switch {
	case slices.Contains(agent.args, "--oss"):
		return nil, errors.New("Codex selects its own server when --oss is set") //nolint:staticcheck // Codex is a proper noun.
	case route.name != codexBuiltInProvider:
		if route.userBaseURL = settings.lookup("providers", route.name, "baseURL"); route.userBaseURL.value == "" {
			return nil, fmt.Errorf("provider %q has no base_url in the Codex settings", route.name)
		}
	case settings.lookup("baseURL").value != "":
		route.userBaseURL = settings.lookup("baseURL")
	case agent.getenv("OPENAI_API_KEY") != "" && agent.getenv("CODEX_API_KEY") == "":
		// The built-in provider uses only stored credentials. Without auth.json it would send no API key.
		if _, err := os.Stat(filepath.Join(codexHome, "auth.json")); err != nil && cmp.Or(settings.lookup("credentials").value, "file") == "file" {
			route.name = codexEnvProvider
		}
	}
	return []Route{route}, nil
}

// loadCodexSettings omits the project's config file, because Codex ignores providers in that file.
func loadCodexSettings(agent *Agent, codexHome string) (settings settingsLayers, err error) {
	paths := []string{"/etc/codex/config.toml", filepath.Join(codexHome, "config.toml")}
	if profile := agent.findLastFlag("-p", "--profile").value; profile != "" {
		paths = append(paths, filepath.Join(codexHome, profile+".config.toml"))
	}
	addLayer := func(source, text string) error {
		var config codexConfig
		if err := toml.Unmarshal([]byte(text), &config); err != nil {
			return fmt.Errorf("%s: %w", source, err)
		}
		return settings.addJSON(source, marshalJSON(config))
	}
	for _, path := range paths {
		text, err := readText(path)
		if err == nil {
			err = addLayer(path, text)
		}
		if err != nil {
			return nil, err
		}
	}
	for _, override := range agent.findFlags("-c", "--config") {
		// As in Codex, a value that is not valid TOML is a string. Codex itself rejects an override that is still
		// invalid.
		if key, value, _ := strings.Cut(override.value, "="); addLayer("-c", override.value) != nil {
			_ = addLayer("-c", key+"="+marshalJSON(value))
		}
	}
	return settings, nil
}

func configureCodex(agent *Agent, routes []Route, recall RecallServer) error {
	var overrides []string
	if transport := formatCodexTransport(agent, recall); transport != "" {
		// An optional server may start late, and a deferred tool is declared late. Either would change `tools` during
		// the session.
		overrides = append(overrides, fmt.Sprintf(`mcp_servers.%s={%s,required=true,omit_tools_from=%s,tools={recall={approval_mode=%s}}}`,
			serverName, transport, formatTOMLList("deferred"), quoteTOML("approve")))
	}
	for _, route := range routes {
		switch url := quoteTOML(route.agentBaseURL); route.name {
		case codexBuiltInProvider:
			overrides = append(overrides, "openai_base_url="+url)
		case codexEnvProvider:
			overrides = append(overrides, "model_provider="+serverName, fmt.Sprintf(
				`model_providers.%s={name=%s,base_url=%s,env_key=%s,wire_api=%s,supports_websockets=false}`,
				serverName, quoteTOML("Secateur"), url, quoteTOML("OPENAI_API_KEY"), quoteTOML("responses")))
		default:
			if table := "model_providers." + route.name; !strings.Contains(route.name, ".") {
				overrides = append(overrides, table+".base_url="+url, table+".supports_websockets=false")
			} else { // Codex splits a key at every dot, even inside quotes.
				overrides = append(overrides, fmt.Sprintf(`model_providers={%s={base_url=%s,supports_websockets=false}}`, quoteTOML(route.name), url))
			}
		}
	}
	var extraArgs []string
	for _, override := range overrides {
		extraArgs = append(extraArgs, "-c", override)
	}
	// The overrides follow the user's last -c flag, so that they take precedence and apply to the same subcommand.
	agent.args = slices.Insert(agent.args, agent.findLastFlag("-c", "--config").endIndex, extraArgs...)
	return nil
}

// formatCodexTransport returns the TOML fields that connect Codex to the recall server, or "" if the user's server
// entry must remain in effect. An override cannot remove the url of a user-declared server, and Codex rejects an entry
// with both url and command.
func formatCodexTransport(agent *Agent, recall RecallServer) string {
	settings, _ := loadCodexSettings(agent, agent.resolveDir("CODEX_HOME", ".codex")) // listCodexRoutes has already reported any error.
	switch {
	case settings.lookup("servers", serverName, "url").value == "":
		return fmt.Sprintf(`command=%s,args=%s,env_vars=%s`,
			quoteTOML(recall.Program), formatTOMLList(recall.Args...), formatTOMLList(slices.Sorted(maps.Keys(recall.Env))...))
	case recall.url == "":
		return ""
	}
	return fmt.Sprintf(`url=%s,env_http_headers={%s=%s}`, quoteTOML(recall.url), mcpserver.SecretHeader, quoteTOML(SecretVariable))
}

// quoteTOML returns text as a TOML string. On Windows it avoids double quotes, which npm's batch file corrupts.
func quoteTOML(text string) string {
	if runtime.GOOS == "windows" && !strings.Contains(text, "'") {
		return "'" + text + "'"
	}
	return marshalJSON(text)
}

func formatTOMLList(texts ...string) string {
	quotedTexts := make([]string, len(texts))
	for i, text := range texts {
		quotedTexts[i] = quoteTOML(text)
	}
	return "[" + strings.Join(quotedTexts, ",") + "]"
}
