//go:build unix

package cluster

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"time"

	"github.com/secateur/secateur/integration/cluster/internal/checker"
	"github.com/secateur/secateur/internal/store"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/testenv"
	"github.com/secateur/secateur/kv"
)

var diskFaults = []fault{
	{"flip a bit in a log", func(fixture *faultFixture) func() {
		return fixture.corruptStream(store.FormatLogStreamName(fixture.random.IntN(shardCount)), flipBit)
	}},
	{"fill a disk", (*faultFixture).fillDisk},
	{"truncate a log file", func(fixture *faultFixture) func() {
		return fixture.corruptStream(store.FormatLogStreamName(fixture.random.IntN(shardCount)), os.Truncate)
	}},
	{"flip a bit in blobs or snapshots", func(fixture *faultFixture) func() {
		return fixture.corruptStream(pickRandom(fixture.random, []string{store.FormatBlobStreamName(fixture.random.IntN(shardCount)), "KV_" + kv.Bucket}), flipBit)
	}},
}

// A disk fault is injected between these distances from the end of a file. The minimum spans a few records, so that the
// fault affects acknowledged writes.
const minFaultDistanceBytes, maxFaultDistanceBytes = 8 << 10, 64 << 10

func flipBit(path string, offset int64) error {
	data, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	data[offset] ^= 1
	return os.WriteFile(path, data, 0o600)
}

// corruptStream kills a node and applies corruptFile to the newest block of stream. It corrupts only bytes written
// since the file's previous corruption, so that each loss has one cause and needs its own report. It returns nil if
// there are too few such bytes.
func (f *faultFixture) corruptStream(stream string, corruptFile func(path string, offset int64) error) (heal func()) {
	natsNode := pickRandom(f.random, f.nodes)
	path, sizeBytes := natsNode.findNewestBlock(stream)
	if sizeBytes-f.corruptedSizeByPath[path] <= minFaultDistanceBytes {
		return nil
	}
	heal = f.stopNodes(syscall.SIGKILL, natsNode)
	path, sizeBytes = natsNode.findNewestBlock(stream)
	corruptibleBytes := min(sizeBytes-f.corruptedSizeByPath[path], maxFaultDistanceBytes)
	if corruptibleBytes <= minFaultDistanceBytes { // The node has just started a new block.
		heal()
		return nil
	}
	check.NoError(f.t, corruptFile(path, sizeBytes-minFaultDistanceBytes-f.random.Int64N(corruptibleBytes-minFaultDistanceBytes)))
	f.corruptedSizeByPath[path] = sizeBytes
	f.run.DataFaults = append(f.run.DataFaults, checker.DataFault{Stream: stream, InjectedAt: time.Now()})
	return heal
}

func (n *node) findNewestBlock(stream string) (path string, sizeBytes int64) {
	maxBlockNumber := 0
	for _, blockPath := range check.Must(filepath.Glob(filepath.Join(n.dir, "jetstream", "*", "streams", stream, "msgs", "*.blk"))) {
		var blockNumber int
		_, _ = fmt.Sscanf(filepath.Base(blockPath), "%d.blk", &blockNumber) // A name that does not match leaves blockNumber at 0.
		if info, err := os.Stat(blockPath); err == nil && blockNumber > maxBlockNumber {
			maxBlockNumber, path, sizeBytes = blockNumber, blockPath, info.Size()
		}
	}
	return path, sizeBytes
}

// fillDisk simulates a full disk by setting a node's file size limit to 0. The node needs a restart afterwards.
func (f *faultFixture) fillDisk() (heal func()) {
	natsNode := pickRandom(f.random, f.nodes)
	check.Must(exec.Command(testenv.FindTool(f.t, "prlimit"), fmt.Sprint("--pid=", natsNode.PID()), "--fsize=0:").Output())
	return func() { f.stopNodes(syscall.SIGKILL, natsNode)() }
}
