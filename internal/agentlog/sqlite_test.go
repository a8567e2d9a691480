package agentlog

import (
	"crypto/sha256"
	"database/sql"
	"errors"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/secateur/secateur/internal/testkit/check"
)

// openClawSchema has the columns and keys of OpenClaw 2026.9.6: all of transcript_events, and the columns of
// session_windows that link sessions.
const openClawSchema = `
PRAGMA journal_mode = WAL;
CREATE TABLE session_windows (
	session_id TEXT NOT NULL PRIMARY KEY, session_key TEXT NOT NULL, previous_session_id TEXT,
	created_at INTEGER NOT NULL, parent_session_key TEXT, spawned_by TEXT
) STRICT;
CREATE TABLE transcript_events (
	session_id TEXT NOT NULL REFERENCES session_windows, seq INTEGER NOT NULL, event_json TEXT, created_at INTEGER NOT NULL,
	event_zstd BLOB, event_utf8_bytes INTEGER, navigation_json TEXT,
	PRIMARY KEY (session_id, seq), CHECK ((event_json IS NULL) <> (event_zstd IS NULL))
) STRICT;`

func openWritableDatabase(t *testing.T, path string) *sql.DB {
	t.Helper()
	db, err := sql.Open("sqlite", (&url.URL{Scheme: "file", Path: path}).String())
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { db.Close() })
	return db
}

func mustExec(t *testing.T, db *sql.DB, statement string, arguments ...any) {
	t.Helper()
	if _, err := db.Exec(statement, arguments...); err != nil {
		t.Fatal(err)
	}
}

func storeSession(t *testing.T, db *sql.DB, id, key, spawnedBy string, createdAt int, log string) {
	t.Helper()
	mustExec(t, db, `INSERT INTO session_windows VALUES (?, ?, NULL, ?, NULL, nullif(?, ''))`, id, key, createdAt, spawnedBy)
	for seq, event := range strings.Split(strings.TrimSpace(log), "\n") {
		if strings.Contains(event, "toolResult") {
			mustExec(t, db, `INSERT INTO transcript_events VALUES (?, ?, NULL, ?, ?, ?, '{}')`, id, seq, createdAt, []byte(compressZstd(event)), len(event))
		} else {
			mustExec(t, db, `INSERT INTO transcript_events VALUES (?, ?, ?, ?, NULL, NULL, NULL)`, id, seq, event, createdAt)
		}
	}
}

func createSampleDatabase(t *testing.T) (string, *sql.DB) {
	t.Helper()
	path := filepath.Join(t.TempDir(), "a ?b#c%41&é.sqlite")
	db := openWritableDatabase(t, path)
	mustExec(t, db, openClawSchema)
	storeSession(t, db, "main", "agent:main:main", "", 1, piSample)
	return path, db
}

func hashDirectoryFiles(t *testing.T, dir string) []string {
	t.Helper()
	entries, err := os.ReadDir(dir)
	if err != nil {
		t.Fatal(err)
	}
	var fileHashes []string
	for _, entry := range entries {
		content, err := os.ReadFile(filepath.Join(dir, entry.Name()))
		if err != nil {
			t.Fatal(err)
		}
		fileHashes = append(fileHashes, fmt.Sprintf("%s %x", entry.Name(), sha256.Sum256(content)))
	}
	return fileHashes
}

func TestDatabase_ListsSessionsWithParents(t *testing.T) {
	path, db := createSampleDatabase(t)
	storeSession(t, db, "child", "agent:main:subagent:1", "agent:main:main", 2, piSample)
	storeSession(t, db, "unused", "agent:main:other", "", 3, piHeader)
	storeSession(t, db, "later", "agent:main:main", "", 4, piSample)
	var names []string
	for _, session := range mustRead(t, path) {
		names = append(names, strings.ReplaceAll(session.Name+" "+session.Parent, path, "db"))
		check.Equal(t, "source", session.Source, "openclaw-sqlite")
		check.Equal(t, "requests", session.Requests, decodeSingleSession(t, piSample).Requests)
	}
	check.Equal(t, "names", names, []string{"db#main ", "db#child db#main", "db#later "})
}

func TestDatabase_ReadModifiesNoFile(t *testing.T) {
	path, db := createSampleDatabase(t)
	checkReadOnly := func(path string) {
		t.Helper()
		initialHashes := hashDirectoryFiles(t, filepath.Dir(path))
		checkHistories(t, mustRead(t, path)[0], "u", "u a r")
		check.Equal(t, "files", hashDirectoryFiles(t, filepath.Dir(path)), initialHashes)
	}
	// While the writer is open, the rows are only in the -wal file.
	for _, suffixes := range [][]string{{"", "-wal", "-shm"}, {"", "-wal"}} {
		backupPath := filepath.Join(t.TempDir(), filepath.Base(path))
		for _, suffix := range suffixes {
			if err := copyFile(path+suffix, backupPath+suffix); err != nil {
				t.Fatal(err)
			}
		}
		checkReadOnly(backupPath)
	}
	if err := db.Close(); err != nil || fileExists(path+"-wal") {
		t.Fatalf("db.Close() = %v, expected nil and no remaining -wal file", err)
	}
	checkReadOnly(path)
}

func TestDatabase_ReadIgnoresUncommittedWrite(t *testing.T) {
	path, db := createSampleDatabase(t)
	tx, err := db.Begin()
	if err != nil {
		t.Fatal(err)
	}
	if _, err := tx.Exec(`INSERT INTO transcript_events VALUES ('main', 9, ?, 1, NULL, NULL, NULL)`, buildPiReply("c", "b")); err != nil {
		t.Fatal(err)
	}
	checkHistories(t, mustRead(t, path)[0], "u", "u a r")
	if err := tx.Commit(); err != nil {
		t.Fatal(err)
	}
	checkHistories(t, mustRead(t, path)[0], "u", "u a r", "u a r b")
}

func TestDatabase_ReadsMinimalEventTable(t *testing.T) {
	path := filepath.Join(t.TempDir(), "old.sqlite")
	db := openWritableDatabase(t, path)
	mustExec(t, db, `CREATE TABLE transcript_events (session_id TEXT, seq INTEGER, event_json TEXT, created_at INTEGER)`)
	mustExec(t, db, `INSERT INTO transcript_events VALUES ('s', 2, ?, 1), ('s', 1, ?, 1)`, buildPiReply("a", "u"), buildPiUser("u", ""))
	checkHistories(t, mustRead(t, path)[0], "u")
}

func TestDatabase_InvalidDatabaseErrorStatesCause(t *testing.T) {
	path, db := createSampleDatabase(t)
	mustExec(t, db, `UPDATE transcript_events SET event_zstd = x'0102030405' WHERE event_json IS NULL`)
	_, err := Read(path)
	checkErrorContains(t, err, `session "main": row 3: decompress zstd event`)

	mustExec(t, db, `DROP TABLE transcript_events`)
	if _, err := Read(path); !errors.Is(err, ErrUnknownFormat) {
		t.Errorf("Read error = %v, expected %v", err, ErrUnknownFormat)
	}
}
