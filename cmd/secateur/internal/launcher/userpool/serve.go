package userpool

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net/url"
	"os"
	"time"

	"github.com/gofrs/flock"
	"github.com/rs/zerolog"

	"github.com/secateur/secateur/internal/bootstrap"
)

// Command is the name of the hidden subcommand that calls Serve with its argument.
const Command = "run-pool"

const idlePollInterval = 50 * time.Millisecond

// Serve runs the pool until it has no clients or ctx ends. It writes one byte to livenessPipe after locking
// livenessLockFile.
func Serve(ctx context.Context, dataDir string, livenessPipe io.Writer, log zerolog.Logger) error {
	dir := poolDir(dataDir)
	livenessLock, clientsLock := dir.newLock(livenessLockFile), dir.newLock(clientsLockFile)
	// clientsLock is released last, so that a client that waited for this pool to exit does not find it alive.
	defer clientsLock.Close()
	lockCtx, cancel := context.WithTimeout(ctx, processTimeout)
	defer cancel()
	if _, err := livenessLock.TryLockContext(lockCtx, pollInterval); err != nil {
		return fmt.Errorf("acquire the liveness lock in %s: %w", dir, err)
	}
	defer livenessLock.Close()
	_, _ = livenessPipe.Write([]byte{'\n'}) // The parent process may have exited.

	pool, state, err := startPool(ctx, dir, log)
	if err != nil {
		return errors.Join(err, saveFile(dir.joinPath(stateFile), poolState{Failure: err.Error()}))
	}
	if err = saveFile(dir.joinPath(stateFile), state); err == nil {
		err = waitUntilIdle(ctx, clientsLock)
	}
	return errors.Join(err, os.RemoveAll(dir.joinPath(stateFile)), pool.Close())
}

func startPool(ctx context.Context, dir poolDir, log zerolog.Logger) (*bootstrap.Member, poolState, error) {
	var options bootstrap.Options
	storage, err := loadFile[StorageConfig](dir.joinPath(storageFile))
	if err == nil {
		_, err = storage.parseFlags(&options)
	}
	if err != nil {
		return nil, poolState{}, err
	}
	options.DataDir, options.DefaultListen, options.Password, options.Log = string(dir), "127.0.0.1:0", rand.Text(), log
	pool, err := bootstrap.Start(ctx, options)
	if err != nil {
		return nil, poolState{}, err
	}
	address, _ := url.Parse(pool.URL()) // The server generated this URL, so it is valid.
	return pool, poolState{Address: address.Host, Password: options.Password}, nil
}

// waitUntilIdle polls for the exclusive lock, because a signal could not cancel a blocking lock call.
func waitUntilIdle(ctx context.Context, clientsLock *flock.Flock) error {
	if _, err := clientsLock.TryLockContext(ctx, idlePollInterval); ctx.Err() == nil {
		return err
	}
	return nil
}
