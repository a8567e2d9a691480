package wire_test

import (
	"fmt"
	"testing"

	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/wire"
)

func findPreferredWorker(memberList wire.MemberList, token string) wire.Digest {
	return memberList.Workers[memberList.FindPreferredWorker(token, func(int) bool { return true })]
}

// The expected values are from docs/protocol.md and were computed with Python's hashlib.
func TestMemberList_MatchesProtocolDoc(t *testing.T) {
	memberList := wire.ParseMemberList("00000000000000b2 > 00000000000000a1")
	check.Equal(t, "names", memberList.Names, "00000000000000a1 00000000000000b2")
	check.Equal(t, "tag", memberList.Tag, "5a5d1bca8e45960f")
	check.Equal(t, "preferred worker", findPreferredWorker(memberList, "demo").String(), "00000000000000a1")
}

func TestFindPreferredWorker_NewWorkerMovesOnlyItsSessions(t *testing.T) {
	fourWorkers, fiveWorkers := wire.NewMemberList([]wire.Digest{1, 2, 3, 4}), wire.NewMemberList([]wire.Digest{1, 2, 3, 4, 5})
	sessionCountByWorker := map[wire.Digest]int{}
	for i := range 10_000 {
		previousWorker, currentWorker := findPreferredWorker(fourWorkers, fmt.Sprint("s", i)), findPreferredWorker(fiveWorkers, fmt.Sprint("s", i))
		if sessionCountByWorker[currentWorker]++; currentWorker != previousWorker && currentWorker != 5 {
			t.Fatalf("session %d moved from worker %d to %d, expected a move only to worker 5", i, previousWorker, currentWorker)
		}
	}
	for _, worker := range fiveWorkers.Workers {
		if sessionCount := sessionCountByWorker[worker]; sessionCount < 1850 || sessionCount > 2150 {
			t.Errorf("worker %d has %d of 10,000 sessions, expected 1,850 to 2,150", worker, sessionCount)
		}
	}
}
