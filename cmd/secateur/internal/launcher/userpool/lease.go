package userpool

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/gofrs/flock"

	"github.com/secateur/secateur/internal/natsserver"
)

const (
	// processTimeout bounds each wait for another process, such as a pool that is starting or exiting.
	processTimeout = 20 * time.Second
	pollInterval   = 2 * time.Millisecond
)

// A Lease keeps a pool running by holding a shared lock on clientsLockFile.
type Lease struct {
	// IgnoredSettings lists the requested settings that had no effect because the pool was already running.
	IgnoredSettings []string

	dir         poolDir
	storage     StorageConfig
	clientsLock *flock.Flock
}

// AcquireLease finds or starts the pool in dataDir, or in the default data directory if dataDir is "". If storage is
// nil, the pool keeps its current or most recent configuration. AcquireLease does not wait for the store to open.
func AcquireLease(ctx context.Context, dataDir string, storage *StorageConfig) (*Lease, error) {
	dir, err := openPoolDir(dataDir, storage != nil)
	if err != nil {
		return nil, err
	}
	lease := &Lease{dir: dir, clientsLock: dir.newLock(clientsLockFile)}
	ctx, cancel := context.WithTimeout(ctx, processTimeout)
	defer cancel()
	if _, err := lease.clientsLock.TryRLockContext(ctx, pollInterval); err != nil {
		return nil, fmt.Errorf("wait for the previous pool in %s to exit: %w", dir, err)
	}
	if err := lease.ensureRunning(ctx, storage); err != nil {
		return nil, errors.Join(err, lease.clientsLock.Close())
	}
	return lease, nil
}

// ResolveDataDir returns the data directory that AcquireLease would use for dataDir.
func ResolveDataDir(dataDir string) (string, error) {
	if dataDir != "" {
		return filepath.Abs(dataDir)
	}
	userDir, err := ResolveUserDir()
	return filepath.Join(userDir, "data"), err
}

func openPoolDir(dataDir string, shouldCreate bool) (poolDir, error) {
	resolvedDir, err := ResolveDataDir(dataDir)
	if err != nil {
		return "", err
	}
	dir := poolDir(resolvedDir)
	if !shouldCreate {
		if _, err := os.Stat(dir.joinPath(storageFile)); err != nil {
			return "", fmt.Errorf("no pool of secateur run exists in %s: %w", resolvedDir, err)
		}
	} else if err := os.MkdirAll(dir.joinPath(""), 0o700); err != nil {
		return "", fmt.Errorf("create the data directory: %w", err)
	}
	return dir, nil
}

// DataDir returns the pool's data directory.
func (l *Lease) DataDir() string { return string(l.dir) }

// ensureRunning starts the pool unless it is running, and holds startLockFile so that only one client does so. A
// non-nil requestedConfig is saved for a new pool, or checked against the configuration of a running pool.
func (l *Lease) ensureRunning(ctx context.Context, requestedConfig *StorageConfig) (err error) {
	startLock := l.dir.newLock(startLockFile)
	if _, err := startLock.TryLockContext(ctx, pollInterval); err != nil {
		return fmt.Errorf("wait for another run to start the pool in %s: %w", l.dir, err)
	}
	defer startLock.Close()
	isAlive := l.dir.isAlive()
	if requestedConfig != nil && !isAlive {
		l.storage = *requestedConfig
		err = saveFile(l.dir.joinPath(storageFile), l.storage)
	} else {
		l.storage, err = loadFile[StorageConfig](l.dir.joinPath(storageFile))
	}
	switch {
	case err != nil:
	case !isAlive:
		err = l.startProcess(ctx)
	case requestedConfig != nil:
		l.IgnoredSettings, err = l.storage.checkCompatibility(*requestedConfig)
	}
	return err
}

// startProcess starts the pool and returns when it holds livenessLockFile. Common causes of startup failure are checked
// first, while a run can still fall back to running without a pool.
func (l *Lease) startProcess(ctx context.Context) error {
	if err := natsserver.CheckDataDir(l.DataDir()); err != nil {
		return err
	}
	if err := os.RemoveAll(l.dir.joinPath(stateFile)); err != nil {
		return err
	}
	program, err := os.Executable()
	if err != nil {
		return err
	}
	command := exec.Command(program, Command, l.DataDir())
	command.Dir, command.SysProcAttr = l.DataDir(), newDetachedProcAttr()
	// The pool outlives this run, and needs neither the run's credentials nor its flag variables.
	command.Env = slices.DeleteFunc(os.Environ(), func(entry string) bool {
		name, _, _ := strings.Cut(strings.ToUpper(entry), "=")
		return strings.HasPrefix(name, "SECATEUR_") || strings.HasSuffix(name, "_KEY") || strings.HasSuffix(name, "_TOKEN")
	})
	if logWriter, err := OpenLog(); err == nil {
		defer logWriter.Close()
		command.Stderr = logWriter
	}
	livenessPipe, err := command.StdoutPipe()
	if err == nil {
		err = command.Start()
	}
	if err != nil {
		return fmt.Errorf("start the pool: %w", err)
	}
	stopCancellation := context.AfterFunc(ctx, func() { _ = livenessPipe.Close() })
	_, _ = io.ReadFull(livenessPipe, make([]byte, 1)) // If no byte arrives, the pool is not alive, which is checked below.
	stopCancellation()
	go func() { _ = command.Wait() }() // The state file reports any failure.
	hasCustomServerConfig := l.storage.Flags["nats-config"]+l.storage.Flags["nats-listen"] != ""
	if hasCustomServerConfig || !l.dir.isAlive() {
		// Only the NATS server can validate these flags, and only the state file has the cause of an early exit.
		return l.WaitUntilReady(ctx)
	}
	return nil
}

var errStarting = errors.New("the pool is still opening its store")

// readState returns the state of a ready pool. It returns errStarting during startup, and another error if the pool has
// stopped.
func (l *Lease) readState() (poolState, error) {
	isAlive := l.dir.isAlive()
	state, err := loadFile[poolState](l.dir.joinPath(stateFile))
	switch {
	case err != nil:
	case state.Failure != "" || !isAlive:
		err = fmt.Errorf("the pool in %s has stopped: %s", l.dir, cmp.Or(state.Failure, "see "+logFile+" in Secateur's directory"))
	case state.Address == "":
		err = errStarting
	}
	return state, err
}

// WaitUntilReady blocks until the pool accepts connections. It fails if the pool stops, ctx ends or processTimeout
// elapses.
func (l *Lease) WaitUntilReady(ctx context.Context) error {
	for deadline := time.Now().Add(processTimeout); ; time.Sleep(pollInterval) {
		if _, err := l.readState(); !errors.Is(err, errStarting) || ctx.Err() != nil || time.Now().After(deadline) {
			return err
		}
	}
}

// Close releases the lease. If the pool has no other clients, Close waits up to processTimeout for the pool to exit.
func (l *Lease) Close() error {
	if err := l.clientsLock.Close(); err != nil {
		return err
	}
	for deadline := time.Now().Add(processTimeout); l.dir.isAlive() && !l.dir.hasClients() && time.Now().Before(deadline); {
		time.Sleep(pollInterval)
	}
	return nil
}

// hasClients reports whether clientsLockFile has a shared lock, as opposed to no lock or the pool's exclusive lock.
func (d poolDir) hasClients() bool {
	lock := d.newLock(clientsLockFile)
	defer lock.Close()
	if isFree, err := lock.TryLock(); isFree || err != nil {
		return false
	}
	isShared, _ := lock.TryRLock()
	return isShared
}
