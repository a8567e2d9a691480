//go:build unix

package launcher

import (
	"errors"
	"os"
	"os/signal"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"
)

// terminalSignals are sent by a terminal to its entire foreground process group, which includes the agent.
var terminalSignals = []os.Signal{syscall.SIGINT, syscall.SIGQUIT, syscall.SIGTSTP, syscall.SIGWINCH}

var agentSignals = append([]os.Signal{syscall.SIGTERM, syscall.SIGHUP, syscall.SIGUSR1, syscall.SIGUSR2}, terminalSignals...)

// forwardSignal skips signals that the terminal has already delivered, because most agents exit on a second Ctrl-C.
func forwardSignal(agent *os.Process, sig os.Signal) {
	if !slices.Contains(terminalSignals, sig) || !isInForeground() {
		_ = agent.Signal(sig) // The agent may have exited.
	}
}

func isInForeground() bool {
	terminal, err := os.Open("/dev/tty")
	if err != nil {
		return false
	}
	defer terminal.Close()
	foregroundGroupID, err := unix.IoctlGetInt(int(terminal.Fd()), unix.TIOCGPGRP)
	return err == nil && foregroundGroupID == syscall.Getpgrp()
}

// waitForExit returns the agent's exit code, or 128 plus the number of the terminating signal. When the agent is
// suspended in the foreground, waitForExit stops this process too, because the shell monitors only its direct child.
func waitForExit(agent *os.Process) (exitCode int, err error) {
	continueSignals := make(chan os.Signal, 1)
	signal.Notify(continueSignals, syscall.SIGCONT)
	defer signal.Stop(continueSignals)
	for {
		var status syscall.WaitStatus
		switch _, err := syscall.Wait4(agent.Pid, &status, syscall.WUNTRACED, nil); {
		case errors.Is(err, syscall.EINTR):
		case err != nil:
			return 1, err
		case status.Exited():
			return status.ExitStatus(), nil
		case status.Signaled():
			return 128 + int(status.Signal()), nil
		case isInForeground():
			select {
			case <-continueSignals: // Discard a stale SIGCONT.
			default:
			}
			if syscall.Kill(os.Getpid(), syscall.SIGSTOP) == nil {
				<-continueSignals
			}
			_ = agent.Signal(syscall.SIGCONT) // The agent may have exited.
		}
	}
}
