package format

import (
	"bytes"
	"cmp"
	"math"
	"slices"

	"github.com/secateur/secateur/internal/jsonspan"
	"github.com/secateur/secateur/internal/wire"
)

// A BreakpointStyle is one provider's syntax and limits for cache breakpoints.
type BreakpointStyle struct {
	key, value string
	// maxCount is the maximum number of breakpoints in a request, or 0 if the provider accepts any number and selects
	// among them.
	maxCount int
	// hasTTL is set if each breakpoint has its own TTL.
	hasTTL bool
}

// The breakpoint styles of Anthropic and OpenAI.
var (
	CacheControlStyle     = &BreakpointStyle{key: "cache_control", value: `{"type":"ephemeral"}`, maxCount: 4, hasTTL: true}
	OpenAIBreakpointStyle = &BreakpointStyle{key: "prompt_cache_breakpoint", value: `{"mode":"explicit"}`}
)

const (
	shortTTL, longTTL wire.Duration = "5m", "1h"
	// maxLookbackMessages limits the backward search for a message that accepts a breakpoint.
	maxLookbackMessages = 20
	// These prefixes wrap a top-level member in an object, so that ExtractBreakpoints can parse the member as a
	// message.
	listWrapperPrefix, breakpointWrapperPrefix = `{"content":`, `{"":0,"cache_control":`
)

// prefixMembers are the top-level members that precede the history in the prompt.
var prefixMembers = [...]string{"tools", toolConfigKey, "system"}

// UsesCacheControl reports whether the request has an Anthropic-style breakpoint (cache_control or cachePoint) at any
// position.
func (r *Request) UsesCacheControl() bool {
	if r.HasMember(CacheControlStyle.key) || slices.ContainsFunc(r.Traits, func(traits Traits) bool { return traits.lastBreakpoint >= shortTTLBreakpoint }) {
		return true
	}
	return slices.ContainsFunc(prefixMembers[:], func(name string) bool {
		return r.parsePrefixMember(name, CacheControlStyle) != nil || r.Spec == &converseSpec && r.parsePrefixMember(name, CachePointStyle) != nil
	})
}

// A BreakpointEdit is the new text of the top-level member MemberName or, if MemberName is empty, of the message at
// MessageIndex.
type BreakpointEdit struct {
	MemberName   string
	MessageIndex int
	Text         []byte
}

// A requestPart is a top-level member or a message, with its breakpoints extracted. Parts are sorted by MessageIndex,
// which is -1 for prefixMembers and the message count for the top-level breakpoint.
type requestPart struct {
	BreakpointEdit
	wrapperPrefix string
	breakpoints   []*plannedBreakpoint
	isModified    bool
}

// A plannedBreakpoint is an existing or new breakpoint in a requestPart. isRequested is set if the breakpoint satisfies
// a position in the plan.
type plannedBreakpoint struct {
	Breakpoint
	part                          *requestPart
	isRequested, isNew, isRemoved bool
}

// PlanBreakpointEdits returns the edits that give the request the breakpoints in plan. It extracts the existing
// breakpoints, adds one at or before each planned index, assigns TTLs, and evicts breakpoints above style.maxCount.
//
// getEditedMessage returns a message with its pruning edits applied. It is called only for messages that have a
// breakpoint or are candidates for one.
func (r *Request) PlanBreakpointEdits(style *BreakpointStyle, plan wire.BreakpointPlan, getEditedMessage func(messageIndex int) []byte) (edits []BreakpointEdit) {
	var parts []*requestPart
	for _, name := range prefixMembers {
		if part := r.parsePrefixMember(name, style); part != nil {
			parts = append(parts, part)
		}
	}
	for i, traits := range r.Traits {
		if traits.HasBreakpoint() {
			parts = append(parts, newRequestPart(BreakpointEdit{MessageIndex: i, Text: getEditedMessage(i)}, ""))
		}
	}
	if r.HasMember(style.key) {
		parts = append(parts, newRequestPart(BreakpointEdit{style.key, len(r.Messages), r.Member(style.key).Raw()}, breakpointWrapperPrefix))
	}
	if style.maxCount > 0 && len(listBreakpointsInOrder(parts, style)) > style.maxCount {
		return nil // already over the limit: the caller must receive the provider's rejection
	}
	for _, targetIndex := range plan.At {
		parts = r.addBreakpointAtOrBefore(targetIndex, parts, style, getEditedMessage)
	}
	breakpoints := listBreakpointsInOrder(parts, style)
	if style.hasTTL {
		assignTTLs(breakpoints, plan)
	}
	for excessCount := len(breakpoints) - style.maxCount; style.maxCount > 0 && excessCount > 0; excessCount-- {
		i := findEvictionIndex(breakpoints)
		breakpoints[i].isRemoved, breakpoints[i].part.isModified = true, true
		breakpoints = slices.Delete(breakpoints, i, i+1)
	}
	for _, part := range parts {
		if part.isModified {
			edits = append(edits, part.buildEdit())
		}
	}
	return edits
}

