package agentlog

import (
	"database/sql"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

var errNoLogs = errors.New("no log in this directory (expected .jsonl, .ndjson, .json or .sqlite files, optionally compressed as .gz or .zst)")

// sniffBytes is the length of the prefix of a .json file that is searched for a message.
const sniffBytes = 1 << 20

var (
	// archivedLogPattern matches the name that OpenClaw gives to the transcript of an ended session.
	archivedLogPattern = regexp.MustCompile(`\.jsonl\.(reset|deleted)\.`)
	// sidecarFilePattern matches traces, snapshots and macOS metadata, which duplicate a session or contain no session.
	sidecarFilePattern = regexp.MustCompile(`\.trajectory\.jsonl$|\.checkpoint\.[^.]+\.jsonl$|^\._`)
	messageRolePattern = regexp.MustCompile(`"role"\s*:\s*"(system|developer|user|assistant|model)"|"type"\s*:\s*"gemini"`)
)

// Find expands paths into a deduplicated list of log files for Read. A path to a file is always returned. A directory
// is searched recursively, in sorted order, for files that appear to be logs. An error for one path does not stop the
// search.
func Find(paths ...string) (files []string, errs []error) {
	var logFinder finder
	for _, path := range paths {
		path = filepath.Clean(path)
		switch info, err := os.Stat(path); {
		case err != nil:
			logFinder.errs = append(logFinder.errs, wrapPathError(path, err))
		case !info.IsDir():
			logFinder.files = append(logFinder.files, path)
		default:
			initialCount := len(logFinder.files) + len(logFinder.errs)
			if logFinder.walkDirectory(path); len(logFinder.files)+len(logFinder.errs) == initialCount {
				logFinder.errs = append(logFinder.errs, wrapPathError(path, errNoLogs))
			}
		}
	}
	return deduplicateFiles(logFinder.files), logFinder.errs
}

type finder struct {
	files []string
	errs  []error
}

// walkDirectory follows symlinks to files but not symlinks to directories, which could form a cycle.
func (f *finder) walkDirectory(dir string) {
	entries, err := os.ReadDir(dir)
	if err != nil {
		f.errs = append(f.errs, wrapPathError(dir, err))
	}
	isExportBundle := containsFile(entries, "events.jsonl") && containsFile(entries, "manifest.json")
	for _, entry := range entries {
		path, name := filepath.Join(dir, entry.Name()), normalizeFileName(entry.Name())
		if entry.IsDir() {
			if name != ".git" && name != "node_modules" {
				f.walkDirectory(path)
			}
			continue
		}
		if isExportBundle && name != "events.jsonl" {
			continue
		}
		if info, err := os.Stat(path); err == nil && info.Mode().IsRegular() && isLogCandidate(path, name) {
			f.files = append(f.files, path)
		}
	}
}

func containsFile(entries []fs.DirEntry, name string) bool {
	return slices.ContainsFunc(entries, func(entry fs.DirEntry) bool { return normalizeFileName(entry.Name()) == name })
}

func normalizeFileName(name string) string {
	name = strings.ToLower(name)
	if ext := filepath.Ext(name); ext == ".gz" || ext == ".zst" || ext == ".zstd" {
		return strings.TrimSuffix(name, ext)
	}
	return name
}

// isLogCandidate reports whether a file may be a log. The file name decides where possible. Agents also store settings
// and other state in JSON and SQLite files, so the content of those files is inspected. An unreadable file is accepted,
// so that Read reports the error.
func isLogCandidate(path, name string) bool {
	switch filepath.Ext(name) {
	case ".jsonl", ".ndjson":
		return !sidecarFilePattern.MatchString(name)
	case ".json":
		return mayContainMessages(path)
	case ".sqlite", ".sqlite3", ".db":
		return mayContainTranscripts(path)
	}
	return archivedLogPattern.MatchString(name)
}

func mayContainMessages(path string) bool {
	file, err := os.Open(path)
	if err != nil {
		return true
	}
	defer file.Close()
	decompressedStream, err := openDecompressor(file)
	if err != nil {
		return true
	}
	defer decompressedStream.Close()
	prefix, err := io.ReadAll(io.LimitReader(newUTF8Reader(decompressedStream), sniffBytes))
	return err != nil || messageRolePattern.Match(prefix)
}

func mayContainTranscripts(path string) bool {
	if strings.HasPrefix(filepath.Base(path), "openclaw-agent.") {
		return true
	}
	// Opening an OpenClaw lock file would block until the lock is released.
	if strings.HasSuffix(path, ".lock.sqlite") || readSQLiteHeader(path) == nil {
		return false
	}
	found := false
	err := withReadTransaction(path, func(tx *sql.Tx) error {
		columns, err := listColumns(tx, "transcript_events")
		if found = len(columns) > 0; !found && err == nil {
			found, err = isOpencodeDatabase(tx)
		}
		return err
	})
	return found || err != nil
}

// deduplicateFiles keeps only the first of the paths that resolve to the same file.
func deduplicateFiles(files []string) []string {
	seenPaths := map[string]bool{}
	return slices.DeleteFunc(files, func(path string) bool {
		if absolutePath, err := filepath.Abs(path); err == nil {
			path = absolutePath
		}
		if resolvedPath, err := filepath.EvalSymlinks(path); err == nil {
			path = resolvedPath
		}
		isDuplicate := seenPaths[path]
		seenPaths[path] = true
		return isDuplicate
	})
}
