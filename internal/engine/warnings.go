package engine

import (
	"fmt"
	"slices"

	"github.com/secateur/secateur/internal/descriptor"
	"github.com/secateur/secateur/internal/format"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/pipeline"
)

// listValueWarnings describes the values of a valid request that are probably not read as its sender intends.
// The result depends on the request alone, so a retry gets it again and no record stores it. The other parameters
// only avoid a second scan of the messages in which the parser found tool content, which are most of a history.
func listValueWarnings(request *wire.Request, state *pipeline.State, location pipeline.Location, descriptors []descriptor.Message) []string {
	var uncheckedMessages [][]byte
	baseCount := 0
	if request.Base != nil {
		baseCount = request.Base.Count
	}
	for index, message := range request.Messages[:location.KnownCount] {
		if !state.HasToolContent(location.BranchID, baseCount+index) {
			uncheckedMessages = append(uncheckedMessages, message)
		}
	}
	for index, message := range request.Messages[location.KnownCount:] {
		if !descriptors[index].HasToolContent() {
			uncheckedMessages = append(uncheckedMessages, message)
		}
	}
	formatSuffix := ""
	if request.Branch != nil {
		formatSuffix = wire.BranchOptInSuffix
	}
	warnings := format.LookupSpec(request.Format).DescribeMismatches(uncheckedMessages, formatSuffix)
	if request.Config != nil && request.Config.Tools != nil {
		warnings = appendVariableWarning(warnings, "allow", request.Config.Tools.Allow)
		warnings = appendVariableWarning(warnings, "deny", request.Config.Tools.Deny)
	}
	if wire.HasUnexpandedVariable(request.RecallSecret) {
		warnings = append(warnings, "the recall secret contains an unexpanded ${NAME}, so recall by query is rejected; set that variable in the agent's environment")
	}
	return warnings
}

func appendVariableWarning(warnings []string, key string, patterns []string) []string {
	if !slices.ContainsFunc(patterns, wire.HasUnexpandedVariable) {
		return warnings
	}
	return append(warnings, fmt.Sprintf("a pattern in config.tools.%s matches no tool, because ${NAME} is not expanded in a request", key))
}
