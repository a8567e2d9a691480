package format

import (
	"bytes"
	"regexp"
	"slices"
	"strings"

	"github.com/secateur/secateur/internal/jsonspan"
	"github.com/secateur/secateur/internal/wire"
)

const (
	// scriptTool is the code mode tool, which runs JavaScript that calls the other tools.
	scriptTool = "exec"
	// maxScriptTools limits the size of a call's descriptor.
	maxScriptTools = 64
	// maxScriptSearchBytes is the length of the argument prefix that is searched for a call's target.
	maxScriptSearchBytes = 512
)

const scriptStringPattern = `"(?:[^"\\]|\\.)*|'(?:[^'\\]|\\.)*|` + "`[^`]*" // omits the closing quote, which may be beyond maxScriptSearchBytes

var (
	// scriptCallPattern starts with a literal prefix, which keeps the search fast.
	scriptCallPattern = regexp.MustCompile(`tools(?:\s*\??\.\s*([\w$]+)|\[\s*["'` + "`" + `]([\w$.-]+)["'` + "`" + `]\s*\])\s*\(`)
	// scriptArgumentPattern matches a string literal with an optional key, or the call's closing parenthesis.
	scriptArgumentPattern = regexp.MustCompile(`(?:["']?(\w+)["']?\s*:\s*\[?\s*)?(` + scriptStringPattern + `)["'` + "`" + `]?|\)`)
)

// parseScript returns the tools that script calls by name, and the target of the first call.
func parseScript(script []byte) (tools []string, target []byte) {
	for offset := 0; offset < len(script) && len(tools) < maxScriptTools; {
		match := scriptCallPattern.FindSubmatchIndex(script[offset:])
		if match == nil {
			break
		}
		start, name := offset+match[0], string(script[offset+max(match[2], match[4]):offset+max(match[3], match[5])])
		offset += match[1]
		isInsideIdentifier := start > 0 && isWordByte(script[start-1])
		if isInsideIdentifier || len(name) > wire.MaxNameBytes || slices.Contains(tools, name) {
			continue
		}
		if tools = append(tools, name); len(tools) == 1 {
			target = buildScriptTarget(name, script[offset:min(len(script), offset+maxScriptSearchBytes)])
		}
	}
	return tools, target
}

func isWordByte(char byte) bool {
	return char == '_' || '0' <= char && char <= '9' || 'a' <= char && char <= 'z' || 'A' <= char && char <= 'Z'
}

// buildScriptTarget returns the tool name followed by the main argument. For a shell command it omits the tool name.
func buildScriptTarget(tool string, arguments []byte) []byte {
	var key string
	var text []byte
	for _, match := range scriptArgumentPattern.FindAllSubmatch(arguments, -1) {
		if match[2] == nil {
			break // closing parenthesis of the call
		}
		if text == nil || rankTargetKey(string(match[1])) < rankTargetKey(key) {
			key, text = string(match[1]), jsonspan.AppendDecoded([]byte{}, match[2][1:])
		}
	}
	if len(text) > 0 && (key == "cmd" || key == "command") {
		return text
	}
	return bytes.TrimSpace(append([]byte(tool+" "), text...))
}

// isInstructionTool reports whether the name indicates a skill or memory tool.
func isInstructionTool(tool string) bool {
	tool = strings.ToLower(tool)
	return strings.Contains(tool, "skill") || strings.Contains(tool, "memor")
}
