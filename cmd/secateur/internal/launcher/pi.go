package launcher

import (
	"cmp"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"github.com/secateur/secateur/internal/gateway/provider"
)

// piRouteByAPI maps pi's name of each API that the proxy supports to a route template.
var piRouteByAPI = map[string]Route{
	"anthropic-messages":     {API: provider.Anthropic},
	"openai-completions":     {API: provider.OpenAI, pathSuffix: "/v1"},
	"openai-responses":       {API: provider.OpenAI, pathSuffix: "/v1"},
	"openai-codex-responses": {API: provider.OpenAI},
}

// piAPIByBuiltInProvider maps each built-in provider of pi to its API.
var piAPIByBuiltInProvider = map[string]string{"anthropic": "anthropic-messages", "openai": "openai-responses", "openai-codex": "openai-codex-responses"}

// piPackageCommands are pi's package management subcommands, which must be the first argument.
var piPackageCommands = []string{"install", "remove", "uninstall", "update", "list", "config"}

func listPiRoutes(agent *Agent) (routes []Route, err error) {
	dir := agent.resolveDir("PI_CODING_AGENT_DIR", ".pi", "agent")
	var settings settingsLayers
	if err := settings.addFiles(filepath.Join(dir, "models.json"), filepath.Join(dir, "settings.json"), filepath.Join(".pi", "settings.json")); err != nil {
		return nil, err
	}
	modelProvider, _, isQualified := strings.Cut(agent.findLastFlag("--model").value, "/")
	if !isQualified {
		modelProvider = ""
	}
	selectedProvider := cmp.Or(agent.findLastFlag("--provider").value, modelProvider, settings.lookup("defaultProvider").value)
	for i, name := range slices.Concat([]string{selectedProvider}, slices.Sorted(maps.Keys(piAPIByBuiltInProvider))) {
		route, isSupported := piRouteByAPI[cmp.Or(settings.lookup("providers", name, "api").value, piAPIByBuiltInProvider[name])]
		route.name, route.userBaseURL = name, settings.lookup("providers", name, "baseUrl")
		isDuplicate := i > 0 && name == selectedProvider
		hasBaseURL := route.userBaseURL.value+piAPIByBuiltInProvider[name] != ""
		if isSupported && !isDuplicate && hasBaseURL {
			routes = append(routes, route)
		}
	}
	return routes, nil
}

// configurePi sets the base URLs in a generated extension, because pi has no flag or environment variable for them.
func configurePi(agent *Agent, routes []Route, _ RecallServer) error {
	if len(routes) == 0 || len(agent.args) > 0 && slices.Contains(piPackageCommands, agent.args[0]) {
		return nil
	}
	var statements strings.Builder
	for _, route := range routes {
		fmt.Fprintf(&statements, "  pi.registerProvider(%s, { baseUrl: %s });\n", marshalJSON(route.name), marshalJSON(route.agentBaseURL))
	}
	path, err := agent.writeTempFile("secateur.js", "export default function (pi) {\n"+statements.String()+"}\n")
	if err == nil {
		agent.args = append([]string{"-e", path}, agent.args...)
	}
	return err
}
