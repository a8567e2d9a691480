package integration

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/secateur/secateur/client"
	"github.com/secateur/secateur/internal/bootstrap"
	"github.com/secateur/secateur/internal/testkit/testenv"
	"github.com/secateur/secateur/internal/testkit/testpool"
	"github.com/secateur/secateur/internal/wire"
)

// commitRounds commits one round in each of the sessions s<startIndex> to s<endIndex-1>, and returns the session IDs.
func commitRounds(t *testing.T, nc *nats.Conn, startIndex, endIndex int) (sessionIDs []string) {
	t.Helper()
	for i := startIndex; i < endIndex; i++ {
		sessionIDs = append(sessionIDs, fmt.Sprint("s", i))
		pruneNewSession(t, nc, sessionIDs[i-startIndex], client.FormatOpenClaw, buildPrunableHistory(5000))
	}
	return sessionIDs
}

func parseAuditSessionIDs(t *testing.T, output string) (sessionIDs []string) {
	t.Helper()
	for _, event := range testenv.DecodeJSONLines[wire.Event](t, output) {
		sessionIDs = append(sessionIDs, event.Session)
	}
	return sessionIDs
}

func waitForLines(t *testing.T, process *testenv.Process, lineCount int) {
	t.Helper()
	testenv.WaitUntil(t, fmt.Sprint(lineCount, " lines are printed"), func() bool { return strings.Count(process.Stdout(), "\n") >= lineCount })
}

func TestAudit_FiltersAcrossAllShards(t *testing.T) {
	pool := testpool.Start(t, bootstrap.Options{Shards: 3})
	nc, urlFlag := pool.Connect(), "--nats-url="+pool.URL()
	earlyIDs := commitRounds(t, nc, 0, 6)
	cutoffTime := time.Now().Format(time.RFC3339Nano)
	follower := testenv.Start(t, "secateur", "audit", urlFlag, "--json")
	follower.WaitForLog("following")
	lateIDs := commitRounds(t, nc, 6, 12)

	waitForLines(t, follower, len(lateIDs))
	exitCode, followedIDs := follower.Stop(), parseAuditSessionIDs(t, follower.Stdout())
	if exitCode != 0 || !slices.Equal(slices.Sorted(slices.Values(followedIDs)), slices.Sorted(slices.Values(lateIDs))) {
		t.Errorf("audit in follow mode: exit code = %d, sessions = %v; expected 0 and %v", exitCode, followedIDs, lateIDs)
	}
	for _, testCase := range []struct {
		flags       string
		expectedIDs []string
	}{
		{"--no-follow", slices.Concat(earlyIDs, lateIDs)},
		{"--no-follow --session s7", []string{"s7"}},
		{"--no-follow --session none", nil},
		{"--no-follow --since " + cutoffTime, lateIDs},
		{"--until " + cutoffTime, earlyIDs},
		{"--durable d --until " + cutoffTime, earlyIDs},
		{"--durable d --no-follow", lateIDs},
	} {
		actualIDs := parseAuditSessionIDs(t, testenv.RunSecateur(t, append([]string{"audit", urlFlag, "--json"}, strings.Fields(testCase.flags)...)...))
		if !slices.Equal(actualIDs, testCase.expectedIDs) {
			t.Errorf("audit %s: sessions = %v, expected %v", testCase.flags, actualIDs, testCase.expectedIDs)
		}
	}
	expectSecateurFailure(t, 1, "another --session", "audit", urlFlag, "--durable=d", "--session=s1")
}

