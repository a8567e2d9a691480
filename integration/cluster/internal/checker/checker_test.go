package checker

import (
	"testing"
	"time"

	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/wire"
)

func newUnixTime(unixSeconds int64) time.Time { return time.Unix(unixSeconds, 0) }

// newValidRun returns a run without violations: a first request, a round on a cold cache, and two requests on a warm
// cache, of which the last is degraded.
func newValidRun() (*Run, *Session) {
	history, edits := []wire.Digest{1, 2, 3, 4, 5}, Edits{{1, 9}}
	session := &Session{
		ID: "s", LogStream: "log", Rounds: []Round{{Number: 1, StoredAt: newUnixTime(70)}}, Events: []Event{{Round: 1}},
		LiveViews: []Edits{edits}, ReplayedViews: []Edits{edits},
	}
	for i, call := range []*Call{
		{StartTime: newUnixTime(1), Reason: wire.ReasonNoClock}, {StartTime: newUnixTime(70), Reason: wire.ReasonPruned, Edits: edits},
		{StartTime: newUnixTime(80), Reason: wire.ReasonWarm, Edits: edits}, {StartTime: newUnixTime(90), Reason: "degraded", Edits: edits},
	} {
		call.History, call.EndTime, call.AttemptCount, call.IsAccepted = history[:2+i], call.StartTime.Add(time.Second), 1, true
		call.BilledUsage = Usage{RequestCount: 1, CostUSD: 0.5, PromptTokens: int64(i)}
		session.LedgerEntries = append(session.LedgerEntries, LedgerEntry{call.StartTime, call.BilledUsage})
		session.LedgerTotal.add(call.BilledUsage)
		if session.Calls = append(session.Calls, call); !call.IsDegraded() {
			session.Commits = append(session.Commits, Commit{RequestedAt: call.StartTime, StoredAt: call.StartTime, Reason: call.Reason, HistoryDigest: CombineDigests(call.History), EditedIndexes: call.Edits.listIndexes()})
		}
	}
	return &Run{CacheTTL: time.Minute, Sessions: []*Session{session}}, session
}

