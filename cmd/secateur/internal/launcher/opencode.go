package launcher

import (
	"cmp"
	"errors"
	"fmt"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/secateur/secateur/internal/gateway/provider"
)

const opencodeConfigVariable = "OPENCODE_CONFIG_CONTENT"

// opencodeAPIByPackage maps a provider's npm package to its API.
var opencodeAPIByPackage = map[string]*provider.Provider{
	"@ai-sdk/anthropic": provider.Anthropic, "@ai-sdk/openai": provider.OpenAI, "@ai-sdk/openai-compatible": provider.OpenAI,
}

var opencodeBuiltInProviders = []struct {
	name, urlVariable, keyVariable string
	api                            *provider.Provider
}{
	{"anthropic", anthropicURLVariable, "ANTHROPIC_API_KEY", provider.Anthropic},
	{"openai", openAIURLVariable, "OPENAI_API_KEY", provider.OpenAI},
}

func listOpencodeRoutes(agent *Agent) (routes []Route, err error) {
	settings, err := loadOpencodeSettings(agent)
	if err != nil {
		return nil, err
	}
	var credentials settingsLayers
	if err := credentials.addFiles(filepath.Join(agent.resolveDir("XDG_DATA_HOME", ".local", "share"), "opencode", "auth.json")); err != nil {
		return nil, err
	}
	findBaseURL := func(name string) setting {
		return agent.expandOpencodeReferences(settings.lookup("provider", name, "options", "baseURL"))
	}
	selectedProvider, _, _ := strings.Cut(cmp.Or(agent.findLastFlag("-m", "--model").value, agent.expandOpencodeReferences(settings.lookup("model")).value), "/")
	if api := opencodeAPIByPackage[settings.lookup("provider", selectedProvider, "npm").value]; api != nil && findBaseURL(selectedProvider).value != "" {
		routes = append(routes, Route{name: selectedProvider, API: api, pathSuffix: "/v1", userBaseURL: findBaseURL(selectedProvider)})
	}
	// Configuring a provider enables it, and it might then supply the default model. Unused providers are therefore
	// returned only if no provider is in use.
	var unusedRoutes []Route
	for _, builtInProvider := range opencodeBuiltInProviders {
		route := agent.newEnvRoute(builtInProvider.urlVariable, builtInProvider.api, "/v1")
		route.name, route.userBaseURL = builtInProvider.name, cmp.Or(findBaseURL(builtInProvider.name), route.userBaseURL)
		if selectedProvider == builtInProvider.name || agent.getenv(builtInProvider.keyVariable)+credentials.lookup(builtInProvider.name).value+settings.lookup("provider", builtInProvider.name).value != "" {
			routes = append(routes, route)
		} else {
			unusedRoutes = append(unusedRoutes, route)
		}
	}
	switch {
	case len(routes) > 0:
		return routes, nil
	case len(credentials) > 0 || selectedProvider != "" || settings.lookup("provider").value != "":
		return nil, errors.New("opencode has no configured provider whose API the proxy supports")
	}
	return unusedRoutes, nil
}

func loadOpencodeSettings(agent *Agent) (settings settingsLayers, err error) {
	globalDir := filepath.Join(agent.resolveDir("XDG_CONFIG_HOME", ".config"), "opencode")
	listConfigPaths := func(dir string) []string {
		return []string{filepath.Join(dir, "opencode.json"), filepath.Join(dir, "opencode.jsonc")}
	}
	paths := append(append([]string{filepath.Join(globalDir, "config.json")}, listConfigPaths(globalDir)...), agent.getenv("OPENCODE_CONFIG"))
	for _, subdirectory := range []string{"", ".opencode"} {
		for _, dir := range listProjectDirs() {
			paths = append(paths, listConfigPaths(filepath.Join(dir, subdirectory))...)
		}
	}
	paths = append(paths, listConfigPaths(agent.resolveDir("OPENCODE_CONFIG_DIR", ".opencode"))...)
	if err = settings.addFiles(paths...); err == nil {
		err = settings.addJSON(opencodeConfigVariable, agent.getenv(opencodeConfigVariable))
	}
	return settings, err
}

var opencodeReferencePattern = regexp.MustCompile(`\{(env|file):([^}]+)\}`)

// expandOpencodeReferences substitutes {env:NAME} and {file:PATH} in the value of entry.
func (a *Agent) expandOpencodeReferences(entry setting) setting {
	entry.value = opencodeReferencePattern.ReplaceAllStringFunc(entry.value, func(reference string) string {
		submatches := opencodeReferencePattern.FindStringSubmatch(reference)
		if submatches[1] == "env" {
			return a.getenv(submatches[2])
		}
		text, err := readText(resolvePath(filepath.Dir(entry.source), submatches[2]))
		if err != nil || text == "" {
			return reference // The unexpanded reference is later reported as an invalid URL.
		}
		return strings.TrimSpace(text)
	})
	return entry
}

func configureOpencode(agent *Agent, routes []Route, recall RecallServer) error {
	inlineSettings := settingsLayers{{value: "{}"}}
	if err := inlineSettings.addJSON(opencodeConfigVariable, agent.getenv(opencodeConfigVariable)); err != nil {
		return err
	}
	content := inlineSettings[len(inlineSettings)-1].value
	for _, route := range routes {
		content = setJSONMember(content, marshalJSON(route.agentBaseURL), "provider", route.name, "options", "baseURL")
	}
	command := marshalJSON(append([]string{recall.Program}, recall.Args...))
	content = setJSONMember(content, fmt.Sprintf(`{"type":"local","command":%s}`, command), "mcp", serverName)
	if globalPermission := gjson.Get(content, "permission"); globalPermission.Type == gjson.String {
		content = setJSONMember(content, `{"*":`+globalPermission.Raw+`}`, "permission")
	}
	agent.setenv(opencodeConfigVariable, setJSONMember(content, `"allow"`, "permission", serverName+"_recall"))
	return nil
}