func TestAudit_DurablePrintsEachEventOnce(t *testing.T) {
	pool := testpool.Start(t, bootstrap.Options{Shards: 3})
	nc, args := pool.Connect(), []string{"audit", "--nats-url", pool.URL(), "--json", "--durable", "archive"}
	expectedIDs := commitRounds(t, nc, 0, 120)

	// The first run is stopped while reading the backlog, and the second run while following new events.
	firstRun := testenv.Start(t, "secateur", args...)
	waitForLines(t, firstRun, 1)
	firstRun.Stop()
	secondRun := testenv.Start(t, "secateur", args...)
	expectedIDs = append(expectedIDs, commitRounds(t, nc, 120, 140)...)
	waitForLines(t, secondRun, 130-strings.Count(firstRun.Stdout(), "\n"))
	secondRun.Stop()
	expectedIDs = append(expectedIDs, commitRounds(t, nc, 140, 150)...)
	args = append(args, "--no-follow")
	runOutputs := []string{firstRun.Stdout(), secondRun.Stdout(), testenv.RunSecateur(t, args...), testenv.RunSecateur(t, args...)}

	actualIDs := parseAuditSessionIDs(t, strings.Join(runOutputs, ""))
	if !slices.Equal(slices.Sorted(slices.Values(actualIDs)), slices.Sorted(slices.Values(expectedIDs))) || runOutputs[3] != "" {
		t.Errorf("printed %d events, expected %d, each once and none in the last run: %v", len(actualIDs), len(expectedIDs), actualIDs)
	}
	t.Logf("the runs printed %d, %d and %d events", strings.Count(runOutputs[0], "\n"), strings.Count(runOutputs[1], "\n"), strings.Count(runOutputs[2], "\n"))
}

func TestAudit_MissesNoEventAcrossServerRestart(t *testing.T) {
	t.Parallel()
	dataDir := t.TempDir()
	worker, url := testenv.StartWorker(t, "--listen=127.0.0.1:0", "--data-dir", dataDir)
	connectAndCommitRounds := func(startIndex, endIndex int) []string {
		nc, err := nats.Connect(url)
		if err != nil {
			t.Fatal(err)
		}
		defer nc.Close()
		return commitRounds(t, nc, startIndex, endIndex)
	}
	expectedIDs := connectAndCommitRounds(0, 2)
	var auditors []*testenv.Process
	for _, flag := range []string{"--from-start", "--durable=d"} {
		auditors = append(auditors, testenv.Start(t, "secateur", "audit", "--nats-url", url, "--json", flag))
		waitForLines(t, auditors[len(auditors)-1], len(expectedIDs))
	}
	worker.Kill()
	testenv.StartWorker(t, "--listen", strings.TrimPrefix(url, "nats://"), "--data-dir", dataDir)
	expectedIDs = append(expectedIDs, connectAndCommitRounds(2, 5)...)
	for i, auditor := range auditors {
		waitForLines(t, auditor, len(expectedIDs))
		if exitCode, actualIDs := auditor.Stop(), parseAuditSessionIDs(t, auditor.Stdout()); exitCode != 0 || !slices.Equal(actualIDs, expectedIDs) {
			t.Errorf("auditor %d: exit code = %d, sessions = %v; expected 0 and %v", i, exitCode, actualIDs, expectedIDs)
		}
	}
}

func TestAudit_NeedsNoPermissionToReadRecords(t *testing.T) {
	configPath := filepath.Join(t.TempDir(), "nats.conf")
	configText := `
no_auth_user: pool
authorization { users: [
  {user: pool, password: p}
  {user: auditor, password: p, permissions: {subscribe: "_INBOX_auditor.>", publish: [
    "$JS.API.STREAM.INFO.SECATEUR_LOG_0"
    "$JS.API.CONSUMER.CREATE.SECATEUR_LOG_0.*.secateur.0.audit.*"
    "$JS.API.CONSUMER.INFO.SECATEUR_LOG_0.*"
    "$JS.API.CONSUMER.MSG.NEXT.SECATEUR_LOG_0.*"
    "$JS.ACK.>"
  ]}}
]}`
	if err := os.WriteFile(configPath, []byte(configText), 0o600); err != nil {
		t.Fatal(err)
	}
	pool := testpool.Start(t, bootstrap.Options{NATSConfig: configPath, Listen: "127.0.0.1:0"})
	expectedIDs := commitRounds(t, pool.Connect(), 0, 1)
	buildAuditorArgs := func(command string) []string {
		return append(strings.Fields(command), "--nats-url", pool.URL(), "--nats-user=auditor", "--nats-password=p", "--nats-inbox-prefix=_INBOX_auditor")
	}
	for _, flag := range []string{"--from-start", "--session=s0", "--durable=d"} {
		if actualIDs := parseAuditSessionIDs(t, testenv.RunSecateur(t, buildAuditorArgs("audit --json --no-follow "+flag)...)); !slices.Equal(actualIDs, expectedIDs) {
			t.Errorf("audit %s: sessions = %v, expected %v", flag, actualIDs, expectedIDs)
		}
	}
	expectSecateurFailure(t, 1, "a user with permission to run export", buildAuditorArgs("export s0")...)
}
