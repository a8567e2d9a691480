//go:build unix

package cluster

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/rs/zerolog"

	"github.com/secateur/secateur/client"
	"github.com/secateur/secateur/internal/natsutil"
	"github.com/secateur/secateur/internal/store"
	"github.com/secateur/secateur/internal/synthetic"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/testenv"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/kv"
	"github.com/secateur/secateur/subjects"
)

// longDeadlineOptions is for tests in which the pool must respond regardless of the machine's load.
var longDeadlineOptions = client.Options{Deadline: 10 * time.Second}

// TestShippedCluster_EnforcesRolesAndSurvivesRestarts shares one cluster among its subtests, each of which leaves the cluster healthy.
func TestShippedCluster_EnforcesRolesAndSurvivesRestarts(t *testing.T) {
	sharedCluster := startCluster(t)
	for _, subtest := range []struct {
		name string
		run  func(*testing.T, *cluster)
	}{
		{"only the admin provisions", testProvisioning},
		{"a login needs TLS and a password", testLogin},
		{"each role can run its operations", testRoleOperations},
		{"each role is denied other roles' commands", testDeniedCommands},
		{"each role is denied other roles' subjects", testDeniedSubjects},
		{"a reply subject in a stream stores nothing", testReplySubject},
		{"a rolling restart fails no request", testRollingRestart},
	} {
		natsCluster := *sharedCluster
		t.Run(subtest.name, func(t *testing.T) {
			natsCluster.t = t
			subtest.run(t, &natsCluster)
		})
		sharedCluster.provisionStreams() // Provisioning here lets each subtest also run alone.
	}
}

func (c *cluster) expectFailure(role, expectedError, program string, args ...string) {
	c.t.Helper()
	child := c.startProgram(role, c.url, program, args...)
	if exitCode := child.Wait(); exitCode != 1 || !strings.Contains(child.Stderr(), expectedError) || child.Stdout() != "" {
		c.t.Errorf("%s %v as %s: exit code = %d, expected 1 with %q:\n%s%s", program, args, role, exitCode, expectedError, child.Stdout(), child.Stderr())
	}
}

func testProvisioning(_ *testing.T, natsCluster *cluster) {
	natsCluster.expectFailure("worker", "run `secateur init`", "worker")
	natsCluster.provisionStreams()
	natsCluster.expectFailure("worker", "shard count is 3", "worker", "--shards", "2")
}

func testLogin(t *testing.T, natsCluster *cluster) {
	for expectedError, options := range map[string]natsutil.Options{
		"Authorization Violation": {URL: natsCluster.url, CA: natsCluster.tlsFiles.caPath, User: "admin", Password: natsCluster.passwordByRole["gateway"]},
		"certificate":             {URL: strings.ReplaceAll(natsCluster.url, "tls:", "nats:"), User: "admin", Password: natsCluster.passwordByRole["admin"]},
	} {
		if _, err := options.Connect(t.Context(), "unauthorized", zerolog.Nop()); err == nil || !strings.Contains(err.Error(), expectedError) {
			t.Errorf("Connect() error = %v, expected %q", err, expectedError)
		}
	}
	child := startProcess(t, buildNATSServer(t), natsCluster.nodes[0].env[:len(natsCluster.nodes[0].env)-1], "-t", "-c", filepath.Join(testenv.ModuleRoot(), "deploy", "cluster.conf"))
	if child.Wait() == 0 || !strings.Contains(child.Stderr(), "NATS_ADMIN_PASSWORD") {
		t.Errorf("nats-server -t without NATS_ADMIN_PASSWORD: stderr = %s, expected a failure that names the variable", child.Stderr())
	}
}

