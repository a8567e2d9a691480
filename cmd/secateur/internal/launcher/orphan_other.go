//go:build !linux

package launcher

import "syscall"

// newAgentProcAttr sets no parent-death signal here: if this process is killed, the agent keeps running and its requests fail.
func newAgentProcAttr() *syscall.SysProcAttr { return nil }
