package format

import (
	"slices"

	"github.com/secateur/secateur/internal/jsonspan"
	"github.com/secateur/secateur/internal/wire"
)

// Traits is the summary of a message that a gateway caches, so that the next request does not need to scan the message
// again.
type Traits struct {
	flags traitFlags
	// lastBreakpoint is the kind of the message's last cache breakpoint.
	lastBreakpoint breakpointKind
}

type traitFlags uint8

const (
	isUserMessage traitFlags = 1 << iota
	isSystemMessage
	hasResult
	hasThinking
	hasToolDefinitions
)

// breakpointKind is an index into ttlByBreakpointKind.
type breakpointKind uint8

const (
	noBreakpoint breakpointKind = iota
	// requestTTLBreakpoint uses the TTL that is set at the request level.
	requestTTLBreakpoint
	shortTTLBreakpoint
)

var ttlByBreakpointKind = []wire.Duration{noBreakpoint: "", requestTTLBreakpoint: "", shortTTLBreakpoint: "5m", "1h", "30m", "12h"}

var flagsByRole = map[string]traitFlags{"user": isUserMessage, "system": isSystemMessage, "developer": isSystemMessage, "tool": hasResult}

// ScanTraits computes the Traits of one message in a provider's request.
func (s *Spec) ScanTraits(message jsonspan.Value) Traits {
	const maxDepth = 3 // the message, its blocks, and the blocks of a result
	var traits Traits
	s.addTraits(&traits, message, maxDepth)
	if s.defaultRole != "" && message.Get("role").Text() == "" {
		traits.flags |= flagsByRole[s.defaultRole]
	}
	return traits
}

func (s *Spec) addTraits(traits *Traits, object jsonspan.Value, remainingDepth int) {
	objectBreakpoint := noBreakpoint
	for key, member := range object.Members() {
		switch string(key.Bytes()) {
		case "role":
			traits.flags |= flagsByRole[member.Text()]
		case "type":
			traits.flags |= s.classifyType(member.Text())
		case "cache_control", cachePointKey:
			objectBreakpoint = parseBreakpointKind(member, shortTTLBreakpoint)
		case "prompt_cache_breakpoint":
			objectBreakpoint = parseBreakpointKind(member, requestTTLBreakpoint)
		case "content", "output", "parts":
			if remainingDepth == 1 {
				continue
			}
			for block := range member.Elements() {
				s.addTraits(traits, block, remainingDepth-1)
			}
		default:
			if s.parseUntypedBlock != nil {
				traits.flags |= s.classifyType(key.Text())
			}
		}
	}
	if objectBreakpoint != noBreakpoint { // a breakpoint applies at the end of its object, regardless of member order
		traits.lastBreakpoint = objectBreakpoint
	}
}

func parseBreakpointKind(value jsonspan.Value, defaultKind breakpointKind) breakpointKind {
	if value.Kind() != jsonspan.Object {
		return noBreakpoint
	}
	if i := slices.Index(ttlByBreakpointKind, wire.Duration(value.Get("ttl").Text())); i > 0 {
		return breakpointKind(i)
	}
	return defaultKind
}

// findLastBreakpointTTL returns the TTL of the breakpoint that ends the history's cache entry, or "". An earlier
// breakpoint with a longer TTL keeps only its own prefix warm.
func (r *Request) findLastBreakpointTTL() wire.Duration {
	lastBreakpoint := parseBreakpointKind(r.Member("cache_control"), shortTTLBreakpoint)
	for i := len(r.Traits) - 1; i >= 0 && lastBreakpoint == noBreakpoint; i-- {
		lastBreakpoint = r.Traits[i].lastBreakpoint
	}
	return ttlByBreakpointKind[lastBreakpoint]
}
