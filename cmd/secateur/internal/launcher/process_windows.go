package launcher

import (
	"os"
	"syscall"
)

// The console sends both signals to every attached process, so the launcher only has to catch them to keep running.
var agentSignals = []os.Signal{os.Interrupt, syscall.SIGTERM}

func forwardSignal(*os.Process, os.Signal) {}

func waitForExit(agent *os.Process) (exitCode int, err error) {
	state, err := agent.Wait()
	if err != nil {
		return 1, err
	}
	return state.ExitCode(), nil
}
