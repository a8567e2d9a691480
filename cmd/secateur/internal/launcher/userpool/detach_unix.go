//go:build unix

package userpool

import "syscall"

// newDetachedProcAttr starts the pool in a new session, so that terminal signals and hangups do not reach it.
func newDetachedProcAttr() *syscall.SysProcAttr { return &syscall.SysProcAttr{Setsid: true} }
