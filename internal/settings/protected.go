package settings

import (
	"regexp"
	"strings"

	"github.com/secateur/secateur/internal/descriptor"
)

var (
	isInstructionTool = newMatcher([]string{"*skill*", "*memor*"})
	isPlanTool        = newMatcher([]string{"*todo*", "*_plan", "plan", "plan_*", "*planmode", "*_plan_mode", "taskcreate", "taskupdate", "tasklist", "taskget"})
	planFilePattern   = regexp.MustCompile(`(^|[/\\\s])(plans[/\\][^/\\]+|([\w.-]*[_-])?(plan|todos?))\.md\b`)
)

// IsProtectedTool reports whether the payback policy protects the results of tool because its name identifies the
// agent's instructions or plan.
func (s *Settings) IsProtectedTool(tool string) bool {
	return s.ProtectsInstructions && isInstructionTool(tool) || s.ProtectsPlans && isPlanTool(tool)
}

// IsProtectedCall reports whether the payback policy protects the result of call. The cases are a call that loads
// instructions, a call whose only name is a plan tool, and a call whose target is a plan file.
func (s *Settings) IsProtectedCall(call descriptor.Call) bool {
	if s.ProtectsInstructions && call.LoadsInstructions {
		return true
	}
	if !s.ProtectsPlans {
		return false
	}
	if len(call.ExtraNames) == 1 && isPlanTool(call.ExtraNames[0]) {
		return true
	}
	return isPlanFile(call.Target)
}

// isPlanFile reports whether target matches planFilePattern. The substring check avoids the regular expression for most
// targets.
func isPlanFile(target string) bool {
	return strings.Contains(target, ".md") && planFilePattern.MatchString(strings.ToLower(target))
}
