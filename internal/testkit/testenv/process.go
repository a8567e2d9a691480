package testenv

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"regexp"
	"strconv"
	"sync"
	"syscall"
	"testing"
	"time"
)

// waitTimeout bounds every wait for a process. It is long because only a failing test reaches it.
const waitTimeout = 60 * time.Second

var (
	programDir string
	builds     sync.Map // program name to func() error
)

// Main runs the tests of a package that calls BuildProgram, and then deletes the binaries.
func Main(m *testing.M) {
	var err error
	if programDir, err = os.MkdirTemp("", "secateur-programs-"); err != nil {
		panic(err)
	}
	defer os.RemoveAll(programDir)
	m.Run()
}

// BuildProgram builds cmd/name, once per test binary, and returns the path of the executable.
func BuildProgram(t testing.TB, name string) string {
	t.Helper()
	if programDir == "" {
		t.Fatal("build program: testenv.Main was not called from TestMain")
	}
	path := filepath.Join(programDir, name)
	build, _ := builds.LoadOrStore(name, sync.OnceValue(func() error {
		command := exec.Command("go", "build", "-buildvcs=false", "-ldflags=-s -w", "-o", path, "./cmd/"+name)
		command.Dir = ModuleRoot()
		if output, err := command.CombinedOutput(); err != nil {
			return fmt.Errorf("build %s: %w\n%s", name, err, output)
		}
		return nil
	}))
	if err := build.(func() error)(); err != nil {
		t.Fatal(err)
	}
	return path
}

// Process is a running program. It is killed when its test ends.
type Process struct {
	t              testing.TB
	command        *exec.Cmd
	stdout, stderr syncBuffer
	exited         chan struct{}
}

// Start starts a program in cmd.
func Start(t testing.TB, name string, args ...string) *Process {
	t.Helper()
	return StartCommand(t, exec.Command(BuildProgram(t, name), args...))
}

// init subscribes to signals that are ignored, as under nohup. A child process inherits an ignored signal but not a
// handled one, and tests must be able to signal their children.
func init() {
	for _, ignoredSignal := range []os.Signal{syscall.SIGHUP, syscall.SIGINT} {
		if signal.Ignored(ignoredSignal) {
			signal.Notify(make(chan os.Signal, 1), ignoredSignal)
		}
	}
}

// StartCommand starts any command and collects its output.
func StartCommand(t testing.TB, command *exec.Cmd) *Process {
	t.Helper()
	process := &Process{t: t, command: command, exited: make(chan struct{})}
	command.Stdout, command.Stderr = &process.stdout, &process.stderr
	if err := command.Start(); err != nil {
		t.Fatal(err)
	}
	go func() {
		_ = command.Wait() // Wait reports the exit code
		close(process.exited)
	}()
	t.Cleanup(process.Kill)
	return process
}

// StartWorker starts cmd/worker, waits until it serves, and returns the URL of its NATS server.
func StartWorker(t testing.TB, args ...string) (*Process, string) {
	t.Helper()
	process := Start(t, "worker", args...)
	return process, process.WaitForLog(`ready on ([^\s"]+)`)[1]
}

// Run runs cmd/name until it exits.
func Run(t testing.TB, name string, args ...string) (stdout, stderr string, exitCode int) {
	t.Helper()
	process := Start(t, name, args...)
	exitCode = process.Wait()
	return process.Stdout(), process.Stderr(), exitCode
}

// WaitForLog waits until the standard error matches pattern, and returns the submatches.
func (p *Process) WaitForLog(pattern string) []string {
	p.t.Helper()
	expression := regexp.MustCompile(pattern)
	deadline := time.Now().Add(waitTimeout)
	for exited := false; ; {
		if match := expression.FindStringSubmatch(p.Stderr()); match != nil {
			return match
		}
		if exited || time.Now().After(deadline) {
			p.t.Fatalf("%s did not log %q:\n%s", p.command.Path, pattern, p.Stderr())
		}
		select {
		case <-p.exited:
			exited = true
		case <-time.After(5 * time.Millisecond):
		}
	}
}

// Signal sends a signal to the process.
func (p *Process) Signal(signal os.Signal) {
	p.t.Helper()
	if err := p.command.Process.Signal(signal); err != nil {
		p.t.Fatalf("signal %s: %v\n%s", p.command.Path, err, p.Stderr())
	}
}

// PID returns the id of the process.
func (p *Process) PID() int { return p.command.Process.Pid }

// Kill sends SIGKILL and waits for the process to exit.
func (p *Process) Kill() {
	_ = p.command.Process.Kill() // The process may have exited already.
	<-p.exited
}

// Stop sends SIGTERM and returns the exit code.
func (p *Process) Stop() int {
	p.t.Helper()
	p.Signal(syscall.SIGTERM)
	return p.Wait()
}

// Wait waits for the process to end and returns its exit code.
func (p *Process) Wait() int {
	p.t.Helper()
	select {
	case <-p.exited:
	case <-time.After(waitTimeout):
		p.t.Fatalf("%s did not exit within %s:\n%s", p.command.Path, waitTimeout, p.Stderr())
	}
	return p.command.ProcessState.ExitCode()
}

// Stdout returns the standard output so far.
func (p *Process) Stdout() string { return p.stdout.String() }

// Stderr returns the standard error so far.
func (p *Process) Stderr() string { return p.stderr.String() }

// PeakRSS returns the peak resident set size of the running process, in bytes. It reads /proc, and skips the test where
// that is unavailable.
func (p *Process) PeakRSS() int64 {
	p.t.Helper()
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.command.Process.Pid))
	if err != nil {
		SkipMissing(p.t, err)
	}
	match := regexp.MustCompile(`VmHWM:\s*(\d+) kB`).FindSubmatch(status)
	if match == nil {
		SkipMissing(p.t, fmt.Errorf("the status of %s has no VmHWM", p.command.Path))
	}
	kilobytes, _ := strconv.ParseInt(string(match[1]), 10, 64)
	return kilobytes << 10
}

// syncBuffer is a buffer that can be read while a process writes to it.
type syncBuffer struct {
	mu     sync.Mutex
	buffer bytes.Buffer
}

func (b *syncBuffer) Write(data []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.buffer.Write(data)
}

func (b *syncBuffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.buffer.String()
}

// WaitUntil polls condition until it returns true, and fails the test after a timeout.
func WaitUntil(t testing.TB, description string, condition func() bool) {
	t.Helper()
	for deadline := time.Now().Add(waitTimeout / 3); !condition(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("timed out waiting until %s", description)
		}
	}
}
