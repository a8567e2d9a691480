package format

import (
	"bytes"
	"slices"
	"strings"

	"github.com/zeebo/xxh3"

	"github.com/secateur/secateur/internal/descriptor"
	"github.com/secateur/secateur/internal/jsonspan"
	"github.com/secateur/secateur/internal/jstext"
	"github.com/secateur/secateur/internal/wire"
)

// maxTargetBytes limits the length of stubs and the size of a call's descriptor.
const maxTargetBytes = 64

// maxTargetSearchBytes is the length of the target prefix that is searched for instructionFiles.
const maxTargetSearchBytes = 1024

// targetKeys are the argument names that identify a call's target, in descending priority. Any other string argument
// has the lowest priority.
var targetKeys = []string{"command", "cmd", "url", "query", "pattern", "file_path", "filePath", "path", "file", "skill", "name"}

// instructionFiles are lower-case path fragments of files that hold an agent's instructions or memory.
var instructionFiles = []string{"skill.md", "memory.md", "agents.md", "claude.md", "gemini.md", "/skills/", "/memories/"}

// toolCall is the format-independent representation of a parsed tool call.
type toolCall struct {
	id, namespace, arguments jsonspan.Value
	tool                     string
	// dispatchedTool is the tool that a call of descriptor.DispatchTool runs.
	dispatchedTool string
	argumentsHash  uint64
}

// addCall adds a call whose arguments are a JSON value to the descriptor.
func (p *Parser) addCall(call toolCall) {
	argumentChars := len("{}")
	if isSet(call.arguments) {
		canonicalJSON := appendCanonical(p.decodeBuffer[len(p.decodeBuffer):], call.arguments) // uses the spare capacity of decodeBuffer
		argumentChars, call.argumentsHash = jstext.Measure(canonicalJSON).Length, xxh3.Hash(canonicalJSON)
	}
	var script []byte
	target := findTarget(call.arguments)
	switch {
	case p.spec.followsOpenClaw:
	case call.tool == scriptTool:
		script = call.arguments.Get("code").Bytes()
	case call.tool == descriptor.DispatchTool:
		// The id argument is a tool name, or a catalog ID that ends with a colon and the tool name.
		catalogID := parseToolName(call.arguments.Get("id"))
		if call.dispatchedTool = catalogID[strings.LastIndexByte(catalogID, ':')+1:]; call.dispatchedTool != "" {
			target = append([]byte(call.dispatchedTool+" "), findTarget(call.arguments.Get("args"))...)
		}
	}
	p.recordCall(call, argumentChars, target, script)
}

// addEncodedCall adds a call whose arguments are a string, which usually contains JSON.
func (p *Parser) addEncodedCall(call toolCall) {
	text := p.decodeString(call.arguments)
	if jsonspan.Validate(text, wire.MaxNestingDepth) == nil {
		call.arguments = jsonspan.ParseRoot(text)
		p.addCall(call)
		return
	}
	var script []byte
	if call.tool == scriptTool {
		script = text
	}
	call.argumentsHash = xxh3.Hash(text)
	p.recordCall(call, jstext.Measure(text).Length, text, script)
}

func (p *Parser) recordCall(call toolCall, argumentChars int, target, script []byte) {
	p.addWeight(argumentChars)
	p.hasNonThinkingBlocks = true
	if len(p.descriptor.Calls) == maxSlots {
		return
	}
	// The low bit of ArgumentsHash is set because 0 means that the hash is absent.
	callDescriptor := descriptor.Call{ID: hashID(call.id), Tool: call.tool, ArgumentsHash: uint32(call.argumentsHash) | 1, LoadsInstructions: containsInstructionPath(target[:min(len(target), maxTargetSearchBytes)])}
	if name := qualifyToolName(parseToolName(call.namespace), call.tool); name != call.tool {
		callDescriptor.ExtraNames = []string{name}
	}
	if call.dispatchedTool != "" {
		callDescriptor.ExtraNames = append(callDescriptor.ExtraNames, call.dispatchedTool)
	}
	if tools, firstTarget := parseScript(script); tools != nil {
		callDescriptor.ExtraNames, target = append(callDescriptor.ExtraNames, tools...), firstTarget
		callDescriptor.LoadsInstructions = containsInstructionPath(script)
	}
	callDescriptor.LoadsInstructions = callDescriptor.LoadsInstructions || slices.ContainsFunc(callDescriptor.ExtraNames, isInstructionTool)
	if p.onCall != nil {
		p.onCall(call, target)
	}
	if !p.OmitTargets {
		callDescriptor.Target = truncateTarget(target)
	}
	p.descriptor.Calls = append(p.descriptor.Calls, callDescriptor)
}

func parseToolName(name jsonspan.Value) string {
	text := name.Bytes()
	return strings.ToValidUTF8(string(text[:min(len(text), wire.MaxNameBytes)]), "")
}

func findTarget(arguments jsonspan.Value) (target []byte) {
	bestRank := len(targetKeys) + 1
	for key, value := range arguments.Members() {
		rank := rankTargetKey(string(key.Bytes()))
		if rank >= bestRank {
			continue
		}
		text := value.Bytes()
		for word := range value.Elements() { // a command can be an argv array
			text = append(append(text, word.Bytes()...), ' ')
		}
		if len(text) > 0 {
			target, bestRank = text, rank
		}
	}
	return target
}

func rankTargetKey(key string) int {
	if rank := slices.Index(targetKeys, key); rank >= 0 {
		return rank
	}
	return len(targetKeys)
}

func containsInstructionPath(target []byte) bool {
	text := strings.ToLower(string(target))
	// Source trees also have packages named memory, so only Markdown files match in such a directory.
	if strings.Contains(text, ".md") && strings.Contains("/"+text, "/memory/") {
		return true
	}
	return slices.ContainsFunc(instructionFiles, func(file string) bool { return strings.Contains(text, file) })
}

// truncateTarget returns the first line of target, limited to maxTargetBytes. It keeps the suffix of a path, and the
// prefix of a command, query or URL.
func truncateTarget(target []byte) string {
	const ellipsis = "..."
	line, _, _ := bytes.Cut(bytes.TrimSpace(target), []byte("\n"))
	keptBytes := maxTargetBytes - len(ellipsis)
	switch {
	case len(line) <= maxTargetBytes:
		return strings.ToValidUTF8(string(line), "")
	case !bytes.ContainsAny(line, " ?") && !bytes.Contains(line, []byte("://")):
		return ellipsis + strings.ToValidUTF8(string(line[len(line)-keptBytes:]), "")
	}
	return strings.ToValidUTF8(string(line[:keptBytes]), "") + ellipsis
}
