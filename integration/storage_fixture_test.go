package integration

import (
	"bytes"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/nats-io/nats.go"

	"github.com/secateur/secateur/internal/store"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/testenv"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/subjects"
)

// storageFixture is a worker with an embedded NATS server. Tests corrupt the server's files between two runs of the
// worker.
type storageFixture struct {
	t               *testing.T
	dataDir         string
	args            []string
	worker          *testenv.Process
	url, metricsURL string
	nc              *nats.Conn
	sessions        []*rawSession
}

func startStorageFixture(t *testing.T, args ...string) *storageFixture {
	fixture := &storageFixture{t: t, dataDir: t.TempDir(), args: args}
	fixture.startWorker()
	return fixture
}

func (f *storageFixture) startWorker() {
	f.t.Helper()
	f.worker, f.url = startEmbeddedWorker(f.t, f.dataDir, append([]string{"--metrics-listen", "127.0.0.1:0"}, f.args...)...)
	f.metricsURL = f.worker.WaitForLog(`metrics on (http://[^/]+)`)[1]
	f.nc = connectNATS(f.t, f.url)
	for _, session := range f.sessions {
		session.nc = f.nc
	}
}

func (f *storageFixture) addSession(token subjects.Token, sizeBytes int) *rawSession {
	f.sessions = append(f.sessions, newRawSession(f.t, f.nc, token, sizeBytes))
	return f.sessions[len(f.sessions)-1]
}

func (f *storageFixture) resolveStreamDir(streamName string) string {
	return filepath.Join(f.dataDir, "jetstream", "$G", "streams", streamName)
}

// resolveBlockPath returns the path of the stream's first block file, which contains all messages of a small stream.
func (f *storageFixture) resolveBlockPath(streamName string) string {
	return filepath.Join(f.resolveStreamDir(streamName), "msgs", "1.blk")
}

func (f *storageFixture) readBlockSize(streamName string) int64 {
	return check.Must(os.Stat(f.resolveBlockPath(streamName))).Size()
}

func (f *storageFixture) flipBit(streamName string, offset int64) {
	data := check.Must(os.ReadFile(f.resolveBlockPath(streamName)))
	data[offset] ^= 1
	check.NoError(f.t, os.WriteFile(f.resolveBlockPath(streamName), data, 0o600))
}

func (f *storageFixture) truncateBlock(streamName string, sizeBytes int64) {
	check.NoError(f.t, os.Truncate(f.resolveBlockPath(streamName), sizeBytes))
}

func fetchPage(t *testing.T, url string) (status int, body string) {
	t.Helper()
	response, err := http.DefaultClient.Do(check.Must(http.NewRequestWithContext(t.Context(), http.MethodGet, url, nil)))
	check.NoError(t, err)
	defer response.Body.Close()
	return response.StatusCode, string(check.Must(io.ReadAll(response.Body)))
}

func (f *storageFixture) readMetric(series string) int {
	f.t.Helper()
	_, page := fetchPage(f.t, f.metricsURL+"/metrics")
	match := regexp.MustCompile(`(?m)^secateur_worker_` + regexp.QuoteMeta(series) + ` (\d+)$`).FindStringSubmatch(page)
	if match == nil {
		f.t.Fatalf("metrics page has no series secateur_worker_%s", series)
	}
	return check.Must(strconv.Atoi(match[1]))
}

// expectWorkerLosses compares the losses in the running worker's log and counters with expectedLosses. Each loss is
// written as "kind detectedBy session".
func (f *storageFixture) expectWorkerLosses(expectedLosses ...string) {
	f.t.Helper()
	type logEntry struct {
		Message, Kind string
		DetectedBy    string `json:"Witness"`
		Session       string
	}
	var loggedLosses []string
	var lossCount int
	testenv.WaitUntil(f.t, "the logged losses match the loss counters", func() bool {
		loggedLosses, lossCount = nil, 0
		for _, kind := range store.LossKinds {
			lossCount += f.readMetric(`losses_total{kind="` + string(kind) + `"}`)
		}
		logOutput := f.worker.Stderr()
		for _, entry := range testenv.DecodeJSONLines[logEntry](f.t, logOutput[:strings.LastIndex(logOutput, "\n")+1]) {
			if entry.Message == "stored data was lost" {
				loggedLosses = append(loggedLosses, strings.TrimSpace(entry.Kind+" "+entry.DetectedBy+" "+entry.Session))
			}
		}
		return len(loggedLosses) >= len(expectedLosses) && len(loggedLosses) == lossCount
	})
	check.Equal(f.t, "losses logged by the worker", slices.Sorted(slices.Values(loggedLosses)), slices.Sorted(slices.Values(expectedLosses)))
}

// expectReplayerLosses compares the losses that `replayer --verify` reports with expectedLosses, written as for
// expectWorkerLosses.
func (f *storageFixture) expectReplayerLosses(expectedLosses ...string) {
	f.t.Helper()
	var reportedLosses []string
	for _, loss := range runReplayer(f.t, f.url, min(len(expectedLosses), 1), "--verify").Losses {
		reportedLosses = append(reportedLosses, strings.TrimSpace(string(loss.Kind)+" "+loss.DetectedBy+" "+loss.Session))
	}
	check.Equal(f.t, "losses reported by the replayer", slices.Sorted(slices.Values(reportedLosses)), slices.Sorted(slices.Values(expectedLosses)))
}

func (f *storageFixture) expectCompleteExport(session *rawSession) {
	f.t.Helper()
	if actualExport := testenv.RunSecateur(f.t, "export", "--nats-url", f.url, string(session.token)); actualExport != string(bytes.Join(session.history, []byte("\n")))+"\n" {
		f.t.Errorf("export of session %s differs from the session's history", session.token)
	}
}

// buildFollowUpRequest returns a request without new messages that carries the epoch and revision of lastAnswer.
func (s *rawSession) buildFollowUpRequest(lastAnswer *wire.Answer) wire.Request {
	request := s.buildRequest(len(s.history))
	request.Epoch, request.Revision = lastAnswer.Epoch, new(lastAnswer.Revision)
	return request
}