func TestCheck_ReportsViolationOfEachRule(t *testing.T) {
	rollbackEvent := Event{Round: 1, IsRollback: true}
	dropCommits := func(run *Run, session *Session, reports ...LossReport) {
		session.Commits, run.DataFaults, run.LossReports = session.Commits[:2], []DataFault{{"log", newUnixTime(85)}, {"log", newUnixTime(200)}}, reports
	}
	for name, testCase := range map[string]struct {
		mutateRun    func(*Run, *Session)
		expectedRule Rule
	}{
		"valid run":                {func(*Run, *Session) {}, ""},
		"failed request":           {func(_ *Run, session *Session) { session.Calls[3].Failure = "400" }, RuleNoFailures},
		"fallback without edits":   {func(_ *Run, session *Session) { session.Calls[3].Edits = nil }, RuleStablePrefix},
		"another proxy's fallback": {func(_ *Run, session *Session) { session.Calls[3].Edits, session.Calls[3].ProxyPID = nil, 2 }, ""},
		"different edit digest": {func(_ *Run, session *Session) {
			session.Calls[2].Edits, session.Calls[3].Edits = Edits{{1, 8}}, Edits{{1, 8}}
		}, RuleStablePrefix},
		"round on a warm cache":     {func(run *Run, _ *Session) { run.CacheTTL = time.Hour }, RuleWarmCache},
		"response without a record": {func(_ *Run, session *Session) { session.Commits = session.Commits[:2] }, RuleNoDataLoss},
		"gap in a log after a disk fault": {func(run *Run, session *Session) {
			session.Commits, run.DataFaults = session.Commits[1:], []DataFault{{"log", newUnixTime(85)}}
		}, RuleNoDataLoss},
		"loss report without a fault": {func(run *Run, _ *Session) {
			run.LossReports = []LossReport{{Kind: "file", Stream: "log", ReportedAt: newUnixTime(5)}}
		}, RuleNoDataLoss},
		"unreported loss": {func(run *Run, session *Session) { dropCommits(run, session) }, RuleLossReported},
		"loss reported by session": {func(run *Run, session *Session) {
			dropCommits(run, session, LossReport{Kind: "records", SessionID: "s", Stream: "log", ReportedAt: newUnixTime(300)})
		}, ""},
		"loss reported by stream": {func(run *Run, session *Session) {
			dropCommits(run, session, LossReport{Kind: "file", Stream: "log", ReportedAt: newUnixTime(90)})
		}, ""},
		"report of a later fault": {func(run *Run, session *Session) {
			dropCommits(run, session, LossReport{Kind: "file", Stream: "log", ReportedAt: newUnixTime(201)})
		}, RuleLossReported},
		"report of another session": {func(run *Run, session *Session) {
			dropCommits(run, session, LossReport{Kind: "records", SessionID: "t", Stream: "log", ReportedAt: newUnixTime(90)})
		}, RuleLossReported},
		"unreported missing body":      {func(_ *Run, session *Session) { session.MissingBodyCount = 1 }, RuleLossReported},
		"unreported missing bucket":    {func(run *Run, _ *Session) { run.DataFaults = []DataFault{{BucketStream, newUnixTime(5)}} }, RuleLossReported},
		"no event":                     {func(_ *Run, session *Session) { session.Events = nil }, RuleOneEventPerRound},
		"two events":                   {func(_ *Run, session *Session) { session.Events = append(session.Events, Event{Round: 1, Branch: 1}) }, RuleOneEventPerRound},
		"two rollbacks":                {func(_ *Run, session *Session) { session.Events = append(session.Events, rollbackEvent, rollbackEvent) }, RuleOneEventPerRound},
		"event without a round":        {func(_ *Run, session *Session) { session.Events = append(session.Events, Event{Round: 7}) }, RuleOneEventPerRound},
		"log with other edits":         {func(_ *Run, session *Session) { session.Commits[1].EditedIndexes = nil }, RuleReplay},
		"different edits after replay": {func(_ *Run, session *Session) { session.ReplayedViews = []Edits{{{1, 8}}} }, RuleReplay},
		"forked log":                   {func(_ *Run, session *Session) { session.ReplayError = "record 2 follows record 2" }, RuleReplay},
		"event of a server-side clearing": {func(_ *Run, session *Session) {
			session.Calls[3].Capabilities, session.ClearingTimes = []string{CountServerClearing}, []time.Time{newUnixTime(90)}
		}, ""},
		"duplicate clearing event": {func(_ *Run, session *Session) {
			session.Calls[3].Capabilities, session.ClearingTimes = []string{CountServerClearing}, []time.Time{newUnixTime(90), newUnixTime(90)}
		}, RuleOneEventPerRound},
		"event without server-side clearing": {func(_ *Run, session *Session) { session.ClearingTimes = []time.Time{newUnixTime(90)} }, RuleOneEventPerRound},
		"warm round of auto":                 {func(run *Run, session *Session) { run.CacheTTL, session.IsAuto = time.Hour, true }, ""},
		"duplicate entry": {func(_ *Run, session *Session) {
			session.LedgerEntries[1] = session.LedgerEntries[0]
			session.LedgerTotal.PromptTokens--
		}, RuleLedger},
		"entry of no request":     {func(_ *Run, session *Session) { session.LedgerEntries[1].RequestedAt = newUnixTime(50) }, RuleLedger},
		"entry with other tokens": {func(_ *Run, session *Session) { session.Calls[1].BilledUsage.ReadTokens++ }, RuleLedger},
		"entry with another cost": {func(_ *Run, session *Session) { session.Calls[1].BilledUsage.CostUSD += 0.001 }, RuleLedger},
		"total below its entries": {func(_ *Run, session *Session) { session.LedgerTotal.RequestCount-- }, RuleLedger},
		"total above the billed usage": {func(run *Run, session *Session) {
			run.DataFaults = []DataFault{{"log", newUnixTime(200)}}
			session.LedgerTotal.RequestCount++
		}, RuleLedger},
		"disabled capability": {func(_ *Run, session *Session) {
			session.Commits[2].DisabledCapabilities = []wire.DisabledCapability{{Capability: wire.CapabilityBreakpoints}}
		}, RuleCapabilities},
		"torn write after a kill": {func(run *Run, _ *Session) {
			run.KillTimes, run.LossReports = []time.Time{newUnixTime(4)}, []LossReport{{Kind: "file", Stream: "log", ReportedAt: newUnixTime(5)}}
		}, ""},
		"torn write long after a kill": {func(run *Run, _ *Session) {
			run.KillTimes, run.LossReports = []time.Time{newUnixTime(4)}, []LossReport{{Kind: "file", Stream: "log", ReportedAt: newUnixTime(50)}}
		}, RuleNoDataLoss},
		"another reason": {func(_ *Run, session *Session) { session.Calls[2].Reason = wire.ReasonBelowMinimum }, RuleReplay},
		"reason of a prompt that stays too long": {func(_ *Run, session *Session) {
			session.Calls[2].Reason, session.Calls[2].Kind, session.Calls[2].IsAccepted = wire.ReasonBelowMinimum, "too long", false
		}, ""},
		"wrong snapshot": {func(run *Run, _ *Session) { run.ReplayProblems = []ReplayProblem{{"s", "wrong"}} }, RuleReplay},
	} {
		run, session := newValidRun()
		testCase.mutateRun(run, session)
		if _, violations := run.Check(); len(violations) != min(1, len(testCase.expectedRule)) || len(violations) == 1 && violations[0].Rule != testCase.expectedRule {
			t.Errorf("%s: Check() violations = %v, expected rule %q", name, violations, testCase.expectedRule)
		}
	}
}