func testRoleOperations(t *testing.T, natsCluster *cluster) {
	ctx, firstWorker := t.Context(), natsCluster.startWorker(natsCluster.url)
	nc := natsCluster.connect("gateway", natsCluster.url)
	gateway, generator := client.New(nc, longDeadlineOptions), synthetic.New(1)
	history := append([][]byte{generator.GenerateUserMessage(80)}, generator.GenerateToolCall(1500<<10)...) // 1,500 KiB requires fragments and a blob.
	history = append(history, generator.GenerateAssistantMessage(80), generator.GenerateAssistantMessage(80), generator.GenerateAssistantMessage(80))
	request := smallWindowRequest
	request.Session, request.Messages = "jobs", history
	var view *client.View
	for _, request.At = range []time.Time{time.UnixMilli(synthetic.StartTimeMs), time.UnixMilli(synthetic.StartTimeMs).Add(time.Hour)} {
		retryUntilSuccess(t, "reach the worker", func() error {
			view = gateway.Project(ctx, request)
			return view.Degraded
		})
		check.NoError(t, gateway.Report(ctx, view, client.Outcome{Success: true}))
	}
	if view.Reason != client.ReasonPruned {
		t.Fatalf("view.Reason = %s, expected pruned", view.Reason)
	}
	check.NoError(t, gateway.Reset(ctx, "another"))
	if playOutput := natsCluster.runUntilSuccess("gateway", "secateur", "play", "--json"); !strings.Contains(playOutput, `"results"`) {
		t.Errorf("secateur play output = %s, expected an audit event", playOutput)
	}
	firstWorker.Kill()

	var event wire.Event
	check.NoError(t, wire.JSON.Unmarshal([]byte(natsCluster.runUntilSuccess("auditor", "secateur", "audit", "--session", "jobs", "--no-follow", "--json")), &event))
	for runIndex, expectsEvent := range []bool{true, false} {
		if auditOutput := natsCluster.runUntilSuccess("auditor", "secateur", "audit", "--durable", "archive", "--no-follow", "--json"); strings.Contains(auditOutput, view.RequestID) != expectsEvent {
			t.Errorf("durable audit run %d: output = %s, expected to contain the request ID: %t", runIndex, auditOutput, expectsEvent)
		}
	}

	if natsCluster.runUntilSuccess("admin", "secateur", "recall", "jobs", event.Results[0].ID) != string(history[2]) {
		t.Error("secateur recall output differs from the original tool result")
	}
	if natsCluster.runUntilSuccess("admin", "secateur", "export", "jobs") != string(bytes.Join(history, []byte("\n")))+"\n" {
		t.Error("secateur export output differs from the history")
	}
	if sessionsOutput := natsCluster.runUntilSuccess("admin", "secateur", "sessions"); !strings.Contains(sessionsOutput, "jobs") {
		t.Errorf("secateur sessions output = %s, expected the session jobs", sessionsOutput)
	}
	natsCluster.runUntilSuccess("admin", "replayer")
	natsCluster.runUntilSuccess("admin", "secateur", "forget", "jobs")
	for subject := range natsCluster.countMessagesBySubject() {
		if strings.Contains(subject, ".jobs") && !strings.Contains(subject, ".audit.") {
			t.Errorf("subject %s is still stored after secateur forget", subject)
		}
	}

	natsCluster.runUntilSuccess("admin", "secateur", "init", "--pool-retention", "1s")
	secondWorker := natsCluster.startWorker(natsCluster.url, "--retention", "1s")
	secondWorker.WaitForLog("expired idle sessions")
	if logText := firstWorker.Stderr() + secondWorker.Stderr(); strings.Contains(logText, "Permissions Violation") {
		t.Errorf("worker log contains a permissions violation:\n%s", logText)
	}
}

// countMessagesBySubject counts the stored messages of all streams by subject.
func (c *cluster) countMessagesBySubject() map[string]uint64 {
	js, countBySubject := c.connectJetStream(), map[string]uint64{}
	streamNames := []string{store.FragmentStream, "KV_" + kv.Bucket}
	for shard := range shardCount {
		streamNames = append(streamNames, store.FormatLogStreamName(shard), store.FormatBlobStreamName(shard))
	}
	for _, name := range streamNames {
		stream, err := js.Stream(c.t.Context(), name)
		check.NoError(c.t, err)
		info, err := stream.Info(c.t.Context(), jetstream.WithSubjectFilter(">"))
		check.NoError(c.t, err)
		for subject, count := range info.State.Subjects {
			countBySubject[subject] += count
		}
	}
	return countBySubject
}

func testDeniedCommands(_ *testing.T, natsCluster *cluster) {
	for command, deniedRoles := range map[string][]string{
		"worker":                          {"gateway", "auditor", "admin"},
		"replayer --session any":          {"gateway", "auditor"},
		"secateur init":                   {"gateway", "auditor", "worker"},
		"secateur export any":             {"gateway", "auditor"},
		"secateur restore any":            {"gateway", "auditor"},
		"secateur forget any":             {"gateway", "auditor"},
		"secateur audit --no-follow":      {"gateway", "worker"},
		"secateur play --log-level error": {"auditor", "worker", "admin"},
	} {
		argv := strings.Fields(command)
		for _, role := range deniedRoles {
			natsCluster.expectFailure(role, "Permissions Violation", argv[0], argv[1:]...)
		}
	}
}

