package agentlog

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/testenv"
)

func TestFind_ReturnsOnlyLogsFromDirectory(t *testing.T) {
	dir := t.TempDir()
	var expected []string
	for _, file := range []struct {
		name, content string
		isLog         bool
	}{
		{"README.md", "", false},
		{"a.jsonl", "", true},
		{"a.jsonl.lock", "", false},
		{"a.jsonl.reset.2026-01-01T00-00-00.000Z.zst", "", true},
		{"a.trajectory.jsonl", "", false},
		{"b/chat.json.gz", testenv.CompressGzip(chatSample), true},
		{"b/damaged.json.gz", testenv.CompressGzip(chatSample)[:20], true},
		{"b/settings.json", `{"theme":"dark"}`, false},
		{"bundle/events.jsonl", "", true},
		{"bundle/manifest.json", "{}", false},
		{"bundle/session-branch.json", chatSample, false},
		{"node_modules/x.jsonl", "", false},
		{"openclaw-agent.sqlite", "", true},
		{"openclaw-agent.sqlite-shm", "", false},
		{"openclaw-agent.sqlite-wal", "", false},
	} {
		if path := writeFile(t, filepath.Join(dir, file.name), file.content); file.isLog {
			expected = append(expected, path)
		}
	}
	mustExec(t, openWritableDatabase(t, filepath.Join(dir, "other.sqlite")), `CREATE TABLE notes (text TEXT)`)
	renamedPath := filepath.Join(dir, "renamed.db")
	mustExec(t, openWritableDatabase(t, renamedPath), openClawSchema)
	if err := os.Symlink(dir, filepath.Join(dir, "loop")); err != nil {
		t.Fatal(err)
	}
	files, errs := Find(dir)
	check.Equal(t, "files", files, append(expected, renamedPath))
	check.Equal(t, "errors", errs, nil)
}

func TestFind_ContinuesAfterError(t *testing.T) {
	dir := t.TempDir()
	explicitPath, logPath := writeFile(t, filepath.Join(dir, "any.txt"), ""), writeFile(t, filepath.Join(dir, "a.jsonl"), "")
	files, errs := Find(filepath.Join(dir, "gone"), explicitPath, t.TempDir(), dir+"/", logPath)
	check.Equal(t, "files", files, []string{explicitPath, logPath})
	if len(errs) != 2 {
		t.Fatalf("Find errors = %v, expected 2 errors", errs)
	}
	checkErrorContains(t, errs[0], "gone: ")
	checkErrorContains(t, errs[1], "no log in this directory")
}
