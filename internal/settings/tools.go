package settings

import (
	"slices"
	"strings"
	"unicode/utf16"

	"github.com/secateur/secateur/internal/descriptor"
	"github.com/secateur/secateur/internal/jstext"
)

// ToolPolicy selects, by glob patterns, the tools whose results may be pruned.
type ToolPolicy struct {
	Allow, Deny []string
}

// questionToolPatterns match the tools whose result is the user's answer to a question.
var questionToolPatterns = []string{
	"askuser*", "*_askuser*", "ask_user*", "*_ask_user*", "*ask_human*", "*request_user_input*",
	"question", "askquestion", "ask_question", "ask_followup_question", "clarify",
	"exitplanmode", "exit_plan_mode", "plan_exit",
}

// IsAlwaysProtected reports whether a call's result is exempt from pruning in the providers' formats, regardless of the
// ToolPolicy.
func IsAlwaysProtected(tool string, otherNames ...string) bool {
	return tool == descriptor.ProtectedResult || newMatcher(questionToolPatterns)(tool) || slices.ContainsFunc(otherNames, newMatcher(questionToolPatterns))
}

// IsPrunable reports whether a call's result may be pruned. otherNames holds the call's qualified name and the names of
// the tools that its script calls. No deny pattern may match any name, and a non-empty allow list must match either
// tool or all of otherNames.
func (p ToolPolicy) IsPrunable(tool string, otherNames ...string) bool {
	if isDenied := newMatcher(p.Deny); isDenied(tool) || slices.ContainsFunc(otherNames, isDenied) {
		return false
	}
	if isAllowed, hasAllowList := matchAnyPattern(p.Allow, tool); isAllowed || !hasAllowList {
		return true
	}
	return len(otherNames) > 0 && !slices.ContainsFunc(otherNames, func(name string) bool { return !newMatcher(p.Allow)(name) })
}

// ListExcludedTools returns the tools to exclude from server-side clearing: the deny entries without a wildcard, and
// the elements of names that are not prunable. The result is sorted by UTF-16 code units, as in JavaScript.
func (p ToolPolicy) ListExcludedTools(names []string) []string {
	excludedTools := []string{}
	for _, pattern := range p.Deny {
		if pattern = jstext.TrimSpace(pattern); pattern != "" && !strings.Contains(pattern, "*") {
			excludedTools = append(excludedTools, pattern)
		}
	}
	for _, name := range names {
		if !p.IsPrunable(name) {
			excludedTools = append(excludedTools, name)
		}
	}
	slices.SortFunc(excludedTools, func(a, b string) int {
		return slices.Compare(utf16.Encode([]rune(a)), utf16.Encode([]rune(b)))
	})
	return slices.Compact(excludedTools)
}

func newMatcher(patterns []string) func(name string) bool {
	return func(name string) bool {
		isMatch, _ := matchAnyPattern(patterns, name)
		return isMatch
	}
}

func matchAnyPattern(patterns []string, name string) (isMatch, hasPattern bool) {
	name = normalizeName(name)
	for _, pattern := range patterns {
		if pattern = normalizeName(pattern); pattern != "" {
			if hasPattern = true; matchGlob(pattern, name) {
				return true, true
			}
		}
	}
	return false, hasPattern
}

func normalizeName(name string) string { return strings.ToLower(jstext.TrimSpace(name)) }

func matchGlob(pattern, name string) bool {
	if pattern == "*" || pattern == name {
		return true
	}
	// In OpenClaw, a wildcard matches a line break only if it is the entire pattern.
	if strings.ContainsAny(name, "\n\r\u2028\u2029") {
		return false
	}
	literal, pattern, hasWildcard := strings.Cut(pattern, "*")
	name, isMatch := strings.CutPrefix(name, literal)
	for hasWildcard && isMatch {
		if literal, pattern, hasWildcard = strings.Cut(pattern, "*"); !hasWildcard {
			return strings.HasSuffix(name, literal)
		}
		_, name, isMatch = strings.Cut(name, literal)
	}
	return false
}
