package launcher

import (
	"errors"
	"io/fs"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
)

// The exit codes that a shell uses for a command that it cannot start.
const exitCannotExecute, exitNotFound = 126, 127

// CheckProgram looks up the program before any setup, and returns the exit code and error that Run would return if the
// program is missing or not executable.
func (a *Agent) CheckProgram() (exitCode int, err error) {
	_, err = exec.LookPath(a.program)
	return mapStartErrorToExitCode(err), err
}

// Run starts the agent on this process's terminal, forwards signals to it, and returns its exit code by shell
// conventions. A non-nil error means that the agent did not start.
func (a *Agent) Run() (exitCode int, err error) {
	command := exec.Command(a.program, a.args...)
	command.Env, command.Stdin, command.Stdout, command.Stderr = a.buildEnvironment(), os.Stdin, os.Stdout, os.Stderr
	command.SysProcAttr = newAgentProcAttr()
	// Linux sends the parent-death signal when the thread that started the child exits.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()

	signals := make(chan os.Signal, len(agentSignals))
	for _, sig := range agentSignals {
		// An ignored signal, as under nohup, must remain ignored in the agent.
		if !signal.Ignored(sig) {
			signal.Notify(signals, sig)
		}
	}
	defer signal.Stop(signals)
	if err := command.Start(); err != nil {
		return mapStartErrorToExitCode(err), err
	}
	done := make(chan struct{})
	defer close(done)
	go func() {
		for {
			select {
			case sig := <-signals:
				forwardSignal(command.Process, sig)
			case <-done:
				return
			}
		}
	}()
	return waitForExit(command.Process)
}

func mapStartErrorToExitCode(err error) int {
	switch {
	case err == nil:
		return 0
	case errors.Is(err, exec.ErrNotFound), errors.Is(err, fs.ErrNotExist):
		return exitNotFound
	}
	return exitCannotExecute
}
