// Package settingsstatus lets a command query the running workers and proxies for their effective pool settings.
// QueryProcesses broadcasts a query, and each process that called StartResponder replies with a Status. Settings
// propagation does not depend on this package: workers also poll the settings.
package settingsstatus

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nuid"

	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/wire"
)

// Responses use a fixed subject, so that a requester cannot choose the subject on which a worker or proxy publishes.
const (
	querySubject  = "secateur.settings.ask"
	statusSubject = "secateur.settings.tell"
)

const (
	// The number of responders is unknown. QueryProcesses waits up to responseTimeout for the first worker, and then
	// idleTimeout after each response.
	responseTimeout = 3 * time.Second
	idleTimeout     = 300 * time.Millisecond
	// maxShadowedKeys keeps a Status within one NATS message.
	maxShadowedKeys = 200
)

type statusQuery struct {
	ID       string            `json:"id"`
	Settings settings.Defaults `json:"settings"`
}

// Status is the response of one process.
type Status struct {
	ID string `json:"id"`
	// ProcessName has the form "worker host:1234".
	ProcessName string `json:"from"`
	// Version is the settings version that a worker has applied, or nil for a proxy.
	Version *uint64 `json:"version,omitempty"`
	// ShadowedByFile and ShadowedByRequests describe the pool settings that are overridden by the process's local
	// settings and by recent requests.
	ShadowedByFile     []string `json:"byFile,omitempty"`
	ShadowedByRequests []string `json:"byRequests,omitempty"`
}

// StartResponder responds to queries with the result of buildStatus until stop is called. A NATS user without the
// required permissions sends no response.
func StartResponder(nc *nats.Conn, processKind string, buildStatus func(pool *settings.Defaults) Status) (stop func()) {
	host, _ := os.Hostname() // the host name is only a label
	subscription, err := nc.Subscribe(querySubject, func(msg *nats.Msg) {
		var query statusQuery
		if wire.JSON.Unmarshal(msg.Data, &query) != nil {
			return
		}
		status := buildStatus(&query.Settings)
		status.ID, status.ProcessName = query.ID, fmt.Sprintf("%s %s:%d", processKind, host, os.Getpid())
		status.ShadowedByFile, status.ShadowedByRequests = status.ShadowedByFile[:min(len(status.ShadowedByFile), maxShadowedKeys)], status.ShadowedByRequests[:min(len(status.ShadowedByRequests), maxShadowedKeys)]
		if data, err := wire.JSON.Marshal(&status); err == nil {
			_ = nc.Publish(statusSubject, data) // the requester reports how many responses it received
		}
	})
	if err != nil {
		return func() {}
	}
	stop = func() { _ = subscription.Unsubscribe() } // fails only if the subscription has already ended
	if nc.IsConnected() && nc.FlushTimeout(responseTimeout) == nil {
		if err := nc.LastError(); errors.Is(err, nats.ErrPermissionViolation) && strings.Contains(err.Error(), querySubject) {
			stop() // otherwise the server rejects the subscription on each reconnection
		}
	}
	return stop
}

// QueryProcesses makes every worker reload the pool's settings immediately, and returns the statuses of the workers and
// proxies that respond.
func QueryProcesses(ctx context.Context, nc *nats.Conn, pool *settings.Defaults) ([]Status, error) {
	query := statusQuery{ID: nuid.Next(), Settings: *pool}
	data, err := wire.JSON.Marshal(&query)
	if err != nil {
		return nil, err
	}
	subscription, err := nc.SubscribeSync(statusSubject)
	if err != nil {
		return nil, err
	}
	defer func() { _ = subscription.Unsubscribe() }() // fails only on a closed connection
	if err := nc.Publish(querySubject, data); err != nil {
		return nil, err
	}
	var statuses []Status
	for deadline, hasWorkerStatus := time.Now().Add(responseTimeout), false; ; {
		receiveCtx, cancel := context.WithDeadline(ctx, deadline)
		msg, err := subscription.NextMsgWithContext(receiveCtx)
		cancel()
		if err != nil {
			return statuses, context.Cause(ctx)
		}
		var status Status
		if wire.JSON.Unmarshal(msg.Data, &status) != nil || status.ID != query.ID {
			continue
		}
		statuses = append(statuses, status)
		if hasWorkerStatus = hasWorkerStatus || status.Version != nil; hasWorkerStatus {
			deadline = time.Now().Add(idleTimeout)
		}
	}
}
