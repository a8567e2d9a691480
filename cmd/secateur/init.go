package main

import (
	"context"
	"fmt"
	"io"
	"text/tabwriter"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/spf13/cobra"

	"github.com/secateur/secateur/internal/cli"
	"github.com/secateur/secateur/internal/cli/poolflags"
	"github.com/secateur/secateur/internal/natsutil"
	"github.com/secateur/secateur/internal/store"
	"github.com/secateur/secateur/internal/textfmt"
	"github.com/secateur/secateur/internal/usageerr"
)

func newInitCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "init",
		Short: "Create or update the pool's streams and buckets",
		Long: `Create the pool's missing streams and buckets, and update the existing ones. Values without a flag
are unchanged, so the command is idempotent. A size has the form 500MB or 2TiB, or is "unlimited".`,
		Example: "  secateur init --replicas 3 --shards 4 --max-log-bytes 200GiB --nats-user admin",
		Args:    cli.Args(),
	}
	var requestedLayout store.Layout
	flags := cmd.Flags()
	flags.IntVar(&requestedLayout.ReplicaCount, "replicas", 0, "`number` of replicas of each stream and bucket, from 1 to 5 (initially 1)")
	flags.IntVar(&requestedLayout.ShardCount, "shards", 0, "`number` of log streams, fixed once they contain data (initially 1)")
	flags.Var((*cli.ByteLimit)(&requestedLayout.MaxLogBytes), "max-log-bytes", "maximum `size` of each log stream")
	flags.Var((*cli.ByteLimit)(&requestedLayout.MaxBlobBytes), "max-blob-bytes", "maximum `size` of each shard's store for large bodies and snapshots")
	flags.Var((*cli.ByteLimit)(&requestedLayout.MaxStateBytes), "max-state-bytes", "maximum `size` of the KV bucket")
	flags.Var((*cli.ByteLimit)(&requestedLayout.MaxFragmentBytes), "max-fragment-bytes", "maximum `size` of the store for uploads in progress")
	// The flag is not named --retention, because SECATEUR_RETENTION in a worker's environment would then set it.
	var retention poolflags.Retention
	flags.Var(&retention, "pool-retention", "shorten the pool's retention of idle sessions to this duration; a worker with a longer --retention raises it again")
	flags.Lookup("pool-retention").DefValue = "" // Hide the default in the help text: without the flag the retention is unchanged.
	connector := addConnectionFlags(cmd, natsutil.DefaultURL)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if flags.Changed("replicas") && (requestedLayout.ReplicaCount < 1 || requestedLayout.ReplicaCount > 5) {
			return usageerr.Errorf("--replicas must be from 1 to 5, got %d", requestedLayout.ReplicaCount)
		}
		if flags.Changed("shards") && (requestedLayout.ShardCount < 1 || requestedLayout.ShardCount > store.MaxShards) {
			return usageerr.Errorf("--shards must be from 1 to %d, got %d", store.MaxShards, requestedLayout.ShardCount)
		}
		return connector.withConn(cmd, func(ctx context.Context, nc *nats.Conn) error {
			layout, err := store.Provision(ctx, nc, requestedLayout)
			if err != nil {
				return err
			}
			if err := writeLayout(cmd.OutOrStdout(), layout); err != nil || !flags.Changed("pool-retention") {
				return err
			}
			return setRetention(ctx, cmd.OutOrStdout(), nc, time.Duration(retention))
		})
	}
	return cmd
}

func setRetention(ctx context.Context, output io.Writer, nc *nats.Conn, retention time.Duration) error {
	sessionStore, err := store.Open(ctx, nc)
	if err != nil {
		return err
	}
	previousText := "not set"
	if previousRetention, found := sessionStore.ReadRetention(ctx); found {
		previousText = textfmt.FormatRetention(previousRetention)
	}
	if err := sessionStore.SetRetention(ctx, retention); err != nil {
		return fmt.Errorf("set pool retention to %s: %w", retention, err)
	}
	_, err = fmt.Fprintf(output, "The pool's retention was %s, and is now %s.\n", previousText, textfmt.FormatRetention(retention))
	return err
}

func writeLayout(output io.Writer, layout store.Layout) error {
	table := tabwriter.NewWriter(output, 0, 0, 2, ' ', 0)
	fmt.Fprintf(table, "replicas\t%d\nshards\t%d\n", layout.ReplicaCount, layout.ShardCount)
	fmt.Fprintf(table, "max-log-bytes\t%s\n", (*cli.ByteLimit)(&layout.MaxLogBytes))
	fmt.Fprintf(table, "max-blob-bytes\t%s\n", (*cli.ByteLimit)(&layout.MaxBlobBytes))
	fmt.Fprintf(table, "max-state-bytes\t%s\n", (*cli.ByteLimit)(&layout.MaxStateBytes))
	fmt.Fprintf(table, "max-fragment-bytes\t%s\n", (*cli.ByteLimit)(&layout.MaxFragmentBytes))
	return table.Flush()
}
