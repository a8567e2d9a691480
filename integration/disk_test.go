package integration

import (
	"io/fs"
	"path/filepath"
	"testing"
	"time"

	"github.com/secateur/secateur/client"
	"github.com/secateur/secateur/internal/agentlog"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/testenv"
)

func measureDirectorySize(t *testing.T, dir string) (totalBytes int64) {
	t.Helper()
	check.NoError(t, filepath.WalkDir(dir, func(_ string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		info, err := entry.Info()
		if err == nil {
			totalBytes += info.Size()
		}
		return err
	}))
	return totalBytes
}

func TestDiskUsage_StoreIsSmallerThanRealTranscripts(t *testing.T) {
	const uncompressedBytes, passCount = 20_900_000, 3 // uncompressedBytes is the total size of the 17 logs.
	files, findErrors := agentlog.Find(testenv.FindCorpusFile(t, "transcripts"))
	if len(files) != 17 || len(findErrors) > 0 {
		t.Fatalf("agentlog.Find() = %d logs, errors %v; expected 17 logs and no errors", len(files), findErrors)
	}
	dataDir := t.TempDir()
	for passIndex := range passCount {
		worker, url := startEmbeddedWorker(t, dataDir)
		gateway := client.New(connectNATS(t, url), client.Options{Deadline: requestTimeout})
		requestCount := 0
		for _, file := range files {
			sessions, err := agentlog.Read(file)
			check.NoError(t, err)
			for _, session := range sessions {
				request := client.Request{Session: session.Name, Format: client.Format(session.Format), Config: &client.Config{Mode: "cache-ttl"}}
				for recordedRequest, history := range session.Histories() {
					request.Messages, request.At = history, time.UnixMilli(recordedRequest.StartedAtMs)
					view := gateway.Project(t.Context(), request)
					check.NoError(t, view.Degraded)
					check.NoError(t, gateway.Report(t.Context(), view, client.Outcome{Success: true}))
					requestCount++
				}
			}
		}
		worker.Stop()
		storeBytes := measureDirectorySize(t, dataDir)
		t.Logf("after pass %d of %d requests: %d bytes", passIndex+1, requestCount, storeBytes)
		if storeBytes >= uncompressedBytes {
			t.Errorf("store size = %d bytes, expected less than the logs' %d bytes", storeBytes, uncompressedBytes)
		}
	}
}
