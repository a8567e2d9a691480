// Package integration tests the programs as real processes and against real NATS servers. Its main test helpers are
// rawSession (a wire protocol client without retries), storageFixture (a worker whose files a test corrupts),
// affinityFixture (several workers and proxies) and captureFixture (fake providers for recorded requests).
package integration

import (
	"testing"

	"github.com/secateur/secateur/internal/testkit/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }
