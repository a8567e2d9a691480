package main

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"time"
)

const (
	proxyAddress = "127.0.0.1:8787" // The port is free, because the network namespace is private.
	cacheTTL     = 10 * time.Second
)

// startProxy starts a proxy with the settings file config and with extraArgs, and returns when it listens.
func startProxy(program, dir, upstreamURL, config string, extraArgs ...string) (stop func(), err error) {
	if err := writeFiles(dir, map[string]string{"pruning.json5": config}); err != nil {
		return nil, err
	}
	logFile, err := os.Create(filepath.Join(dir, "proxy.log"))
	if err != nil {
		return nil, err
	}
	defer logFile.Close()
	command := exec.Command(program, "proxy", "--listen", proxyAddress, "--anthropic-url", upstreamURL, "--openai-url", upstreamURL,
		"--config", "pruning.json5", "--data-dir", "data", "--deadline", "20s", "--log-level", "debug")
	command.Args = append(command.Args, extraArgs...)
	command.Dir, command.Stderr = dir, logFile
	if err := command.Start(); err != nil {
		return nil, err
	}
	exited := make(chan struct{})
	go func() {
		_ = command.Wait() // proxy.log records the cause of an exit.
		close(exited)
	}()
	stop = func() {
		_ = command.Process.Signal(syscall.SIGTERM) // The process may have exited already.
		<-exited
	}
	for deadline := time.After(time.Minute); ; {
		select {
		case <-exited:
			return nil, fmt.Errorf("start proxy: process exited; see %s", logFile.Name())
		case <-deadline:
			stop()
			return nil, fmt.Errorf("start proxy: not listening after 1 minute; see %s", logFile.Name())
		case <-time.After(100 * time.Millisecond):
			if conn, err := net.Dial("tcp", proxyAddress); err == nil {
				_ = conn.Close()
				return stop, nil
			}
		}
	}
}
