package pipeline_test

import (
	"strings"
	"testing"

	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/wire"
)

const (
	hourMs = 3_600_000
	yearMs = 365 * 24 * hourMs
)

func TestClock_FarFutureOutcomeTimeIsCorrected(t *testing.T) {
	for id, pauseCount := range map[string]int{"r1": 1, "never seen": 2} {
		session := newTestSession(t, buildSingleReadHistory()...)
		session.requestTemplate.ID = "r1"
		session.sendHistory()
		session.reportSuccess(wire.Outcome{ID: id, StartedAtMs: session.nowMs + yearMs})
		var answer wire.Answer
		var warnings []string
		for range pauseCount {
			session.nowMs += longPauseMs
			answer = session.sendHistory()
			warnings = append(warnings, answer.Warnings...)
		}
		session.assertAnswer(answer, wire.ReasonPruned, 2)
		if len(warnings) != 1 || !strings.Contains(warnings[0], "startedAt") {
			t.Errorf("%s: warnings = %q, expected one about startedAt", id, warnings)
		}
		session.checkReplay()
	}
	// A gateway's timestamps need only be consistent with each other, and a request with a much earlier timestamp does
	// not move the clock.
	session := newTestSession(t, buildSingleReadHistory()...)
	session.nowMs += yearMs
	session.sendHistory()
	session.reportSuccess(wire.Outcome{})
	session.nowMs -= yearMs
	session.sendHistory()
	session.nowMs += yearMs
	answer := session.sendHistory()
	session.assertAnswer(answer, wire.ReasonWarm)
	check.Equal(t, "warning count", len(answer.Warnings), 0)
}

func TestClock_ValidTimestampsKeepCacheWarm(t *testing.T) {
	for name, runScenario := range map[string]func(session *testSession){
		"a late start": func(session *testSession) {
			session.sendHistory()
			session.nowMs += 2 * hourMs
			session.reportSuccess(wire.Outcome{ID: "r1"})
		},
		"a request without a timestamp": func(session *testSession) {
			session.nowMs = 0
			session.sendHistory()
			session.nowMs = firstRequestMs + yearMs
			session.reportSuccess(wire.Outcome{ID: "r1"})
		},
		"a second gateway with a slow clock": func(session *testSession) {
			for _, offsetMs := range []int64{0, 0, -2 * hourMs, -2 * hourMs} {
				session.nowMs = firstRequestMs + offsetMs
				session.sendHistory()
				session.reportSuccess(wire.Outcome{ID: "r1"})
			}
			session.nowMs = firstRequestMs
		},
	} {
		session := newTestSession(t, buildSingleReadHistory()...)
		session.requestTemplate.ID = "r1"
		runScenario(session)
		check.Equal(t, name, session.sendHistory().Reason, wire.ReasonWarm)
	}
}

func TestClock_FarFutureRequestWithoutOutcomeIsCorrected(t *testing.T) {
	session := newTestSession(t, buildSingleReadHistory()[:5]...)
	session.requestTemplate.Format += wire.BranchOptInSuffix
	session.sendHistory()
	session.nowMs += yearMs
	session.sendHistory()
	session.nowMs, session.history = session.nowMs-yearMs, buildSingleReadHistory()
	check.Equal(t, "warning count", len(session.sendHistory().Warnings), 1)
	session.nowMs += longPauseMs
	session.assertAnswer(session.sendHistory(), wire.ReasonPruned, 2)
	session.checkReplay()
}
