package store

import (
	"context"
	"fmt"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

func newJetStream(nc *nats.Conn) (jetstream.JetStream, error) {
	if err := checkServerVersion(nc); err != nil {
		return nil, err
	}
	return jetstream.New(nc)
}

// checkServerVersion rejects a server without atomic batches. Such a server stores a batch's messages individually, and
// acknowledges a round whose record failed the compare-and-set.
func checkServerVersion(nc *nats.Conn) error {
	var major, minor int
	version := nc.ConnectedServerVersion()
	// The version is empty while disconnected, when nothing can be sent either.
	if _, err := fmt.Sscanf(version, "%d.%d", &major, &minor); err == nil && (major < 2 || major == 2 && minor < 12) {
		return fmt.Errorf("the NATS server has version %s, but atomic batches require 2.12 or later; upgrade the server, or run a worker without --nats-url to use its embedded server", version)
	}
	return nil
}

// checkAtomicPublish verifies that the log stream has AllowAtomicPublish. An older server, which need not be the
// connected one, silently drops that setting.
func checkAtomicPublish(ctx context.Context, js jetstream.JetStream) error {
	info, err := fetchStreamInfo(ctx, js, FormatLogStreamName(0))
	if err == nil && info != nil && !info.Config.AllowAtomicPublish {
		err = fmt.Errorf("stream %s does not allow atomic batches; upgrade every NATS server to 2.12 or later, and run `secateur init`", FormatLogStreamName(0))
	}
	return err
}
