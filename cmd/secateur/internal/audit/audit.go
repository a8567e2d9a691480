// Package audit reads the stored audit events of all shards. Read passes each Entry that matches a Query to a callback.
package audit

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/rs/zerolog"
	"golang.org/x/sync/errgroup"

	"github.com/secateur/secateur/internal/store"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/subjects"
)

// Query selects events. Its times are compared with Entry.StoredAt.
type Query struct {
	// Session is one session, or subjects.AnySession.
	Session subjects.Token
	// DurableName identifies a read position that the server stores. A new name starts at the oldest event, or at
	// Since.
	DurableName  string
	FromStart    bool
	Since, Until time.Time
	// Follow makes Read wait for new events after the stored events.
	Follow bool
}

// Entry is a stored event. Shard and Sequence together identify it.
type Entry struct {
	wire.Event
	// StoredAt is the server's timestamp, whereas the timestamp in Event is supplied by the gateway.
	StoredAt time.Time `json:"storedAt"`
	Shard    int       `json:"shard"`
	Sequence uint64    `json:"sequence"`
}

// Read calls handleEntry serially for each event: first the stored events in StoredAt order, and then, if query.Follow
// is set, new events as they arrive. A durable position advances past an event after handleEntry has returned nil for
// it.
func Read(ctx context.Context, nc *nats.Conn, query Query, log zerolog.Logger, handleEntry func(*Entry) error) error {
	cursors, err := openCursors(ctx, nc, query, log)
	for _, shardCursor := range cursors {
		defer shardCursor.close()
	}
	if err != nil {
		return err
	}
	if query.Follow {
		log.Info().Msg("following the audit events")
	}
	if err := readBacklog(ctx, cursors, handleEntry); err != nil || !query.Follow {
		return err
	}
	return followEvents(ctx, cursors, handleEntry)
}

func openCursors(ctx context.Context, nc *nats.Conn, query Query, log zerolog.Logger) ([]*cursor, error) {
	sessionStore, err := store.Open(ctx, nc)
	if err != nil {
		return nil, err
	}
	js, err := jetstream.New(nc)
	if err != nil {
		return nil, err
	}
	var cursors []*cursor
	for shard := range sessionStore.ShardCount() {
		if query.Session != subjects.AnySession && shard != sessionStore.ComputeShardIndex(query.Session) {
			continue
		}
		shardCursor := &cursor{js: js, query: query, shard: shard, log: log.With().Int("shard", shard).Logger()}
		if err := shardCursor.open(ctx); err != nil {
			return cursors, err
		}
		cursors = append(cursors, shardCursor)
	}
	return cursors, nil
}

// readBacklog merges the events that each shard had when its cursor was opened, in StoredAt order. heads holds the next
// event of each shard; those not handled on return are released for redelivery.
func readBacklog(ctx context.Context, cursors []*cursor, handleEntry func(*Entry) error) error {
	var heads []*delivery
	defer func() {
		for _, head := range heads {
			head.requeue()
		}
	}()
	advanceCursor := func(shardCursor *cursor) error {
		head, err := shardCursor.readBacklogEvent(ctx)
		if head != nil {
			heads = append(heads, head)
		}
		return err
	}
	for _, shardCursor := range cursors {
		if err := advanceCursor(shardCursor); err != nil {
			return err
		}
	}
	for len(heads) > 0 {
		slices.SortFunc(heads, func(a, b *delivery) int { return b.StoredAt.Compare(a.StoredAt) })
		oldestDelivery := heads[len(heads)-1]
		heads = heads[:len(heads)-1]
		if err := oldestDelivery.dispatchEntry(ctx, handleEntry); err != nil {
			return err
		}
		if err := advanceCursor(oldestDelivery.cursor); err != nil {
			return err
		}
	}
	return nil
}

// followEvents polls all cursors concurrently and serializes the calls to handleEntry. It returns the first error.
func followEvents(ctx context.Context, cursors []*cursor, handleEntry func(*Entry) error) error {
	var mu sync.Mutex
	handleSerially := func(entry *Entry) error {
		mu.Lock()
		defer mu.Unlock()
		return handleEntry(entry)
	}
	group, ctx := errgroup.WithContext(ctx)
	for _, shardCursor := range cursors {
		group.Go(func() error {
			for {
				nextDelivery, err := shardCursor.poll(ctx)
				if nextDelivery != nil {
					err = nextDelivery.dispatchEntry(ctx, handleSerially)
				}
				if err != nil {
					return err
				}
			}
		})
	}
	return group.Wait()
}