// parsePrefixMember returns the named top-level member as a requestPart, or nil if the member has no breakpoints.
func (r *Request) parsePrefixMember(name string, style *BreakpointStyle) *requestPart {
	if text := r.Member(name).Raw(); bytes.Contains(text, []byte(style.key)) {
		wrapperPrefix := listWrapperPrefix
		if name == toolConfigKey {
			wrapperPrefix = ""
		}
		if part := newRequestPart(BreakpointEdit{name, -1, text}, wrapperPrefix); len(part.breakpoints) > 0 {
			return part
		}
	}
	return nil
}

func newRequestPart(edit BreakpointEdit, wrapperPrefix string) *requestPart {
	part := &requestPart{BreakpointEdit: edit, wrapperPrefix: wrapperPrefix}
	if wrapperPrefix != "" {
		part.Text = slices.Concat([]byte(wrapperPrefix), part.Text, []byte("}"))
	}
	var extractedBreakpoints []Breakpoint
	part.Text, extractedBreakpoints = ExtractBreakpoints(part.Text)
	for _, breakpoint := range extractedBreakpoints {
		part.breakpoints = append(part.breakpoints, &plannedBreakpoint{Breakpoint: breakpoint, part: part})
	}
	return part
}

func (p *requestPart) buildEdit() BreakpointEdit {
	var keptBreakpoints []Breakpoint
	for _, breakpoint := range p.breakpoints {
		if !breakpoint.isRemoved {
			keptBreakpoints = append(keptBreakpoints, breakpoint.Breakpoint)
		}
	}
	edit := p.BreakpointEdit
	if edit.Text = RestoreBreakpoints(p.Text, keptBreakpoints); p.wrapperPrefix != "" {
		edit.Text = edit.Text[len(p.wrapperPrefix) : len(edit.Text)-1]
	}
	return edit
}

// listBreakpointsInOrder returns the breakpoints of style in prompt order, in which an object's breakpoint follows
// those nested inside the object.
func listBreakpointsInOrder(parts []*requestPart, style *BreakpointStyle) (breakpoints []*plannedBreakpoint) {
	for _, part := range parts {
		breakpoints = append(breakpoints, part.breakpoints...)
	}
	breakpoints = slices.DeleteFunc(breakpoints, func(breakpoint *plannedBreakpoint) bool { return breakpoint.name != style.key })
	buildSortKey := func(breakpoint *plannedBreakpoint) []int { return append(slices.Clip(breakpoint.path), math.MaxInt) }
	slices.SortStableFunc(breakpoints, func(a, b *plannedBreakpoint) int {
		if a.part != b.part {
			return cmp.Compare(a.part.MessageIndex, b.part.MessageIndex)
		}
		return slices.Compare(buildSortKey(a), buildSortKey(b))
	})
	return breakpoints
}

