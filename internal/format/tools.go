package format

import (
	"bytes"
	"cmp"
	"strings"

	"github.com/secateur/secateur/internal/descriptor"
	"github.com/secateur/secateur/internal/jsonspan"
)

// defaultNamespace is the namespace of tools whose calls specify none.
const defaultNamespace = "functions"

// ListToolNames returns the tools that the request or its history defines. A server-side tool without a name is listed
// by its type.
func (r *Request) ListToolNames() []string {
	if r.Spec.listToolNames != nil {
		return r.Spec.listToolNames(r)
	}
	var names []string
	for tool := range r.Member("tools").Elements() {
		names = appendToolNames(names, "", tool)
	}
	for i, traits := range r.Traits {
		if traits.flags&hasToolDefinitions == 0 {
			continue
		}
		for _, tool := range r.Spec.findToolDefinitions(r.parseMessageAt(i)) {
			names = appendToolNames(names, "", tool)
		}
	}
	return names
}

func appendToolNames(names []string, namespace string, definition jsonspan.Value) []string {
	tool := indexObject(definition)
	toolType, name := tool.get("type").Text(), tool.get("name").Text()
	if toolType == "namespace" {
		for member := range tool.get("tools").Elements() {
			names = appendToolNames(names, name, member)
		}
		return names
	}
	if name == "" {
		// Chat nests the definition under a key that equals the tool's type.
		name = cmp.Or(tool.get(toolType).Get("name").Text(), toolType)
	}
	names = append(names, qualifyToolName(namespace, name))
	// In code mode, the other tools are declared in the description of scriptTool.
	if name == scriptTool && bytes.Contains(tool.get("description").Raw(), []byte(descriptor.RecallTool)) {
		names = append(names, descriptor.RecallTool)
	}
	return names
}

// qualifyToolName joins namespace and name as Claude Code and Codex scripts do, so that one tool pattern matches in
// every client.
func qualifyToolName(namespace, name string) string {
	if namespace == "" || namespace == defaultNamespace {
		return name
	}
	return strings.TrimSuffix(namespace, "__") + "__" + name
}
