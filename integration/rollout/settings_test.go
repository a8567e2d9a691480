//go:build unix

package rollout

import (
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/tidwall/gjson"

	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/testenv"
	"github.com/secateur/secateur/kv"
)

func TestPoolSettings_DisableOneTenantUnderLoad(t *testing.T) {
	testFixture := newFixture(t, "deploy/roles.conf")
	testFixture.startWorker()
	testFixture.startWorker()
	_, firstProxyURL := testFixture.startProxy(testFixture.appendNATSFlags("gateway", "--mode", "cache-ttl")...)
	_, secondProxyURL := testFixture.startProxy(testFixture.appendNATSFlags("gateway")...)
	testFixture.setPoolSettings(`{mode: "cache-ttl", `+eagerSettings+`}`, "In effect on")

	agentNames := []string{"acme-1", "acme-2", "other-1", "other-2"}
	reasonsByAgent, turnCounts, roundCounts := make([][]string, len(agentNames)), make([]atomic.Int64, len(agentNames)), make([]atomic.Int64, len(agentNames))
	firstOffTimes := make([]time.Time, len(agentNames))
	var shouldStop atomic.Bool
	var loadGroup sync.WaitGroup
	stopLoad := func() { shouldStop.Store(true); loadGroup.Wait() }
	defer stopLoad()
	for i, name := range agentNames {
		loadGroup.Go(func() {
			for testAgent := (&agent{name: name}); !shouldStop.Load(); time.Sleep(40 * time.Millisecond) {
				actual := testAgent.sendTurn([]string{firstProxyURL, secondProxyURL}[turnCounts[i].Load()%2] + "/t/" + name[:len(name)-2])
				if reasonsByAgent[i] = append(reasonsByAgent[i], actual.reason); actual.reason == "pruned" {
					roundCounts[i].Add(1)
				} else if actual.reason == "off" && firstOffTimes[i].IsZero() {
					firstOffTimes[i] = time.Now()
				}
				turnCounts[i].Add(1)
			}
		})
	}
	for i := range agentNames {
		testenv.WaitUntil(t, "each agent has opened 2 rounds", func() bool { return roundCounts[i].Load() >= 2 })
	}
	startTime := time.Now()
	testFixture.setPoolSettings(`{mode: "cache-ttl", `+eagerSettings+`, tenants: {acme: {mode: "off"}}}`, `tenants.acme.mode: unset -> "off".*In effect on`)
	t.Logf("settings set returned after %d ms", time.Since(startTime).Milliseconds())
	var firstTurnAfterSet [4]int
	for i := range agentNames {
		firstTurnAfterSet[i] = int(turnCounts[i].Load()) + 1 // skip a request that may be in flight
	}
	for i := range agentNames {
		testenv.WaitUntil(t, "each agent has sent 6 more requests", func() bool { return int(turnCounts[i].Load()) >= firstTurnAfterSet[i]+6 })
	}
	stopLoad()

	for i, name := range agentNames {
		laterReasons := strings.Join(reasonsByAgent[i][firstTurnAfterSet[i]:], " ")
		if i >= 2 {
			check.Equal(t, name+" has rounds and is never off", strings.Contains(laterReasons, "pruned") && !strings.Contains(laterReasons, "off"), true)
			continue
		}
		check.Equal(t, name+": reasons other than off", strings.TrimSpace(strings.ReplaceAll(laterReasons, "off", "")), "")
		var previousMessages string
		turnIndex := 0
		for _, exchange := range testFixture.provider.Exchanges() {
			if exchange.Header.Get("X-Api-Key") != name {
				continue
			}
			sentMessages := gjson.GetBytes(exchange.RawBody, "messages").Raw
			if reasonsByAgent[i][turnIndex] == "off" && (!strings.HasPrefix(sentMessages, strings.TrimSuffix(previousMessages, "]")) || !strings.Contains(sentMessages, "trimmed")) {
				t.Errorf("%s: request %d changed the prefix or has no edits, expected the previous edits to remain", name, turnIndex)
			}
			previousMessages, turnIndex = sentMessages, turnIndex+1
		}
		check.Equal(t, "provider request count", turnIndex, len(reasonsByAgent[i]))
		t.Logf("%s: %d requests, %d rounds, off %d ms after set began, %d requests after it returned",
			name, turnIndex, roundCounts[i].Load(), firstOffTimes[i].Sub(startTime).Milliseconds(), turnIndex-firstTurnAfterSet[i])
	}

	sessionID := gjson.Get(testFixture.runCommand("support", 0, "acme/acme-1", "sessions", "--json"), "session").Str
	testFixture.runCommand("support", 0, "", "session", sessionID)
	testFixture.runCommand("support", 0, `settings version 2, by .* as admin\n  tenants.acme.mode`, "audit", "--no-follow")
	testFixture.runCommand("support", 0, `"acme"`, "settings", "get")
	for _, command := range [][]string{{"forget", sessionID}, {"restore", "--tenant", "acme"}, {"settings", "rollback"}, {"init"}} {
		testFixture.runCommand("support", 1, "Permissions Violation", command...)
	}
	check.Equal(t, "restored session count", strings.Count(testFixture.runCommand("admin", 0, "", "restore", "--tenant", "acme"), "Restored session acme/"), 2)
	testFixture.runCommand("admin", 1, "no session of the tenant", "forget", "--tenant", "acm")
	testFixture.runCommand("admin", 0, "", "forget", "--tenant", "acme")
	remainingSessions := testFixture.runCommand("admin", 0, "", "sessions")
	check.Equal(t, "remaining sessions of acme and other", []int{strings.Count(remainingSessions, "acme/"), strings.Count(remainingSessions, "other/")}, []int{0, 2})
}

