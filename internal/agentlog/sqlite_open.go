package agentlog

import (
	"database/sql"
	"errors"
	"io"
	"net/url"
	"os"
	"path/filepath"
	"strings"

	_ "modernc.org/sqlite" // A driver without cgo.
)

const (
	sqliteMagic = "SQLite format 3\x00"
	// The header byte at walFlagOffset equals walFlag if the database uses a write-ahead log.
	walFlagOffset = 18
	walFlag       = 2

	// maxReadAttempts bounds the unlocked reads of a database that is modified concurrently.
	maxReadAttempts = 3
)

var errDatabaseChanged = errors.New("read database: the file was modified during every read attempt; try again")

// readSQLiteHeader returns the first bytes of a SQLite database file, or nil for any other file. It does not read from
// a pipe.
func readSQLiteHeader(path string) []byte {
	if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() {
		return nil
	}
	file, err := os.Open(path)
	if err != nil {
		return nil
	}
	defer file.Close()
	header := make([]byte, walFlagOffset+1)
	if _, err := io.ReadFull(file, header); err != nil || !strings.HasPrefix(string(header), sqliteMagic) {
		return nil
	}
	return header
}

// withReadTransaction invokes callback with a consistent snapshot of the database, possibly more than once. It modifies
// and creates no file in the database's directory. Read-only mode alone does not ensure that, because SQLite would
// create a missing -wal or -shm file. A WAL database is therefore opened according to the files that exist:
//   - no -wal file: as immutable;
//   - -wal and -shm files: with read-only shared memory;
//   - only a -wal file: as a temporary copy.
//
// The first and last cases take no lock, so they are retried up to maxReadAttempts times in total if the file's size or
// modification time changes.
func withReadTransaction(path string, callback func(*sql.Tx) error) error {
	// The -wal and -shm files are in the directory of a symlink's target.
	path, err := filepath.EvalSymlinks(path)
	if err != nil {
		return err
	}
	for range maxReadAttempts {
		infoBefore, err := os.Stat(path)
		if err != nil {
			return err
		}
		switch header := readSQLiteHeader(path); {
		case header == nil || header[walFlagOffset] != walFlag:
			return queryDatabase(path, "", callback)
		case !fileExists(path + "-wal"):
			err = queryDatabase(path, "&immutable=1", callback)
		case fileExists(path + "-shm"):
			return queryDatabase(path, "&readonly_shm=1", callback)
		default:
			err = queryDatabaseCopy(path, callback)
		}
		// No lock was held, so check for a concurrent write.
		if infoAfter, statErr := os.Stat(path); statErr == nil && infoAfter.ModTime().Equal(infoBefore.ModTime()) && infoAfter.Size() == infoBefore.Size() {
			return err
		}
	}
	return errDatabaseChanged
}

func fileExists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

func queryDatabase(path, uriOptions string, callback func(*sql.Tx) error) error {
	absolutePath, err := filepath.Abs(path)
	if err != nil {
		return err
	}
	uri := url.URL{
		Scheme:   "file",
		Path:     "/" + strings.TrimPrefix(filepath.ToSlash(absolutePath), "/"),
		RawQuery: "mode=ro&_pragma=busy_timeout(5000)" + uriOptions,
	}
	db, err := sql.Open("sqlite", uri.String())
	if err != nil {
		return err
	}
	defer db.Close()
	tx, err := db.Begin()
	if err != nil {
		return err
	}
	defer func() { _ = tx.Rollback() }()
	return callback(tx)
}

// queryDatabaseCopy reads a temporary copy of a database that has a -wal file but no -shm file, as backups do.
func queryDatabaseCopy(path string, callback func(*sql.Tx) error) error {
	dir, err := os.MkdirTemp("", "secateur-database-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	copyPath := filepath.Join(dir, "copy.sqlite")
	for _, suffix := range []string{"", "-wal"} {
		if err := copyFile(path+suffix, copyPath+suffix); err != nil {
			return err
		}
	}
	return queryDatabase(copyPath, "", callback)
}

func copyFile(sourcePath, targetPath string) error {
	source, err := os.Open(sourcePath)
	if err != nil {
		return err
	}
	defer source.Close()
	target, err := os.Create(targetPath)
	if err != nil {
		return err
	}
	_, err = io.Copy(target, source)
	return errors.Join(err, target.Close())
}
