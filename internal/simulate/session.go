package simulate

import (
	"cmp"
	"context"
	"maps"
	"slices"

	"github.com/secateur/secateur/internal/agentlog"
	"github.com/secateur/secateur/internal/settings"
)

// Replay simulates the requests of recordedSession, which belong to one agent, under each policy.
func Replay(ctx context.Context, recordedSession *agentlog.Session, options *Options) (Session, error) {
	return replayExcluding(ctx, recordedSession, nil, options)
}

// replayExcluding is Replay, except that the requests in duplicateKeys only update the simulated state and are
// excluded from the totals.
func replayExcluding(ctx context.Context, recordedSession *agentlog.Session, duplicateKeys map[uint64]bool, options *Options) (Session, error) {
	prepared, err := newPreparedSession(recordedSession, duplicateKeys, options)
	if err != nil {
		return Session{}, err
	}
	session := Session{Name: recordedSession.Name, Source: recordedSession.Source, parentName: recordedSession.Parent}
	var totals Totals
	replayByPolicy := map[string]*replay{}
	for _, policy := range policies {
		policyReplay, err := policy.run(ctx, prepared, options)
		if err != nil {
			return Session{}, err
		}
		*policy.selectTotals(&totals), replayByPolicy[policy.Name] = policyReplay.costTotals, &replay{billedPrompts: policyReplay.billedPrompts, stubTotalsByTool: policyReplay.stubTotalsByTool}
	}
	isCompacted, cacheExpiryMs := false, int64(0)
	for i := range prepared.calls {
		request, billedIndex := &prepared.calls[i], len(session.requestTrace.deduplicationKeys)
		if isCompacted = isCompacted || request.FollowsCompaction; request.HasFailed {
			continue
		}
		isAfterPause := billedIndex > 0 && request.StartedAtMs > cacheExpiryMs
		session.requestTrace = requestTrace{append(session.requestTrace.deduplicationKeys, request.DeduplicationKey), request.StartedAtMs}
		if !request.isDuplicate {
			totals.countRequest(request, isAfterPause, replayByPolicy[BaselinePolicy.Name].billedPrompts[billedIndex].cost)
		}
		if options.IncludePoints {
			point := Point{TimestampMs: request.StartedAtMs, IsAfterPause: isAfterPause, IsCompacted: isCompacted, PromptByPolicy: map[string]Prompt{}}
			for name, policyReplay := range replayByPolicy {
				point.PromptByPolicy[name] = policyReplay.billedPrompts[billedIndex].Prompt
			}
			session.Points = append(session.Points, point)
		}
		session.LastCacheTTL, isCompacted, cacheExpiryMs = string(request.cacheTTL), false, request.StartedAtMs+request.ttlMs
	}
	session.Add(totals)
	session.Notes = prepared.notes
	for _, sessionModel := range prepared.models {
		if sessionModel.id != "" && !slices.Contains(session.Models, sessionModel.id) {
			session.Models = append(session.Models, sessionModel.id)
		}
		session.BindsThinking = session.BindsThinking || sessionModel.properties.BindsThinking
	}
	session.StubTotals = slices.SortedFunc(maps.Values(replayByPolicy[settings.ModePayback].stubTotalsByTool), func(a, b StubTotals) int {
		return cmp.Or(cmp.Compare(b.Tokens, a.Tokens), cmp.Compare(a.Tool, b.Tool))
	})
	return session, nil
}

func (t *Totals) countRequest(request *call, isAfterPause bool, baselineCost float64) {
	t.RequestCount++
	if isAfterPause {
		t.PauseCount++
	}
	if request.isAnthropic {
		t.ServerClearing.RequestCount++
	}
	if request.Usage.PromptTokens > 0 {
		t.RecordedUsage.RequestCount++
		t.RecordedUsage.Cost += request.computeRecordedCost(request.Usage)
		t.RecordedUsage.SimulatedCost += baselineCost
	}
}