func TestPoolSettings_AreVersionedAndValidated(t *testing.T) {
	testFixture := newFixture(t, "")
	testFixture.startWorker("--mode", "payback")
	testFixture.runCommand("", 1, "nothing to roll back", "settings", "rollback")
	testFixture.setPoolSettings(`{mode: "auto", hardClear: {placeholder: "$${GONE}"}}`, `Shadowed: mode is "auto" in the pool, and shadowed by "payback", from --config or --mode of worker`)
	firstVersion := testFixture.runCommand("", 0, "Version 1", "settings", "get")
	testFixture.setPoolSettings(firstVersion, "unchanged from version 1")
	testFixture.setPoolSettings("\ufeff{\r\n mode: 'off'\r\n}\r\n", "version 2")
	for content, errorPattern := range map[string]string{
		`{tenants: {acme: {mode: "of"}}}`:  `bad.json5: tenants.acme.mode is "of"`,
		`{tenants: {acme: {holdout: 10}}}`: `tenants.acme.holdout is 10`,
		`{tenants: {acme: {tenants: {}}}}`: `unknown key "tenants.acme.tenants"`,
		`{tenants: {"": {}}}`:              `a name in tenants is empty`,
		`{tenants: ["acme"]}`:              `tenants must be an object`,
		``:                                 `the file is empty`,
	} {
		testFixture.runCommand("", 1, errorPattern+".*nothing was changed", "settings", "set", testFixture.writeFile("bad.json5", content))
	}
	nc := check.Must(nats.Connect(testFixture.natsURL))
	defer nc.Close()
	check.NoError(t, check.Must(jetstream.New(nc)).DeleteKeyValue(t.Context(), kv.Bucket))
	testFixture.runCommand("", 0, "version 3, .*a rollback to version 1", "settings", "rollback")
	check.Equal(t, "after a rollback", testFixture.runCommand("", 0, "", "settings", "get"), firstVersion)
	testFixture.runCommand("", 0, "version 4, .*a rollback to no settings", "settings", "rollback")
	testFixture.runCommand("", 1, "nothing to roll back", "settings", "rollback")
	testFixture.runCommand("", 0, `version 5.*mode: unset -> "off"`, "settings", "rollback", "2")
	check.Equal(t, "versions", strings.Count(testFixture.runCommand("", 0, "", "settings", "history"), "settings version"), 5)
}

func TestSettings_ApplyWithV1RolesAndReloadOnSIGHUP(t *testing.T) {
	testFixture := newFixture(t, "testdata/roles-v1.conf")
	workerProcess := testFixture.startWorker("--config", testFixture.writeFile("worker.json5", `{mode: "off"}`))
	proxyProcess, baseURL := testFixture.startProxy(testFixture.appendNATSFlags("gateway", "--config", testFixture.writeFile("proxy.json5", `{`+eagerSettings+`}`))...)
	reloadConfig := func(process *testenv.Process, fileName, content, logPattern string) {
		testFixture.writeFile(fileName, content)
		process.Signal(syscall.SIGHUP)
		process.WaitForLog(logPattern)
	}
	tenantAgent := &agent{name: "a"}
	testFixture.waitForReason(tenantAgent, baseURL+"/t/acme", "off")
	reloadConfig(workerProcess, "worker.json5", `{mode: "cache-ttl"}`, "SIGHUP: reloaded")
	testFixture.waitForReason(tenantAgent, baseURL+"/t/acme", "pruned")
	reloadConfig(proxyProcess, "proxy.json5", `{`+eagerSettings+`, tenants: {acme: {mode: "off"}}}`, "SIGHUP: reloaded")
	reloadConfig(proxyProcess, "proxy.json5", `{mode: "fast"}`, "fast.*previous values remain in effect")
	check.Equal(t, "the tenant's reason", tenantAgent.sendTurn(baseURL+"/t/acme").reason, "off")

	defaultAgent := &agent{name: "b"}
	testFixture.waitForReason(defaultAgent, baseURL, "pruned")
	testFixture.setPoolSettings(`{mode: "off"}`, "Stored settings version 1.*Warning.*lacks a permission")
	testFixture.waitForReason(defaultAgent, baseURL, "off")
}

func TestPoolSettings_AreNotShadowedByProxyDefaultMode(t *testing.T) {
	testFixture := newFixture(t, "")
	proxyProcess, baseURL := testFixture.startProxy("--nats-listen", "127.0.0.1:0", "--data-dir", t.TempDir())
	testFixture.natsURL = proxyProcess.WaitForLog(`nats://[\d.:]+`)[0]
	testAgent := &agent{name: "a"}
	testFixture.waitForReason(testAgent, baseURL, "warm")
	output := testFixture.runCommand("", 0, "In effect on 1 worker", "settings", "set", testFixture.writeFile("pool.json5", `{mode: "payback", `+eagerSettings+`}`))
	check.Equal(t, "output reports a shadowed setting", strings.Contains(output, "Shadowed"), false)
	if reason := testAgent.sendTurn(baseURL).reason; reason == "pruned" || reason == "off" {
		t.Errorf("reason = %q, expected neither pruned nor off: mode payback does not prune a prompt this short", reason)
	}
	testFixture.setPoolSettings(`{`+eagerSettings+`, tenants: {new: {observe: true}}}`, `No request of the tenant "new"`)
	testFixture.waitForReason(testAgent, baseURL, "pruned")
	check.Equal(t, "reason for a new tenant", (&agent{name: "b"}).sendTurn(baseURL+"/t/new").reason, "observed")
}
