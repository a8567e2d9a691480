package body

import (
	"slices"

	"github.com/secateur/secateur/internal/format"
	"github.com/secateur/secateur/internal/jsonspan"
	"github.com/secateur/secateur/internal/wire"
)

const (
	contextManagementKey = "context_management"

	behaviorKey = "prefix_mismatch_behavior"
	dropBlock   = `"drop_block"`
	dropBinding = `{"` + behaviorKey + `":` + dropBlock + `}`
)

// Rewrite collects changes to a Body as byte-range splices, which BuildSegments applies in offset order. Bytes outside
// the splices are preserved.
type Rewrite struct {
	body    *Body
	splices []splice
	// spliceNumbers holds, for each message, the 1-based index in splices of its replacement, or 0 if it has none.
	spliceNumbers []int32
	// hasContextEdit is set once context_management has been changed. Splices refer to the original text, so they can
	// change that member only once.
	hasContextEdit bool
	// newParams holds the pending members of the object under Spec.ParamsKey.
	newParams []string
}

// A splice replaces the byte range [start, end) of the body with text.
type splice struct {
	start, end int
	text       []byte
}

// NewRewrite returns an empty set of changes to b.
func (b *Body) NewRewrite() *Rewrite {
	return &Rewrite{body: b, spliceNumbers: make([]int32, len(b.Messages))}
}

// ReplaceMessage replaces the message at index with text, and reinserts the message's cache breakpoints.
func (r *Rewrite) ReplaceMessage(index int, text []byte) {
	r.setMessage(index, format.RestoreBreakpoints(text, r.body.breakpointsByIndex[index]))
}

func (r *Rewrite) setMessage(index int, text []byte) {
	if spliceNumber := r.spliceNumbers[index]; spliceNumber > 0 {
		r.splices[spliceNumber-1].text = text
		return
	}
	if r.splices == nil { // About every fourth message of a pruned history is edited.
		r.splices = make([]splice, 0, len(r.spliceNumbers)/4)
	}
	start := r.body.offsets[index]
	r.splices = append(r.splices, splice{start, start + len(r.body.Messages[index]), text})
	r.spliceNumbers[index] = int32(len(r.splices))
}

// SetBreakpoints adds the cache breakpoints of plan and sets their TTLs. It must be called after all ReplaceMessage
// calls.
func (r *Rewrite) SetBreakpoints(style *format.BreakpointStyle, plan wire.BreakpointPlan) {
	getMessageText := func(index int) []byte {
		if spliceNumber := r.spliceNumbers[index]; spliceNumber > 0 {
			return r.splices[spliceNumber-1].text
		}
		return r.body.Messages[index]
	}
	for _, change := range r.body.PlanBreakpointEdits(style, plan, getMessageText) {
		if change.MemberName == "" {
			r.setMessage(change.MessageIndex, change.Text)
		} else {
			r.setMember(change.MemberName, string(change.Text))
		}
	}
}

// AcceptsContextEdit reports whether an edit of editType can be added to context_management. It returns false if:
//   - the request has a top-level compaction, with which Anthropic rejects context_management;
//   - context_management already has an edit of that type;
//   - context_management or its edits member has an unexpected JSON type.
func (b *Body) AcceptsContextEdit(editType string) bool {
	if !b.HasMember(contextManagementKey) || b.HasMember("compaction") {
		return !b.HasMember("compaction")
	}
	management := b.Member(contextManagementKey)
	return management.Kind() == jsonspan.Object && !slices.Contains(b.ParseCallerEdits().Types, editType) &&
		slices.Contains([]jsonspan.Kind{jsonspan.Absent, jsonspan.Null, jsonspan.Array}, management.Get("edits").Kind())
}

// AddContextEdit appends edit to the caller's edits, so that a clear_thinking edit stays first, and reports whether it
// did. It adds at most one edit per Rewrite, and only if AcceptsContextEdit allows the type.
func (r *Rewrite) AddContextEdit(edit []byte) bool {
	management := r.body.Member(contextManagementKey)
	switch edits := management.Get("edits"); {
	case r.hasContextEdit, !r.body.AcceptsContextEdit(jsonspan.ParseRoot(edit).Get("type").Text()):
		return false
	case !r.body.HasMember(contextManagementKey):
		r.setMember(contextManagementKey, `{"edits":[`+string(edit)+`]}`)
	case edits.Kind() == jsonspan.Absent, edits.Kind() == jsonspan.Null:
		r.setObjectMember(management, "edits", "["+string(edit)+"]")
	default:
		r.setValue(jsonspan.Value{}, edits.To-1, r.selectSeparator(edits), string(edit))
	}
	r.hasContextEdit = true
	return true
}

// DropMismatchedThinking sets drop_block, which makes Anthropic drop the thinking blocks that edits have invalidated,
// and reports whether the request has that setting afterwards. It changes nothing if thinking is disabled, because
// Anthropic would reject the request.
func (r *Rewrite) DropMismatchedThinking() bool {
	thinking := r.body.findParam("thinking")
	switch binding := thinking.Get("block_binding"); {
	case (thinking.Kind() == jsonspan.Absent || thinking.Kind() == jsonspan.Null) && r.body.HasThinking():
		r.setParam("thinking", `{"type":"adaptive","block_binding":`+dropBinding+`}`)
	case thinking.Kind() != jsonspan.Object, thinking.Get("type").Is("disabled"), thinking.Get("type").Is("between_tools"):
		return false
	case binding.Kind() != jsonspan.Object:
		r.setObjectMember(thinking, "block_binding", dropBinding)
	case !binding.Get(behaviorKey).Is("drop_block"):
		r.setObjectMember(binding, behaviorKey, dropBlock)
	}
	return true
}

// setMember sets a top-level member of a request that has a history.
func (r *Rewrite) setMember(name, value string) {
	r.setValue(r.body.Member(name), r.body.closingBraceOffset, `,"`+name+`":`, value)
}

func (r *Rewrite) setObjectMember(object jsonspan.Value, name, value string) {
	r.setValue(object.Get(name), object.To-1, r.selectSeparator(object)+`"`+name+`":`, value)
}

// selectSeparator returns the separator for appending to a JSON array or object: a comma, or "" if container is empty.
func (r *Rewrite) selectSeparator(container jsonspan.Value) string {
	if jsonspan.SkipSpace(r.body.text, container.From+1) < container.To-1 {
		return ","
	}
	return ""
}

// setValue replaces oldValue with value. If oldValue is absent, it inserts prefix and value at closingBraceOffset.
func (r *Rewrite) setValue(oldValue jsonspan.Value, closingBraceOffset int, prefix, value string) {
	if oldValue.Kind() == jsonspan.Absent {
		r.splices = append(r.splices, splice{closingBraceOffset, closingBraceOffset, []byte(prefix + value)})
	} else {
		r.splices = append(r.splices, splice{oldValue.From, oldValue.To, []byte(value)})
	}
}

// BuildSegments returns the rewritten body as alternating slices of the original text and of the splices, or nil if
// there are no changes.
func (r *Rewrite) BuildSegments() [][]byte {
	if r.flushNewParams(); len(r.splices) == 0 {
		return nil
	}
	slices.SortStableFunc(r.splices, func(a, b splice) int { return a.start - b.start })
	segments, offset := make([][]byte, 0, 2*len(r.splices)+1), 0
	for _, replacement := range r.splices {
		segments, offset = append(segments, r.body.text[offset:replacement.start], replacement.text), replacement.end
	}
	return append(segments, r.body.text[offset:])
}
