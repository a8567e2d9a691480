// Package userpool manages the detached pool process that one user's runs share. The first client starts the pool, and
// the pool exits when it has no clients. File locks track the clients, because the operating system releases the locks
// of a killed process.
//
// A Lease is one client's reference to the pool, StorageConfig is the pool's startup configuration, and Serve is the
// main function of the pool process.
package userpool

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"

	"github.com/gofrs/flock"

	"github.com/secateur/secateur/internal/wire"
)

const (
	// Each client holds a shared lock on clientsLockFile. The pool exits when it acquires the exclusive lock.
	clientsLockFile = "users.lock"
	// A client locks startLockFile until it has found or started the pool.
	startLockFile = "start.lock"
	// The pool process locks livenessLockFile while it runs.
	livenessLockFile = "alive.lock"
	// storageFile persists after the pool exits, so that a read-only command restarts the pool with the last run's
	// configuration.
	storageFile = "storage.json"
	stateFile   = "pool.json"
	// sharedFile, in the user directory, records the data directory of the most recent shared pool.
	sharedFile = "shared.json"

	logFile = "run.log"
	// maxLogBytes is the size above which OpenLog rotates logFile.
	maxLogBytes = 4 << 20
	fileVersion = 1
)

// ResolveUserDir returns the per-user directory for Secateur's data, following each operating system's convention.
func ResolveUserDir() (string, error) {
	if dir := os.Getenv("XDG_DATA_HOME"); filepath.IsAbs(dir) {
		return filepath.Join(dir, "secateur"), nil
	}
	baseDir, err := os.UserHomeDir()
	switch runtime.GOOS {
	case "windows":
		baseDir, err = os.UserCacheDir() // %LocalAppData%, which does not roam
	case "darwin":
		baseDir = filepath.Join(baseDir, "Library", "Application Support")
	default:
		baseDir = filepath.Join(baseDir, ".local", "share")
	}
	if err != nil {
		return "", fmt.Errorf("resolve the user directory: %w", err)
	}
	return filepath.Join(baseDir, "secateur"), nil
}

// OpenLog opens the log file that runs and pools append to. It first rotates a file larger than maxLogBytes.
func OpenLog() (*os.File, error) {
	userDir, err := ResolveUserDir()
	if err == nil {
		err = os.MkdirAll(userDir, 0o700)
	}
	if err != nil {
		return nil, err
	}
	path := filepath.Join(userDir, logFile)
	if info, err := os.Stat(path); err == nil && info.Size() > maxLogBytes {
		_ = os.Rename(path, path+".old") // Rename fails on Windows while another run has the file open.
	}
	return os.OpenFile(path, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
}

// A poolDir is the data directory of a pool.
type poolDir string

func (d poolDir) joinPath(name string) string { return filepath.Join(string(d), "run", name) }

func (d poolDir) newLock(name string) *flock.Flock { return flock.New(d.joinPath(name)) }

func (d poolDir) isAlive() bool {
	lock := d.newLock(livenessLockFile)
	defer lock.Close()
	isFree, err := lock.TryRLock()
	return err == nil && !isFree
}

// poolState is the result of a pool's startup. The state file does not exist until startup has finished.
type poolState struct {
	Address  string `json:"address,omitempty"`
	Password string `json:"password,omitempty"`
	Failure  string `json:"failure,omitempty"`
}

type versionedFile[T any] struct {
	Version int `json:"version"`
	Value   T   `json:"value"`
}

// loadFile decodes a versionedFile. It returns the zero value if the file does not exist.
func loadFile[T any](path string) (T, error) {
	var file versionedFile[T]
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return file.Value, nil
	}
	if err == nil {
		err = wire.JSON.Unmarshal(data, &file)
	}
	if err == nil && file.Version != fileVersion {
		err = fmt.Errorf("file version is %d, expected %d: another release of Secateur wrote the file", file.Version, fileVersion)
	}
	if err != nil {
		return file.Value, fmt.Errorf("read %s: %w", path, err)
	}
	return file.Value, nil
}

// saveFile atomically replaces path with a versionedFile that only the user can read.
func saveFile[T any](path string, value T) error {
	data, err := wire.JSON.Marshal(&versionedFile[T]{fileVersion, value})
	if err != nil {
		return err
	}
	file, err := os.CreateTemp(filepath.Dir(path), "*.tmp")
	if err != nil {
		return err
	}
	defer os.Remove(file.Name())
	_, err = file.Write(data)
	if err = cmp.Or(err, file.Close()); err != nil {
		return err
	}
	return os.Rename(file.Name(), path)
}

// LoadSharedDataDir returns the data directory of the current or most recent shared pool, or "" if there is none.
func LoadSharedDataDir() (string, error) {
	userDir, err := ResolveUserDir()
	if err != nil {
		return "", nil //nolint:nilerr // Without a user directory, no run has registered a pool.
	}
	return loadFile[string](filepath.Join(userDir, sharedFile))
}

// RegisterAsShared makes this pool the shared pool, which other commands use. If another shared pool is still running,
// RegisterAsShared changes nothing and returns that pool's data directory.
func (l *Lease) RegisterAsShared() (otherDataDir string, err error) {
	sharedDataDir, _ := LoadSharedDataDir() // An unreadable file is replaced.
	if sharedDataDir == string(l.dir) {
		return "", nil
	}
	if sharedDataDir != "" && poolDir(sharedDataDir).isAlive() {
		return sharedDataDir, nil
	}
	userDir, err := ResolveUserDir()
	if err == nil {
		err = saveFile(filepath.Join(userDir, sharedFile), string(l.dir))
	}
	return "", err
}
