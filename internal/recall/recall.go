// Package recall looks up a pruned tool result by handle or by query, and returns it in pages. Finder is the entry
// point.
package recall

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/secateur/secateur/internal/format"
	"github.com/secateur/secateur/internal/recallid"
	"github.com/secateur/secateur/internal/store"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/subjects"
)

// Finder serves recall requests.
type Finder struct {
	Store *store.Store
	// WithSession invokes callback with the session's latest state, which is valid only during the call.
	WithSession func(ctx context.Context, token subjects.Token, callback func(*store.Session)) error
}

// Recall returns a page whose text and file data fit into budgetBytes. Errors are *wire.Error.
func (f *Finder) Recall(ctx context.Context, request *wire.RecallRequest, budgetBytes int) (*wire.RecallReply, error) {
	request.Query = strings.TrimSpace(request.Query)
	if err := validateRequest(request); err != nil {
		return nil, wire.Errorf(wire.CodeBadRequest, "%v", err)
	}
	reply, findResult := &wire.RecallReply{Status: wire.RecallUnknown}, f.findByQuery
	if request.ID != "" {
		findResult = f.findByHandle
	}
	indexEntry, err := findResult(ctx, request, reply)
	if err != nil || indexEntry == nil {
		return reply, err
	}
	if !indexEntry.IsStored {
		reply.Status = wire.RecallNeverStored
		return reply, nil
	}
	bodies, err := f.Store.ReadBodiesAt(ctx, indexEntry.Token, indexEntry.Body)
	if err != nil {
		return nil, err
	}
	body, hasBody := bodies[indexEntry.Body.Digest]
	if !hasBody {
		return f.diagnoseMissingBody(ctx, indexEntry)
	}
	original, err := format.ExtractResult(body, indexEntry.Ordinal)
	if err != nil {
		return nil, wire.Errorf(wire.CodeDamaged, "extract result %d from the stored message: %v", indexEntry.Ordinal, err)
	}
	reply.Status = wire.RecallFound
	return reply, fillReply(reply, &original, request, budgetBytes)
}

// validateRequest checks the arguments of request. The error texts are returned to the model.
func validateRequest(request *wire.RecallRequest) error {
	switch {
	case request.ID == "" && request.Query == "":
		return errors.New("give the id in the result's placeholder, or its call's path or command as query")
	case len(request.Query) > wire.MaxQueryBytes:
		return fmt.Errorf("query has %d bytes; the limit is %d", len(request.Query), wire.MaxQueryBytes)
	case min(request.Offset, request.Match, request.File) < 0:
		return errors.New("offset, match and file must not be negative")
	case request.ID == "" && request.Secret == "":
		return errors.New("a query needs the secret of the caller's model requests, and none came with it; only an id can be recalled")
	case request.ID == "" && wire.HasUnexpandedVariable(request.Secret):
		return errors.New("the recall secret contains an unexpanded ${NAME}, which anyone could guess; until that variable is set, only an id can be recalled")
	}
	return nil
}

// findByHandle returns the index entry for request.ID, or nil with the reason in reply.Status.
func (f *Finder) findByHandle(ctx context.Context, request *wire.RecallRequest, reply *wire.RecallReply) (*store.ResultLocation, error) {
	indexEntry, err := f.Store.FindHandle(ctx, request.ID)
	if _, isValidHandle := recallid.ParseLocation(request.ID); indexEntry == nil && isValidHandle {
		reply.Status = wire.RecallExpired
	}
	if indexEntry == nil || request.Tenant != "" && request.Tenant != indexEntry.Tenant {
		return nil, err
	}
	return indexEntry, nil
}

// diagnoseMissingBody distinguishes a session that was just deleted (status expired) from a session that has lost a
// stored body (wire.CodeDamaged).
func (f *Finder) diagnoseMissingBody(ctx context.Context, indexEntry *store.ResultLocation) (*wire.RecallReply, error) {
	isLost := false
	err := f.WithSession(ctx, indexEntry.Token, func(session *store.Session) { isLost = session.HasStoredBody(indexEntry.Body.Digest) })
	if err == nil && isLost {
		err = wire.Errorf(wire.CodeDamaged, "the result was stored and is lost; repeat its call")
	}
	return &wire.RecallReply{Status: wire.RecallExpired}, err
}
