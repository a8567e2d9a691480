package main

import (
	"encoding/json"
	"fmt"
	"io"
	"os"
	"text/tabwriter"

	"github.com/spf13/cobra"

	"github.com/secateur/secateur/cmd/secateur/internal/bench"
	"github.com/secateur/secateur/internal/cli"
	"github.com/secateur/secateur/internal/synthetic"
	"github.com/secateur/secateur/internal/usageerr"
	"github.com/secateur/secateur/internal/wire"
)

const (
	benchHostCommandName     = "host"
	defaultBenchHistoryBytes = 1_000_000
)

func newBenchCommand() *cobra.Command {
	var options bench.Options
	var asJSON bool
	var dumpPath string
	command := &cobra.Command{
		Use:   "bench [FILE]",
		Short: "Benchmark the client against a temporary pool in another process",
		Long: `Benchmark the client against a temporary pool in another process.

FILE contains a history in the openclaw format: a JSON array, or one message per line.
Without FILE, a generated history of 1 MB is used. Each caller uploads the full
history, so the temporary directory needs disk space for --callers copies.`,
		Example: "  secateur bench --json session.jsonl",
		Args:    cli.Args("[FILE]"),
		RunE: func(command *cobra.Command, args []string) error {
			if min(options.CallerCount, options.WorkerCount, options.ShardCount) < 1 || options.ReplicaCount != 1 && options.ReplicaCount != 3 {
				return usageerr.Errorf("--callers, --workers and --shards must be at least 1, and --replicas 1 or 3; got %d, %d, %d and %d",
					options.CallerCount, options.WorkerCount, options.ShardCount, options.ReplicaCount)
			}
			history, err := loadBenchHistory(args)
			if err != nil {
				return err
			}
			executablePath, err := os.Executable()
			if err != nil {
				return err
			}
			options.Command = []string{executablePath, command.Name(), benchHostCommandName}
			options.OnPhase = func(phase string) { command.PrintErrln("timing", phase) }
			result, view, err := bench.Run(command.Context(), history, options)
			if err == nil && dumpPath != "" {
				err = os.WriteFile(dumpPath, wire.Messages(view).AppendJSON(nil), 0o600)
			}
			switch {
			case err != nil:
				return err
			case asJSON:
				return json.NewEncoder(command.OutOrStdout()).Encode(result)
			}
			return writeBenchResult(command.OutOrStdout(), result)
		},
	}
	flags := command.Flags()
	flags.BoolVar(&asJSON, "json", false, "print the result as one flat JSON object")
	flags.StringVar(&dumpPath, "dump", "", "write the pruned view to this `file`, as a JSON array")
	flags.IntVar(&options.CallerCount, "callers", 64, "number of sessions, and of concurrent callers in the throughput phase")
	flags.IntVar(&options.WorkerCount, "workers", 1, "number of worker processes")
	flags.BoolVar(&options.IsolateFirstWorker, "apart", false, "run the first worker in a separate process instead of the server's process")
	flags.IntVar(&options.ShardCount, "shards", 1, "number of log streams")
	flags.IntVar(&options.ReplicaCount, "replicas", 1, "number of servers, each with a replica of every stream: 1 or 3")
	flags.BoolVar(&options.SyncAlways, "sync-always", false, "run the servers with sync_interval: always")
	command.AddCommand(&cobra.Command{Use: benchHostCommandName, Hidden: true, RunE: func(command *cobra.Command, _ []string) error {
		return bench.RunHost(command.Context(), command.InOrStdin(), command.OutOrStdout())
	}})
	return command
}

func loadBenchHistory(args []string) ([][]byte, error) {
	if len(args) == 0 {
		return synthetic.GenerateSession(1, defaultBenchHistoryBytes), nil
	}
	file, err := os.Open(args[0])
	if err != nil {
		return nil, err
	}
	defer file.Close()
	history, err := bench.ReadHistory(file)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", args[0], err)
	}
	return history, nil
}

func writeBenchResult(output io.Writer, result bench.Result) error {
	table := tabwriter.NewWriter(output, 0, 0, 2, ' ', 0)
	fmt.Fprintf(table, "%d bytes in %d messages, %d of them edited in a window of %d tokens\n\n", result.HistoryBytes, result.MessageCount, result.EditCount, result.ContextWindow)
	fmt.Fprintln(table, "CALL\tMEDIAN MS\tP99 MS")
	writeRow := func(operation string, medianMs, p99Ms float64) {
		fmt.Fprintf(table, "%s\t%.3f\t%.3f\n", operation, medianMs, p99Ms)
	}
	writeRow("first upload", result.UploadMs, result.UploadP99Ms)
	writeRow("round", result.RoundMs, result.RoundP99Ms)
	writeRow("cold worker", result.ColdWorkerMs, result.ColdWorkerP99Ms)
	writeRow("warm", result.WarmMs, result.WarmP99Ms)
	writeRow("append", result.AppendMs, result.AppendP99Ms)
	writeRow("floor", result.FloorMs, result.FloorP99Ms)
	writeRow("agent's turn 300", result.ShortSessionTurnMs, result.ShortSessionTurnP99Ms)
	writeRow("agent's turn 3,000", result.LongSessionTurnMs, result.LongSessionTurnP99Ms)
	fmt.Fprintf(table, "\nAn agent's turn stores %d bytes at 300 turns, and %d at 3,000", result.ShortSessionTurnBytes, result.LongSessionTurnBytes)
	fmt.Fprintf(table, "\n%.0f appends per second, %.0f%% of the floor's %.0f\n", result.AppendsPerSecond, 100*result.AppendsPerSecond/result.FloorPerSecond, result.FloorPerSecond)
	fmt.Fprintf(table, "each append uses %.3f ms of CPU across all processes, and reads %.2f records\n", result.CPUMsPerRequest, result.RecordsReadPerRequest)
	return table.Flush()
}
