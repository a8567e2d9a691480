package userpool

import (
	"syscall"

	"golang.org/x/sys/windows"
)

// newDetachedProcAttr detaches the pool from the console, so that control and close events do not reach it.
func newDetachedProcAttr() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{CreationFlags: windows.DETACHED_PROCESS | windows.CREATE_NEW_PROCESS_GROUP}
}
