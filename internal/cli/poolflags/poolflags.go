// Package poolflags declares the flags that configure a worker: Add declares all of them, and Retention is the value
// type of --retention. It is separate from cli so that commands without a worker do not link the NATS server.
package poolflags

import (
	"errors"
	"math"
	"strconv"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/pflag"

	"github.com/secateur/secateur/internal/bootstrap"
	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/textfmt"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/internal/worker"
)

const (
	defaultDataDir = "secateur-data"
	// defaultRetention is the minimum time for which idle sessions and audit events are stored, unless --retention is
	// set.
	defaultRetention = 30 * 24 * time.Hour
)

// Add declares the storage and limit flags, and binds them to options.
func Add(flags *pflag.FlagSet, options *bootstrap.Options) {
	options.DefaultDataDir, options.Limits = defaultDataDir, worker.DefaultLimits
	flags.StringVar(&options.DataDir, "data-dir", "", "`directory` of the embedded server's data (default: store_dir of --nats-config, else ./"+defaultDataDir+")")
	flags.StringVar(&options.NATSConfig, "nats-config", "", "configuration `file` for the embedded NATS server")
	flags.VarPF((*invertedBool)(&options.DiscardBodies), "store-bodies", "", "store message bodies; with =false, store only descriptors and decisions").NoOptDefVal = "true"
	options.Retention = defaultRetention
	flags.Var((*Retention)(&options.Retention), "retention", "minimum retention of idle sessions and audit events; 0 is unlimited")
	flags.IntVar(&options.Shards, "shards", 0, "number of log streams (default: the cluster's, or 1 for a new one)")
	flags.IntVar(&options.Replicas, "replicas", 0, "number of replicas of each stream that the worker creates (default 1)")
	flags.IntVar(&options.Limits.MaxRequests, "max-requests", options.Limits.MaxRequests, "maximum number of in-flight requests; one session may use a quarter")
	flags.Var((*byteSize)(&options.Limits.MaxRequestBytes), "max-request-bytes", "maximum total size of in-flight requests; one session may use half")
	flags.Var((*byteSize)(&options.Limits.MaxCacheBytes), "cache-bytes", "memory limit of the session state cache")
}

// invertedBool is a boolean flag that stores its negation, so the zero bootstrap.Options stores bodies.
type invertedBool bool

func (b *invertedBool) String() string   { return strconv.FormatBool(!bool(*b)) }
func (b *invertedBool) Type() string     { return "bool" }
func (b *invertedBool) IsBoolFlag() bool { return true }

func (b *invertedBool) Set(text string) error {
	value, err := strconv.ParseBool(text)
	if err != nil {
		return errors.New("expected true or false")
	}
	*b = invertedBool(!value)
	return nil
}

// Retention is a pflag.Value for a duration such as 30d or 12h. Zero means unlimited.
type Retention time.Duration

func (r *Retention) String() string { return textfmt.FormatDuration(time.Duration(*r)) }
func (r *Retention) Type() string   { return "duration" }

func (r *Retention) Set(text string) error {
	durationMs, ok := settings.ParseDuration(wire.Duration(text))
	// ParseDuration reads a bare number as minutes. Require a unit, because sessions would expire early if the user meant days.
	isUnitMissing := durationMs > 0 && !strings.ContainsAny(text, "dhms")
	isOverflow := durationMs > math.MaxInt64/int64(time.Millisecond)
	if !ok || isUnitMissing || isOverflow {
		return errors.New("expected a duration such as 30d or 12h, or 0 for unlimited")
	}
	*r = Retention(time.Duration(durationMs) * time.Millisecond)
	return nil
}

// byteSize is a pflag.Value for a positive size such as 64MiB.
type byteSize int

func (s *byteSize) String() string { return strings.ReplaceAll(humanize.IBytes(uint64(*s)), " ", "") }
func (s *byteSize) Type() string   { return "size" }

func (s *byteSize) Set(text string) error {
	sizeBytes, err := humanize.ParseBytes(text)
	if err != nil || sizeBytes == 0 || sizeBytes > math.MaxInt {
		return errors.New("expected a size such as 64MiB")
	}
	*s = byteSize(sizeBytes)
	return nil
}
