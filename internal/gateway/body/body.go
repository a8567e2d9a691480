package body

import (
	"slices"

	"github.com/zeebo/xxh3"

	"github.com/secateur/secateur/internal/format"
	"github.com/secateur/secateur/internal/jsonspan"
	"github.com/secateur/secateur/internal/wire"
)

// Body is a model request whose text is valid JSON.
type Body struct {
	format.Request

	text               []byte
	closingBraceOffset int
	// offsets and hashes are indexed like Messages.
	offsets []int
	hashes  []uint64
	seed    uint64
	// breakpointsByIndex holds the cache breakpoints that ExtractHistory removed, by message index.
	breakpointsByIndex map[int][]format.Breakpoint
}

// ExtractHistory returns the messages without their cache breakpoints, which clients move with every request, so that
// the pool sees an append-only history. ReplaceMessage reinserts the breakpoints. The hash of a message is the same in
// all bodies from one Scanner.
func (b *Body) ExtractHistory() (history [][]byte, hashes []uint64) {
	history = b.Messages
	for i, traits := range b.Traits {
		if !traits.HasBreakpoint() {
			continue
		}
		if b.breakpointsByIndex == nil {
			b.breakpointsByIndex = map[int][]format.Breakpoint{}
		}
		if &history[0] == &b.Messages[0] {
			history = slices.Clone(history)
		}
		history[i], b.breakpointsByIndex[i] = format.ExtractBreakpoints(history[i])
		b.hashes[i] = xxh3.HashSeed(history[i], b.seed)
	}
	return history, b.hashes
}

// ParseCallerEdits returns the edit types in the request's context_management, or nil if that member is absent.
func (b *Body) ParseCallerEdits() *wire.CallerEdits {
	management := b.Member(contextManagementKey)
	if management.Kind() == jsonspan.Absent {
		return nil
	}
	edits := new(wire.CallerEdits)
	for edit := range management.Get("edits").Elements() {
		edits.Types = append(edits.Types, edit.Get("type").Text())
	}
	return edits
}
