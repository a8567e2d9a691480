package format

import (
	"github.com/secateur/secateur/internal/descriptor"
	"github.com/secateur/secateur/internal/jsonspan"
	"github.com/secateur/secateur/internal/wire"
)

// specs lists the supported formats. Each format defines its Spec and its parser in a separate file.
var specs = []*Spec{&openclawSpec, &anthropicSpec, &chatSpec, &responsesSpec, &geminiSpec, &converseSpec}

// Spec holds the format-specific constants and functions of one message format.
type Spec struct {
	name wire.Format

	// parseMessage adds the content of one message to Parser.descriptor.
	parseMessage func(*Parser, *indexedObject)
	// hasSignature reports whether a message has a construct that only this format defines: typically a tool call or a result.
	hasSignature func(message *indexedObject) bool
	// roles are the valid values of a message's role. "" means that the role is optional.
	roles []string
	// listShape is the Shape of a result whose content is a list of blocks.
	listShape descriptor.Shape
	// parseUntypedBlock is set for formats in which a member name, instead of a "type" value, identifies the block
	// kind.
	parseUntypedBlock func(p *Parser, object *indexedObject, keepReferences bool) contentBlock
	// followsOpenClaw makes the parser count and ignore exactly the same content as OpenClaw's pruner.
	followsOpenClaw bool
	// lacksErrorFlag is set if results have no error member, so that failure must be inferred from the result text.
	lacksErrorFlag bool

	// The remaining fields describe a provider's request. They are zero for a format that no provider accepts.

	// HistoryKey is the key of the message array.
	HistoryKey string
	// ParamsKey is the key of the object with model-specific parameters, or "" if the parameters are at the top level.
	ParamsKey string
	// contentKey is the key of a message's blocks. defaultRole applies to a message without a role.
	contentKey, defaultRole string
	// getSystemPrompt returns the system prompt if the request holds it outside the history.
	getSystemPrompt func(*Request) jsonspan.Value
	// findResult returns the call ID and content of the first result. The message must contain a result.
	findResult func(message jsonspan.Value) (id, content jsonspan.Value)
	// findCall returns the message's call with the given ID.
	findCall func(message jsonspan.Value, id string) (call jsonspan.Value, found bool)
	// classifyType returns the flags that a message type or block type implies for the message.
	classifyType func(name string) traitFlags
	// listToolNames lists the available tools. It is nil if the request has a plain list of definitions under "tools".
	listToolNames func(*Request) []string
	// findToolDefinitions returns the tool definitions in a message that has the hasToolDefinitions flag.
	findToolDefinitions func(message jsonspan.Value) []jsonspan.Value
	// usesStoredHistory reports whether the request refers to earlier messages that the provider stores.
	usesStoredHistory func(*Request) bool
	// findBreakpointTarget returns the index of the last block that accepts a cache breakpoint, or -1. If the string
	// content had to be converted to a block, normalizedMessage is the converted message.
	findBreakpointTarget func(message []byte) (normalizedMessage []byte, blockIndex int)
	// resolveCacheTTL returns the cache TTL that the request specifies, or "".
	resolveCacheTTL func(*Request) wire.Duration
}

// ListNames returns the names of all formats.
func ListNames() []wire.Format {
	names := make([]wire.Format, len(specs))
	for i, spec := range specs {
		names[i] = spec.name
	}
	return names
}

// LookupSpec returns the Spec of the named format. An empty or unknown name selects the openclaw format.
func LookupSpec(name wire.Format) *Spec {
	for _, spec := range specs {
		if spec.name == name {
			return spec
		}
	}
	return &openclawSpec
}
