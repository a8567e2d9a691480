package dashboard

import (
	"context"
	"net/http"
	"slices"

	"github.com/secateur/secateur/internal/descriptor"
	"github.com/secateur/secateur/internal/ledger"
	"github.com/secateur/secateur/internal/rollup"
	"github.com/secateur/secateur/internal/store"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/pipeline"
	"github.com/secateur/secateur/subjects"
)

// errSessionNotFound is also returned for another tenant's session, so that a caller cannot confirm that its id exists.
var errSessionNotFound = &pageError{status: http.StatusNotFound, Title: "No such session", Advice: "Search the sessions for any part of its id."}

// sessionDetail holds the data of one session that the caller is authorized to see. Pages access stored sessions only
// through this type.
type sessionDetail struct {
	ID string
	// Sum is the session's aggregated ledger entry. It is nil for a session that predates the ledger.
	Sum   *ledger.Entry
	Total *rollup.Total
	// UnavailableReason explains why storedSession is nil. It is empty if storedSession was loaded.
	UnavailableReason string

	sessionLedger *rollup.Ledger
	storedSession *store.Session
	events        []wire.Event
	requests      []ledger.Entry
	// resultByID holds the results that are still in the history of a branch.
	resultByID map[string]pipeline.Result
}

// loadSessionDetail loads the session named by the query parameter "id". For a tenant's token, it omits the stored
// session and the audit events unless the ledger attributes every request of the session to that tenant.
func loadSessionDetail(ctx context.Context, request *pageRequest) (*sessionDetail, error) {
	detail := &sessionDetail{ID: request.query.Get("id")}
	token, err := subjects.Encode(detail.ID)
	detail.sessionLedger = request.visibleLedger.FilterByKey(rollup.KeyBySession, detail.ID)
	if err != nil || len(detail.sessionLedger.Sums) == 0 && !request.Caller.Operator {
		return nil, errSessionNotFound
	}
	if detail.Total = new(detail.sessionLedger.ComputeTotal()); len(detail.sessionLedger.Sums) > 0 {
		detail.Sum = detail.sessionLedger.ListSessions("")[0]
	}
	if err := detail.loadStoredData(ctx, request, token); err != nil {
		return nil, err
	}
	if detail.Sum == nil && detail.storedSession == nil && len(detail.events) == 0 && detail.UnavailableReason == sessionRemovedMessage {
		return nil, errSessionNotFound
	}
	// Gateways choose both the session id and the tenant, so only the ledger identifies the owner. The ledger is read
	// after the store, so that it includes every request whose data was loaded.
	if !request.Caller.Operator {
		allTenantsLedger, err := request.reader.Read(ctx, rollup.Filter{MatchSession: func(id string) bool { return id == detail.ID }})
		if err != nil {
			return nil, err
		}
		hasForeignEntry := slices.ContainsFunc(allTenantsLedger.Sums, func(entry *ledger.Entry) bool { return !request.Caller.CanAccess(entry.Tenant) })
		if allTenantsLedger.IsDamaged || hasForeignEntry {
			return &sessionDetail{ID: detail.ID, Sum: detail.Sum, Total: detail.Total, sessionLedger: detail.sessionLedger, requests: detail.requests,
				UnavailableReason: "The ledger does not attribute this session to your tenant alone, so only an operator can see its rounds."}, nil
		}
	}
	return detail, nil
}

const sessionRemovedMessage = "The pool no longer holds this session: it has expired, or was forgotten. Its totals remain, and its rounds remain until their audit events expire."

func (d *sessionDetail) loadStoredData(ctx context.Context, request *pageRequest, token subjects.Token) (err error) {
	switch storedSession, err := request.store.Load(ctx, token); {
	case store.HasCode(err, wire.CodeDamaged), store.HasCode(err, wire.CodeUpgrade):
		d.UnavailableReason = "This session cannot be read: " + err.Error()
	case err != nil:
		return err
	case storedSession.Number == 0:
		d.UnavailableReason = sessionRemovedMessage
	default:
		d.storedSession, d.resultByID = storedSession, map[string]pipeline.Result{}
		for _, branch := range storedSession.State.Summarize().Branches {
			for result := range storedSession.State.ListResults(branch.ID) {
				d.resultByID[descriptor.FormatResultID(result.MessageDigest, result.Ordinal)] = result
			}
		}
	}
	if d.events, err = request.store.ReadEvents(ctx, token); err != nil {
		return err
	}
	d.requests, err = request.reader.ReadRequests(ctx, d.ID, request.Caller.Tenant)
	return err
}

// IsObserved reports whether the session is in the observed group, whose rounds are computed but not applied.
func (d *sessionDetail) IsObserved() bool {
	return d.Sum != nil && d.Sum.Group == ledger.GroupObserved
}

// selectCosts returns the cost of a request with and without pruning. For an observed request, prunedCost is a
// prediction.
func selectCosts(entry *ledger.Entry) (prunedCost, baselineCost float64) {
	if entry.Group == ledger.GroupObserved {
		return entry.PredictedCost, entry.Cost
	}
	return entry.Cost, entry.BaselineCost
}
