package bench

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/secateur/secateur/internal/natsserver"
)

// hostGroup manages the child processes of a benchmark. The first process runs a NATS server. The floor handler runs in
// the first worker's process.
type hostGroup struct {
	Options
	dir, url           string
	processes, workers []*process
}

type process struct {
	command  *exec.Cmd
	requests io.WriteCloser
	replies  *json.Decoder
}

func startHosts(ctx context.Context, options Options) (_ *hostGroup, err error) {
	group := &hostGroup{Options: options}
	if group.dir, err = os.MkdirTemp("", "secateur-bench-"); err != nil {
		return nil, err
	}
	if err := group.start(ctx); err != nil {
		return nil, errors.Join(err, group.stop())
	}
	return group, nil
}

func (h *hostGroup) start(ctx context.Context) error {
	configPaths, err := h.writeConfigs()
	if err != nil {
		return err
	}
	for i, configPath := range configPaths {
		server, err := h.spawnProcess(ctx)
		if err != nil {
			return err
		}
		reply, err := server.sendRequest(hostRequest{ServerConfigPath: configPath})
		if err != nil {
			return err
		}
		if i == 0 {
			h.url = reply.URL
		}
	}
	if !h.IsolateFirstWorker {
		h.workers = []*process{h.processes[0]}
	}
	for len(h.workers) < h.WorkerCount {
		worker, err := h.spawnProcess(ctx)
		if err != nil {
			return err
		}
		h.workers = append(h.workers, worker)
	}
	if err := h.replaceWorkers(); err != nil {
		return err
	}
	_, err = h.workers[0].sendRequest(hostRequest{StartFloor: true, URL: h.url, ReplicaCount: h.ReplicaCount})
	return err
}

// writeConfigs writes a configuration file for each server, and returns the paths.
func (h *hostGroup) writeConfigs() (paths []string, err error) {
	routes, err := natsserver.FindRouteAddresses(h.ReplicaCount)
	if err != nil {
		return nil, err
	}
	for i, route := range routes {
		name := fmt.Sprint("node", i)
		jetStreamConfig := fmt.Sprintf("store_dir: %q", filepath.Join(h.dir, name))
		if h.SyncAlways {
			jetStreamConfig += ", sync_interval: always"
		}
		config := fmt.Sprintf("server_name: %s\njetstream { %s }\n", name, jetStreamConfig)
		if len(routes) > 1 {
			config += fmt.Sprintf(`cluster { name: bench, listen: %q, routes: ["nats://%s"] }`, route, strings.Join(routes, `", "nats://`))
		}
		paths = append(paths, filepath.Join(h.dir, name+".conf"))
		if err := os.WriteFile(paths[i], []byte(config+"\n"), 0o600); err != nil {
			return nil, err
		}
	}
	return paths, nil
}

func (h *hostGroup) spawnProcess(ctx context.Context) (*process, error) {
	command := exec.CommandContext(ctx, h.Command[0], h.Command[1:]...)
	command.Stderr = os.Stderr
	requests, requestsErr := command.StdinPipe()
	replies, repliesErr := command.StdoutPipe()
	if err := errors.Join(requestsErr, repliesErr); err != nil {
		return nil, err
	}
	if err := command.Start(); err != nil {
		return nil, err
	}
	child := &process{command, requests, json.NewDecoder(replies)}
	h.processes = append(h.processes, child)
	return child, nil
}

func (p *process) sendRequest(request hostRequest) (reply hostReply, err error) {
	if err = json.NewEncoder(p.requests).Encode(request); err == nil {
		err = p.replies.Decode(&reply)
	}
	if err != nil {
		return hostReply{}, fmt.Errorf("send request to benchmark host process: %w", err)
	}
	return reply, nil
}

// replaceWorkers restarts all workers with empty session caches. All workers stop before any starts, so no session is
// handed over to a new worker.
func (h *hostGroup) replaceWorkers() error {
	for _, request := range []hostRequest{{StopWorker: true}, {StartWorker: true, URL: h.url, ShardCount: h.ShardCount, ReplicaCount: h.ReplicaCount}} {
		for _, worker := range h.workers {
			if _, err := worker.sendRequest(request); err != nil {
				return err
			}
		}
	}
	return h.waitForMemberList()
}

// stop terminates the processes in reverse start order, because workers need the servers while they drain. It then
// removes the temporary directory.
func (h *hostGroup) stop() (err error) {
	for _, child := range slices.Backward(h.processes) {
		err = errors.Join(err, child.requests.Close(), child.command.Wait())
	}
	return errors.Join(err, os.RemoveAll(h.dir))
}
