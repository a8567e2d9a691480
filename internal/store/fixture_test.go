package store

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/nats-io/nats.go"

	"github.com/secateur/secateur/internal/engine"
	"github.com/secateur/secateur/internal/natsserver"
	"github.com/secateur/secateur/internal/synthetic"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/testenv"
	"github.com/secateur/secateur/internal/wire"
)

func connectToNewServer(t testing.TB, config string) *nats.Conn {
	t.Helper()
	configPath := filepath.Join(t.TempDir(), "nats.conf")
	check.NoError(t, os.WriteFile(configPath, []byte(config), 0o600))
	server := check.Must(natsserver.Start(natsserver.Options{ConfigFile: configPath, Listen: "127.0.0.1:0"}))
	nc := check.Must(nats.Connect(server.URL()))
	t.Cleanup(func() {
		nc.Close()
		check.NoError(t, server.Close())
	})
	return nc
}

func newStore(t testing.TB, config string) *Store {
	t.Helper()
	nc := connectToNewServer(t, config)
	check.Must(Provision(t.Context(), nc, Layout{}))
	return check.Must(Open(t.Context(), nc))
}

// newCluster starts three clustered servers and returns a Store connected to each.
func newCluster(t *testing.T) (stores []*Store) {
	routes := check.Must(natsserver.FindRouteAddresses(3))
	var conns []*nats.Conn
	for i, route := range routes {
		conns = append(conns, connectToNewServer(t, fmt.Sprintf("server_name: n%d\ncluster {name: c, listen: %q, routes: [%q, %q]}",
			i, route, "nats://"+routes[(i+1)%3], "nats://"+routes[(i+2)%3])))
	}
	testenv.WaitUntil(t, "the cluster is provisioned", func() bool {
		_, err := Provision(t.Context(), conns[0], Layout{ReplicaCount: 3})
		return err == nil
	})
	for _, nc := range conns {
		store := check.Must(Open(t.Context(), nc))
		testenv.WaitUntil(t, "reads are served", func() bool {
			_, err := store.Load(t.Context(), "probe")
			return err == nil
		})
		stores = append(stores, store)
	}
	return stores
}

// computeStep returns the engine's step for a request that sends the full history.
func computeStep(session *Session, history [][]byte) *engine.Step {
	return new(check.Must(new(engine.Engine).DecideRequest(session.State, &wire.Request{Messages: history}, 0, synthetic.StartTimeMs)))
}
