//go:build unix

package cluster

import (
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"github.com/secateur/secateur/internal/testkit/check"
)

// logCPUTime logs the CPU time per request of each program. It kills all processes, because their CPU time is available
// only after they exit.
func (f *faultFixture) logCPUTime(requestCount int) {
	var testUsage syscall.Rusage
	check.NoError(f.t, syscall.Getrusage(syscall.RUSAGE_SELF, &testUsage))
	cpuTimeByProgram := map[string]time.Duration{"the test": time.Duration(testUsage.Utime.Nano() + testUsage.Stime.Nano())}
	for _, child := range f.processes {
		child.Kill()
		cpuTimeByProgram[filepath.Base(child.command.Path)] += child.command.ProcessState.UserTime() + child.command.ProcessState.SystemTime()
	}
	var totalCPUTime time.Duration
	var breakdown string
	for _, program := range slices.Sorted(maps.Keys(cpuTimeByProgram)) {
		totalCPUTime += cpuTimeByProgram[program]
		breakdown += fmt.Sprintf("; %s %s", program, (cpuTimeByProgram[program] / time.Duration(requestCount)).Round(time.Microsecond))
	}
	f.t.Logf("CPU per request: %s%s\n%7d  ms of CPU", (totalCPUTime / time.Duration(requestCount)).Round(time.Microsecond), breakdown, totalCPUTime.Milliseconds())
}
