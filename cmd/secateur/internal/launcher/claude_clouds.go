package launcher

import (
	"cmp"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"

	"github.com/secateur/secateur/internal/gateway/provider"
)

var regionPattern = regexp.MustCompile(`^[a-z0-9-]+$`)

func isEnabled(variable setting) bool {
	return slices.Contains([]string{"1", "true", "yes", "on"}, strings.ToLower(variable.value))
}

// selectClaudeRoute selects the API with the same precedence as Claude Code. lookupVariable consults Claude Code's
// settings before the environment.
func selectClaudeRoute(lookupVariable func(name string) setting) (Route, error) {
	for _, name := range [...]string{"CLAUDE_CODE_USE_FOUNDRY", "CLAUDE_CODE_USE_MANTLE"} {
		if isEnabled(lookupVariable(name)) {
			return Route{}, fmt.Errorf("%s is set, and `run` does not support that endpoint", name)
		}
	}
	switch {
	case isEnabled(lookupVariable("CLAUDE_CODE_USE_BEDROCK")):
		const name = "ANTHROPIC_BEDROCK_BASE_URL"
		route := Route{name: name, API: provider.Bedrock, userBaseURL: lookupVariable(name)}
		route.isSigned = lookupVariable("AWS_BEARER_TOKEN_BEDROCK").value == "" && !isEnabled(lookupVariable("CLAUDE_CODE_SKIP_BEDROCK_AUTH"))
		region := cmp.Or(lookupVariable("AWS_REGION").value, lookupVariable("AWS_DEFAULT_REGION").value)
		if regionPattern.MatchString(region) {
			route.regionalURL = "https://bedrock-runtime." + region + ".amazonaws.com"
		}
		return route, checkSingleRegion(region, lookupVariable("ANTHROPIC_SMALL_FAST_MODEL_AWS_REGION"))
	case isEnabled(lookupVariable("CLAUDE_CODE_USE_VERTEX")):
		const name = "ANTHROPIC_VERTEX_BASE_URL"
		region := cmp.Or(lookupVariable("CLOUD_ML_REGION").value, "us-east5")
		var modelRegions []setting
		for _, entry := range os.Environ() {
			if key, _, _ := strings.Cut(entry, "="); strings.HasPrefix(key, "VERTEX_REGION_") {
				modelRegions = append(modelRegions, lookupVariable(key))
			}
		}
		return Route{name: name, API: provider.Vertex, pathSuffix: "/v1", userBaseURL: lookupVariable(name), regionalURL: buildVertexURL(region)}, checkSingleRegion(region, modelRegions...)
	}
	return Route{name: anthropicURLVariable, API: provider.Anthropic, userBaseURL: lookupVariable(anthropicURLVariable)}, nil
}

func checkSingleRegion(region string, modelRegions ...setting) error {
	for _, modelRegion := range modelRegions {
		if modelRegion.value != "" && modelRegion.value != region {
			return fmt.Errorf("%s specifies a second region, but a run forwards to only one", modelRegion.source)
		}
	}
	return nil
}

// buildVertexURL returns the Vertex AI endpoint of region, or "" if region is not a valid region name.
func buildVertexURL(region string) string {
	switch {
	case region == "global":
		return "https://aiplatform.googleapis.com"
	case region == "us", region == "eu":
		return "https://aiplatform." + region + ".rep.googleapis.com"
	case regionPattern.MatchString(region):
		return "https://" + region + "-aiplatform.googleapis.com"
	}
	return ""
}
