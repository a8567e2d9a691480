package client

import (
	"cmp"
	"time"

	"github.com/secateur/secateur/internal/wire"
)

// Request describes a model request that is about to be sent.
// Only Session and Messages are required.
type Request struct {
	// Session is the conversation's ID: at most 512 arbitrary bytes.
	Session string
	// Tenant is the owner of the session, for settings and the ledger.
	Tenant string
	// Format is FormatOpenClaw by default.
	Format Format
	// Messages is the complete, unpruned history, as one JSON text per message. The client never modifies it, and the
	// caller must not modify it while the View is in use.
	Messages [][]byte
	// Hashes optionally supplies a hash of each message, so that the client does not hash them again. It is ignored
	// unless its length equals that of Messages. Messages with equal hashes are treated as equal, so use a seeded,
	// well-distributed 64-bit hash.
	Hashes []uint64
	// At is the timestamp of the request: the current time by default.
	At time.Time
	// Route determines whether pruning is client-side or server-side. Nil means client-side.
	Route *Route
	// Config overrides the workers' settings, and applies to the session until it is replaced.
	Config *Config
	// ModelTable contains rows that override the pool's model table for this request.
	ModelTable map[string]ModelPatch
	// Presumed contains the gateway's defaults. Any explicit setting overrides them.
	Presumed *Presumed
	// ContextWindow is in tokens. The default is the context window of Route.Model.
	ContextWindow int64
	// DropThinking is true if the gateway removes old thinking blocks from the model request.
	DropThinking bool
	// CacheTTL is the cache TTL that the model request specifies.
	CacheTTL Duration
	// Tools lists the names of the tools that the model request declares.
	Tools []string
	// RecallSecret lets a Recall with the same Secret search this conversation.
	RecallSecret string
	// CallerEdits is set if the model request already has a context_management field.
	CallerEdits *CallerEdits
	// Peek makes the call read-only, as for a token count: it applies the active edits, starts no round and stores
	// nothing.
	Peek bool

	// Branches is for a gateway that cannot determine which conversation of a session a request belongs to. The pool
	// then separates forks, retries and sub-agents. Nil means that the session has a single history.
	Branches *Branches
}

// Branches contains the additional fields of a request that enables branches.
type Branches struct {
	// Cache is a key for the inputs of the provider's cache other than the history, such as the model and the tools.
	Cache string
	// Accepted excludes from a peek the rounds that no provider has accepted yet.
	Accepted bool
	// Overflow requests a round even if the cache is warm, provided that the round frees enough tokens.
	Overflow *Overflow
	// Formerly is a legacy session ID under which the conversation may have been stored without branches. If the
	// conversation's edits are in that session, the view is degraded with CodeMoved.
	Formerly string
	// Parent is the ID of the session that started this session as a sub-agent. Both are in the same experiment group.
	Parent string
	// Can lists the capabilities that the gateway supports for this request.
	Can []Lever
}

// Outcome is the result of a model request.
type Outcome struct {
	// Success is true if the response began, even if it was not read to its end.
	Success bool
	// StartedAt is the time at which the model request was sent: Request.At by default.
	StartedAt time.Time
	// Usage contains the response's token counts, if any. They replace the payback policy's estimates.
	Usage *Usage
	// ServerCleared contains the counts that the response reports for server-side clearing.
	ServerCleared *ServerCleared

	// The remaining fields apply only to a request with Branches.

	// Refused is true if the provider rejected the view. Instead is the fallback view that was then sent, or nil if the
	// unedited history was sent.
	Refused bool
	Instead *View
	// DropBlock is true if drop_block was sent although View.DropBlock was false.
	DropBlock bool
	// Whole is true if the response was read to its end, where the provider reports server-side clearing.
	Whole bool
}

// selectSentView returns the view that was finally sent to the provider.
func (o Outcome) selectSentView(view *View) *View {
	if !o.Refused {
		return view
	}
	return cmp.Or(o.Instead, &View{})
}

// toWire converts o to a wire.Outcome. It rejects the values that the pool would reject, because an invalid pending
// outcome would fail every request that includes it.
func (o Outcome) toWire(view *View) (*wire.Outcome, error) {
	if o.StartedAt.IsZero() {
		o.StartedAt = view.requestTime
	}
	wireOutcome := &wire.Outcome{
		ID:          view.RequestID,
		Success:     new(o.Success),
		StartedAtMs: o.StartedAt.UnixMilli(),
		Epoch:       view.epoch,
		Revision:    view.revision,
		Version:     new(view.version),
	}
	if view.request != nil {
		sentView := o.selectSentView(view)
		wireOutcome.Branch = &wire.BranchOutcome{ID: view.Branch, ViewVersion: sentView.roundVersion, IsRejected: o.Refused, DropBlock: o.DropBlock || sentView.DropBlock, IsComplete: o.Whole}
		if lastIndex := len(sentView.edits) - 1; lastIndex >= 0 && view.Degraded != nil {
			wireOutcome.Branch.EditsEnd = sentView.edits[lastIndex].index + 1
		}
		if sentView.Steering != nil && view.Degraded != nil {
			wireOutcome.Branch.EditsEnd = max(wireOutcome.Branch.EditsEnd, sentView.Steering.Through+1)
		}
		if route := view.request.Route; route != nil && (o.Refused || wireOutcome.Branch.DropBlock) && len(route.Model) <= wire.MaxModelBytes {
			wireOutcome.Branch.Model = route.Model
		}
	}
	numbers := []int64{wireOutcome.StartedAtMs}
	if o.Usage != nil {
		wireOutcome.Usage = new(*o.Usage)
		numbers = append(numbers, o.Usage.PromptTokens, o.Usage.CacheReadTokens, o.Usage.CacheWriteTokens, o.Usage.OutputTokens)
		if longWriteTokens := o.Usage.LongWriteTokens; longWriteTokens != nil {
			wireOutcome.Usage.LongWriteTokens, numbers = new(*longWriteTokens), append(numbers, *longWriteTokens)
		}
	}
	if o.ServerCleared != nil {
		wireOutcome.ServerCleared = new(*o.ServerCleared)
		numbers = append(numbers, o.ServerCleared.ToolUses, o.ServerCleared.InputTokens)
	}
	for _, number := range numbers {
		if number < 0 || number > wire.MaxSafeInteger {
			return nil, wire.Errorf(wire.CodeBadRequest, "validate outcome: the start time and the counts must be from 0 to %d, got %d", int64(wire.MaxSafeInteger), number)
		}
	}
	return wireOutcome, nil
}
