package launcher

import "syscall"

// newAgentProcAttr makes the kernel send SIGTERM to the agent if this process is killed, because the agent then has no
// proxy.
func newAgentProcAttr() *syscall.SysProcAttr { return &syscall.SysProcAttr{Pdeathsig: syscall.SIGTERM} }