func testDeniedSubjects(t *testing.T, natsCluster *cluster) {
	logSubject, auditSubject, stream := store.FormatLogSubject(0, "s"), store.FormatAuditSubject(0, "s"), store.FormatLogStreamName(0)
	readSubjects := []string{
		"$JS.API.DIRECT.GET." + stream, "$JS.API.STREAM.MSG.GET." + stream, "$JS.API.DIRECT.GET.KV_" + kv.Bucket + ".>",
		"$JS.API.CONSUMER.CREATE." + stream + ".c", "$JS.API.CONSUMER.CREATE." + stream + ".c." + logSubject,
	}
	writeSubjects := []string{logSubject, auditSubject, subjects.Cleared, "$KV." + kv.Bucket + ".s", "$JS.API.STREAM.PURGE." + stream, "_INBOX_gateway.x", subjects.Workers}
	requestSubject := subjects.Token("s").PreRequest()
	workerSubject := subjects.WorkerName("0123456789abcdef").Subject(requestSubject)
	for role, deniedSubjects := range map[string]struct{ publishSubjects, subscribeSubjects []string }{
		"gateway": {append(readSubjects, writeSubjects...), []string{requestSubject, workerSubject, logSubject, "_INBOX_worker.>", ">"}},
		"auditor": {append(append(readSubjects, writeSubjects...), requestSubject, workerSubject), []string{requestSubject, workerSubject, logSubject, "_INBOX_worker.>", ">"}},
		"worker":  {[]string{requestSubject, workerSubject, subjects.Cleared, "$JS.API.STREAM.DELETE." + stream, "$JS.API.STREAM.UPDATE." + stream}, []string{"_INBOX_gateway.>", "_INBOX_admin.>"}},
		"admin":   {[]string{requestSubject, workerSubject, subjects.Cleared}, []string{requestSubject, workerSubject, "_INBOX_gateway.>"}},
	} {
		nc := natsCluster.connect(role, natsCluster.url)
		expectDenial := func(operation, subject string, err error) {
			check.NoError(t, errors.Join(err, nc.Flush()))
			if permissionErr := nc.LastError(); permissionErr == nil || !strings.Contains(permissionErr.Error(), fmt.Sprintf("%s to %q", operation, subject)) {
				t.Errorf("role %s: %s to %s is allowed, expected a permissions violation", role, operation, subject)
			}
		}
		for _, subject := range deniedSubjects.publishSubjects {
			expectDenial("Publish", subject, nc.Publish(subject, nil))
		}
		for _, subject := range deniedSubjects.subscribeSubjects {
			_, err := nc.SubscribeSync(subject)
			expectDenial("Subscription", subject, err)
		}
	}

	// The auditor's permission is safe only if the server checks that the API subject matches the consumer's filter
	// subject.
	ctx, cancel := context.WithTimeout(t.Context(), longDeadlineOptions.Deadline)
	defer cancel()
	reply, err := natsCluster.connect("auditor", natsCluster.url).RequestWithContext(ctx, "$JS.API.CONSUMER.CREATE."+stream+".c."+auditSubject,
		fmt.Appendf(nil, `{"stream_name":%q,"config":{"name":"c","filter_subject":%q}}`, stream, logSubject))
	check.NoError(t, err)
	if !bytes.Contains(reply.Data, []byte("did not match")) {
		t.Errorf("create a log consumer as auditor: reply = %s, expected a filter mismatch", reply.Data)
	}
}

func testReplySubject(t *testing.T, natsCluster *cluster) {
	worker, nc := natsCluster.startWorker(natsCluster.url), natsCluster.connect("gateway", natsCluster.url)
	subject, body := subjects.Token("caller").PreRequest(), []byte(`{"messages":[]}`)
	sendRequest := func() error {
		_, err := nc.Request(subject, body, longDeadlineOptions.Deadline)
		return err
	}
	retryUntilSuccess(t, "reach the worker", sendRequest)
	for _, replySubject := range []string{store.FormatLogSubject(0, "forged"), store.FormatAuditSubject(0, "forged"), "$KV." + kv.Bucket + ".forged"} {
		check.NoError(t, nc.PublishMsg(&nats.Msg{Subject: subject, Reply: replySubject, Data: body}))
	}
	check.NoError(t, sendRequest()) // A session's requests are served in order, so the earlier ones have been processed.
	worker.WaitForLog("dropped a request whose reply subject")
	for storedSubject := range natsCluster.countMessagesBySubject() {
		if strings.Contains(storedSubject, "forged") {
			t.Errorf("subject %s is stored, expected no message on a forged reply subject", storedSubject)
		}
	}
}
