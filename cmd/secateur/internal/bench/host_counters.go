package bench

import (
	"errors"
	"fmt"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
)

// processCounters holds the cumulative metrics of one process, or their sum over several processes.
type processCounters struct {
	CPUSeconds       float64
	LoadCount        float64 `json:"Loads"`
	RecordsReadCount float64 `json:"RecordsRead"`
	// PoolWorkerCount is the sum of the sizes of the workers' member lists.
	PoolWorkerCount float64 `json:"PoolWorkers"`
}

func (c *processCounters) add(operand processCounters, sign float64) {
	c.CPUSeconds += sign * operand.CPUSeconds
	c.LoadCount += sign * operand.LoadCount
	c.RecordsReadCount += sign * operand.RecordsReadCount
	c.PoolWorkerCount += sign * operand.PoolWorkerCount
}

func newRegistry() *prometheus.Registry {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	return registry
}

func readCounters(registry *prometheus.Registry) (counters processCounters, err error) {
	fieldByMetric := map[string]*float64{
		"process_cpu_seconds_total":          &counters.CPUSeconds,
		"secateur_worker_loads_total":        &counters.LoadCount,
		"secateur_worker_records_read_total": &counters.RecordsReadCount,
		"secateur_worker_pool_workers":       &counters.PoolWorkerCount,
	}
	families, err := registry.Gather()
	for _, family := range families {
		if field := fieldByMetric[family.GetName()]; field != nil {
			for _, metric := range family.GetMetric() {
				*field += metric.GetCounter().GetValue() + metric.GetGauge().GetValue()
			}
		}
	}
	return counters, err
}

// sumCounters sums the counters of all child processes and of this process, which runs the callers.
func (h *hostGroup) sumCounters() (processCounters, error) {
	totals, err := readCounters(newRegistry())
	for _, child := range h.processes {
		reply, requestErr := child.sendRequest(hostRequest{})
		totals.add(reply.Counters, 1)
		err = errors.Join(err, requestErr)
	}
	return totals, err
}

// accumulateCounters calls action, and adds to totals the change in all processes' counters during the call.
func (h *hostGroup) accumulateCounters(totals *processCounters, action func() error) error {
	startCounters, err := h.sumCounters()
	if err == nil {
		err = action()
	}
	if err != nil {
		return err
	}
	endCounters, err := h.sumCounters()
	totals.add(endCounters, 1)
	totals.add(startCounters, -1)
	return err
}

// waitForMemberList polls until every worker's member list contains all workers, so no session changes its preferred
// worker during a measurement.
func (h *hostGroup) waitForMemberList() error {
	for deadline := time.Now().Add(callTimeout); time.Now().Before(deadline); time.Sleep(10 * time.Millisecond) {
		if totals, err := h.sumCounters(); err != nil || int(totals.PoolWorkerCount) == h.WorkerCount*h.WorkerCount {
			return err
		}
	}
	return fmt.Errorf("member lists did not include all %d workers within %s", h.WorkerCount, callTimeout)
}
