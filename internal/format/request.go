package format

import (
	"slices"

	"github.com/secateur/secateur/internal/jsonspan"
	"github.com/secateur/secateur/internal/wire"
)

// Request is a model request in a provider's format, which a gateway has split into members and messages.
type Request struct {
	Spec *Spec
	// Members are the top-level values other than the history.
	Members map[string]jsonspan.Value
	// Messages is the history. It is nil if the request has no list of messages.
	Messages [][]byte
	// Traits has one element for each element of Messages.
	Traits []Traits
}

// Member returns a top-level value other than the history.
func (r *Request) Member(name string) jsonspan.Value { return r.Members[name] }

// HasMember reports whether a top-level member is present and not null.
func (r *Request) HasMember(name string) bool { return isSet(r.Member(name)) }

// Model returns the model's id.
func (r *Request) Model() string { return r.Member("model").Text() }

// HasFullHistory reports whether the request has messages and refers to no history that the provider stores.
func (r *Request) HasFullHistory() bool { return len(r.Messages) > 0 && !r.Spec.usesStoredHistory(r) }

// HasThinking reports whether the history contains an Anthropic thinking block.
func (r *Request) HasThinking() bool { return r.findFirstMessage(hasThinking) >= 0 }

// ResolveCacheTTL returns the cache TTL that the request specifies for its history, or "".
func (r *Request) ResolveCacheTTL() wire.Duration { return r.Spec.resolveCacheTTL(r) }

func (r *Request) parseMessageAt(i int) jsonspan.Value { return jsonspan.ParseRoot(r.Messages[i]) }

func (r *Request) findFirstMessage(flag traitFlags) int {
	return slices.IndexFunc(r.Traits, func(traits Traits) bool { return traits.flags&flag != 0 })
}

func isSet(value jsonspan.Value) bool {
	return value.Kind() != jsonspan.Absent && value.Kind() != jsonspan.Null
}