func (r *Request) addBreakpointAtOrBefore(targetIndex int, parts []*requestPart, style *BreakpointStyle, getEditedMessage func(int) []byte) []*requestPart {
	if lastIndex := len(parts) - 1; targetIndex == len(r.Messages)-1 && r.HasMember(style.key) {
		// The top-level breakpoint already applies to the last message, and the provider would reject a second one with
		// a different TTL.
		for _, breakpoint := range parts[lastIndex].breakpoints {
			breakpoint.isRequested = true
		}
		return parts
	}
	for i := targetIndex; i >= max(0, targetIndex-maxLookbackMessages) && i < len(r.Messages); i-- {
		partIndex, found := slices.BinarySearchFunc(parts, i, func(part *requestPart, i int) int { return cmp.Compare(part.MessageIndex, i) })
		if !found {
			parts = slices.Insert(parts, partIndex, newRequestPart(BreakpointEdit{MessageIndex: i, Text: getEditedMessage(i)}, ""))
		}
		part := parts[partIndex]
		text, blockIndex := r.Spec.findBreakpointTarget(part.Text)
		member := `"` + style.key + `":` + style.value
		if style == CachePointStyle {
			member = "{" + member + "}"
		}
		if blockIndex < 0 {
			continue
		}
		for _, breakpoint := range part.breakpoints {
			coversBlock := len(breakpoint.path) == 0 || slices.Equal(breakpoint.path, []int{blockIndex})
			if breakpoint.name == style.key && coversBlock {
				breakpoint.isRequested = true
				return parts
			}
		}
		newBreakpoint := Breakpoint{path: []int{blockIndex}, ordinal: math.MaxInt, name: style.key, value: []byte(style.value), text: []byte("," + member)}
		part.Text, part.isModified = text, true
		part.breakpoints = slices.Insert(part.breakpoints, 0, &plannedBreakpoint{Breakpoint: newBreakpoint, part: part, isRequested: true, isNew: true})
		break
	}
	return parts
}

// findEvictionIndex returns the index of the breakpoint to remove. It avoids the last breakpoint and the requested
// ones, and selects in this order:
//   - the first breakpoint inside the history, because a cache read searches backward from the last breakpoint and
//     still finds that entry;
//   - the first breakpoint before the history, because a later one covers its prefix.
func findEvictionIndex(breakpoints []*plannedBreakpoint) int {
	candidates := breakpoints[:len(breakpoints)-1]
	if i := slices.IndexFunc(candidates, func(breakpoint *plannedBreakpoint) bool {
		return !breakpoint.isRequested && breakpoint.part.MemberName == ""
	}); i >= 0 {
		return i
	}
	return max(0, slices.IndexFunc(candidates, func(breakpoint *plannedBreakpoint) bool { return !breakpoint.isRequested }))
}

// assignTTLs applies the plan's TTL for the settled prefix up to the last breakpoint that is requested or precedes the
// history, and the plan's other TTL after that breakpoint. If the plan has no supported TTL, an existing breakpoint
// keeps its TTL and a new one inherits a neighbor's. Every breakpoint before one with longTTL also gets longTTL, so
// TTLs never increase along the prompt.
func assignTTLs(breakpoints []*plannedBreakpoint, plan wire.BreakpointPlan) {
	lastSettledIndex, inheritedTTL := -1, shortTTL
	for i, breakpoint := range breakpoints {
		if breakpoint.isRequested || breakpoint.part.MessageIndex < 0 {
			lastSettledIndex = i
		}
		if !breakpoint.isNew {
			inheritedTTL = breakpoint.parseTTL()
		}
	}
	hasLaterLongTTL := false
	for i, breakpoint := range slices.Backward(breakpoints) {
		if !breakpoint.isNew {
			inheritedTTL = breakpoint.parseTTL()
		}
		ttl := plan.Rest
		if i <= lastSettledIndex {
			ttl = plan.Settled
		}
		if ttl != shortTTL && ttl != longTTL {
			ttl = inheritedTTL
		}
		if hasLaterLongTTL = hasLaterLongTTL || ttl == longTTL; hasLaterLongTTL {
			ttl = longTTL
		}
		breakpoint.setTTL(ttl)
	}
}

func (b *plannedBreakpoint) parseTTL() wire.Duration {
	return cmp.Or(ttlByBreakpointKind[parseBreakpointKind(jsonspan.ParseRoot(b.value), shortTTLBreakpoint)], shortTTL)
}

func (b *plannedBreakpoint) setTTL(ttl wire.Duration) {
	if ttl == b.parseTTL() {
		return
	}
	object, ttlJSON := jsonspan.ParseRoot(b.value), `"`+string(ttl)+`"`
	ttlSpan := object.Get("ttl")
	if ttlSpan.Kind() == jsonspan.Absent {
		ttlSpan.From, ttlSpan.To, ttlJSON = object.To-1, object.To-1, `,"ttl":`+ttlJSON
		if object.Get("type").Kind() == jsonspan.Absent {
			return // no provider accepts a breakpoint without a type, and the object may have no member to precede the comma
		}
	}
	value := slices.Concat(b.value[:ttlSpan.From], []byte(ttlJSON), b.value[ttlSpan.To:])
	b.text, b.value, b.part.isModified = bytes.Replace(b.text, b.value, value, 1), value, true
}
