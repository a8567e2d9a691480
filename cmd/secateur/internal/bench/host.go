package bench

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"strings"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/rs/zerolog"

	"github.com/secateur/secateur/internal/bootstrap"
	"github.com/secateur/secateur/internal/natsserver"
)

const (
	floorRequestPrefix = "floor.request."
	floorAppendPrefix  = "floor.append."
)

// hostRequest is one JSON line on a host's standard input. The zero value only requests a hostReply.
type hostRequest struct {
	// ServerConfigPath, if not empty, is the configuration file of a NATS server to start.
	ServerConfigPath string `json:"Serve"`
	// A started worker or floor handler connects to the host's in-process server if there is one, and otherwise to URL.
	StartWorker, StopWorker bool
	StartFloor              bool `json:"Floor"`
	URL                     string
	ShardCount              int `json:"Shards"`
	ReplicaCount            int `json:"Replicas"`
}

// hostReply is a host's reply to each hostRequest.
type hostReply struct {
	// URL is the address of the server that the request started.
	URL      string
	Counters processCounters `json:"Counts"`
}

type host struct {
	server  *natsserver.Server
	worker  *bootstrap.Member
	metrics *prometheus.Registry
}

// RunHost is the main loop of a benchmark's child process. It handles each hostRequest and writes a hostReply, until
// requests reaches EOF.
func RunHost(ctx context.Context, requests io.Reader, replies io.Writer) (err error) {
	localHost := host{metrics: newRegistry()}
	defer func() {
		if err = errors.Join(err, localHost.stopWorker()); localHost.server != nil {
			err = errors.Join(err, localHost.server.Close())
		}
	}()
	for decoder := json.NewDecoder(requests); decoder.More(); {
		var request hostRequest
		if err := decoder.Decode(&request); err != nil {
			return err
		}
		if err := localHost.handleRequest(ctx, &request); err != nil {
			return err
		}
		counters, err := readCounters(localHost.metrics)
		if err != nil {
			return err
		}
		if err := json.NewEncoder(replies).Encode(hostReply{request.URL, counters}); err != nil {
			return err
		}
	}
	return nil
}

func (h *host) handleRequest(ctx context.Context, request *hostRequest) (err error) {
	switch {
	case request.ServerConfigPath != "":
		if h.server, err = natsserver.Start(natsserver.Options{ConfigFile: request.ServerConfigPath, Listen: "127.0.0.1:0", Log: zerolog.Nop()}); err == nil {
			request.URL = h.server.URL()
		}
		return err
	case request.StopWorker:
		return h.stopWorker()
	case !request.StartWorker && !request.StartFloor:
		return nil
	}
	var options []nats.Option
	if h.server != nil {
		options = h.server.InProcessOptions()
	}
	conn, err := nats.Connect(request.URL, options...)
	if err != nil {
		return err
	}
	if request.StartFloor {
		return serveFloor(ctx, conn, request.ReplicaCount)
	}
	h.worker, err = bootstrap.Start(ctx, bootstrap.Options{Conn: conn, Shards: request.ShardCount, Replicas: request.ReplicaCount, Log: zerolog.Nop(), Metrics: h.metrics})
	return err
}

func (h *host) stopWorker() error {
	if h.worker == nil {
		return nil
	}
	worker := h.worker
	h.worker = nil
	defer worker.Conn().Close()
	return worker.Close()
}

// serveFloor starts a handler that does the minimum work of a worker: one uncompressed compare-and-set append of the
// request's bytes, and an empty reply.
func serveFloor(ctx context.Context, conn *nats.Conn, replicaCount int) error {
	js, err := jetstream.New(conn)
	if err != nil {
		return err
	}
	if _, err := js.CreateStream(ctx, jetstream.StreamConfig{Name: "FLOOR", Subjects: []string{floorAppendPrefix + "*"}, Replicas: replicaCount}); err != nil {
		return err
	}
	appendAndReply := func(request *nats.Msg, lastSequence uint64) uint64 {
		subject := floorAppendPrefix + strings.TrimPrefix(request.Subject, floorRequestPrefix)
		for {
			ack, err := js.Publish(ctx, subject, request.Data, jetstream.WithExpectLastSequencePerSubject(lastSequence))
			const writeInFlightCode = 10164 // A replicated stream can return this code even to a single writer.
			if apiErr, ok := errors.AsType[*jetstream.APIError](err); ok && apiErr.ErrorCode == writeInFlightCode {
				continue
			}
			if err != nil {
				_ = request.Respond([]byte(err.Error())) // If Respond also fails, the caller times out.
				return lastSequence
			}
			_ = request.Respond(nil)
			return ack.Sequence
		}
	}
	queueBySubject := map[string]chan *nats.Msg{}
	_, err = conn.Subscribe(floorRequestPrefix+"*", func(request *nats.Msg) {
		requests := queueBySubject[request.Subject]
		if requests == nil {
			requests = make(chan *nats.Msg, 1)
			queueBySubject[request.Subject] = requests
			go func() {
				var lastSequence uint64
				for request := range requests {
					lastSequence = appendAndReply(request, lastSequence)
				}
			}()
		}
		requests <- request
	})
	return errors.Join(err, conn.Flush())
}
