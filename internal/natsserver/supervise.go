package natsserver

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"
)

const (
	// probeInterval is the initial delay between write probes. The delay doubles, up to maxProbeInterval, each time
	// storage fails again soon after a restart.
	probeInterval    = 250 * time.Millisecond
	maxProbeInterval = 30 * time.Second
	// probeBytes is the size of a probe: enough for a few of the largest writes, so that a restarted server does not
	// fail again immediately.
	probeBytes = 4 << 20
)

// StorageError returns the write error that stopped the server's storage, or nil.
func (s *Server) StorageError() error {
	if storageErr := s.storageErr.Load(); storageErr != nil {
		return *storageErr
	}
	return nil
}

// recordFailure sets storageErr, unless it is already set, and notifies supervise without blocking.
func (s *Server) recordFailure(cause string) {
	s.storageErr.CompareAndSwap(nil, new(fmt.Errorf("storage failed and resumes once the data directory %s is writable: %s", s.dataDir, cause)))
	select {
	case s.failureSignal <- struct{}{}:
	default:
	}
}

// supervise restarts the server after a storage failure, because a failed write stops its stream until a restart. On
// each failureSignal it probes the data directory until a write succeeds, and then restarts. The old instance stays up
// in the meantime and serves reads and the other streams.
func (s *Server) supervise(ctx context.Context, options Options) {
	var lastRestartTime time.Time
	for interval := probeInterval; ; {
		select {
		case <-ctx.Done():
			return
		case <-s.failureSignal:
		}
		if interval = min(2*interval, maxProbeInterval); time.Since(lastRestartTime) > maxProbeInterval {
			interval = probeInterval
		}
		options.Log.Error().Err(s.StorageError()).Msg("not ready")
		for isWritable := false; !isWritable; isWritable = probeWrite(s.dataDir) == nil {
			select {
			case <-ctx.Done():
				return
			case <-time.After(interval):
			}
		}
		s.restart(options)
		lastRestartTime = time.Now()
	}
}

func (s *Server) restart(options Options) {
	s.shutdown()
	select {
	case <-s.failureSignal: // discard a failure that the old instance logged while shutting down
	default:
	}
	previousErr := s.storageErr.Load()
	config, err := options.buildServerOptions()
	if err == nil {
		err = s.startServer(config, options.Log)
	}
	if err != nil {
		options.Log.Error().Err(err).Msg("could not restart the NATS server")
		s.recordFailure(err.Error())
		return
	}
	if s.storageErr.Store(nil); len(s.failureSignal) > 0 { // the new instance has already failed
		s.storageErr.Store(previousErr)
		return
	}
	options.Log.Info().Msg("storage is writable again; the NATS server was restarted")
}

// probeWrite writes and syncs a temporary file in dir. The write starts at the size of the largest file, so that it
// detects a file size limit as well as a full disk.
func probeWrite(dir string) error {
	var maxFileBytes int64
	err := filepath.WalkDir(dir, func(_ string, entry fs.DirEntry, err error) error {
		if err == nil { // ignore errors: the running server creates and deletes files
			if info, err := entry.Info(); err == nil {
				maxFileBytes = max(maxFileBytes, info.Size())
			}
		}
		return nil
	})
	if err != nil {
		return err
	}
	path := filepath.Join(dir, "secateur.probe")
	file, err := os.Create(path)
	if err != nil {
		return err
	}
	data := make([]byte, probeBytes)
	_, _ = rand.Read(data) // rand.Read never fails; random data defeats file system compression
	_, err = file.WriteAt(data, maxFileBytes)
	return errors.Join(err, file.Sync(), file.Close(), os.Remove(path))
}