func TestFigures_OutageLastsUntilNextPoolResponse(t *testing.T) {
	run, session := newValidRun()
	session.Calls = append(session.Calls, &Call{StartTime: newUnixTime(93), EndTime: newUnixTime(94)})
	figures, _ := run.Check()
	check.Equal(t, "the longest outage", figures.LongestOutage, 4*time.Second)
	check.Equal(t, "degraded requests", figures.Counts[CountDegraded], 1)
}

func TestCheckPrefix_RejectedEditsRecurOnlyAfterProxyDisconnect(t *testing.T) {
	for disconnectedPID, expectedCount := range map[int]int{1: 0, 2: 1} {
		history := []wire.Digest{1, 2, 3, 4}
		session := &Session{Calls: []*Call{
			{StartTime: newUnixTime(1), EndTime: newUnixTime(1), History: history[:3], ProxyPID: 1, AttemptCount: 2, IsAccepted: true},
			{StartTime: newUnixTime(3), EndTime: newUnixTime(3), History: history, ProxyPID: 2, AttemptCount: 1, IsAccepted: true, Edits: Edits{{1, 9}}},
		}}
		otherSession := &Session{Calls: []*Call{{StartTime: newUnixTime(2), EndTime: newUnixTime(2), ProxyPID: disconnectedPID, Reason: "degraded"}}}
		evaluator := newRunChecker(&Run{Sessions: []*Session{session, otherSession}}, session)
		evaluator.checkCalls()
		check.Equal(t, "violations", len(evaluator.violations), expectedCount)
	}
}

func TestCheckPrefix_OldRetryInheritsOnlyLaterRound(t *testing.T) {
	history, originalEdit, laterEdit := []wire.Digest{1, 2, 3, 4}, Edit{0, 7}, Edit{1, 9}
	for name, testCase := range map[string]struct {
		edits         Edits
		ttl           time.Duration
		expectedCount int
	}{
		"the later round":       {Edits{originalEdit, laterEdit}, time.Minute, 0},
		"on a warm cache":       {Edits{originalEdit, laterEdit}, time.Hour, 1},
		"different edit digest": {Edits{originalEdit, {1, 8}}, time.Minute, 1},
		"missing edit":          {Edits{laterEdit}, time.Minute, 1},
	} {
		calls := []*Call{
			{StartTime: newUnixTime(1), History: history[:3], Edits: Edits{originalEdit}},
			{StartTime: newUnixTime(70), History: history, Edits: Edits{originalEdit, laterEdit}, ConversationID: 1, Reason: wire.ReasonPruned},
			{StartTime: newUnixTime(80), History: history[:3], Edits: testCase.edits, ConversationID: 2},
		}
		for _, call := range calls {
			call.EndTime, call.AttemptCount, call.IsAccepted = call.StartTime, 1, true
		}
		check.Equal(t, name, len(CheckCalls(&Session{Calls: calls}, testCase.ttl)), testCase.expectedCount)
	}
}
