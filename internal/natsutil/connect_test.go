package natsutil_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	natstest "github.com/nats-io/nats-server/v2/test"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nkeys"
	"github.com/rs/zerolog"
	"github.com/spf13/pflag"

	"github.com/secateur/secateur/internal/cli"
	"github.com/secateur/secateur/internal/natsutil"
)

func startServer(t *testing.T, options *server.Options) *server.Server {
	t.Helper()
	options.Host, options.Port, options.NoLog, options.NoSigs = "127.0.0.1", server.RANDOM_PORT, true, true
	natsServer := natstest.RunServer(options)
	t.Cleanup(natsServer.Shutdown)
	return natsServer
}

func connectWithFlags(t *testing.T, args ...string) (*nats.Conn, error) {
	t.Helper()
	var options natsutil.Options
	flags := pflag.NewFlagSet("", pflag.ContinueOnError)
	cli.AddNATSFlags(flags, &options, "")
	if err := flags.Parse(args); err != nil {
		t.Fatal(err)
	}
	nc, err := options.Connect(t.Context(), "test", zerolog.Nop())
	if err == nil {
		t.Cleanup(nc.Close)
	}
	return nc, err
}

func TestConnect_AuthenticatesWithPasswordTokenOrNKey(t *testing.T) {
	keyPair, _ := nkeys.CreateUser()
	publicKey, _ := keyPair.PublicKey()
	seed, _ := keyPair.Seed()
	seedFile := filepath.Join(t.TempDir(), "seed")
	if err := os.WriteFile(seedFile, seed, 0o600); err != nil {
		t.Fatal(err)
	}
	for flags, options := range map[string]*server.Options{
		"--nats-user=u --nats-password=p": {Username: "u", Password: "p"},
		"--nats-token=t":                  {Authorization: "t"},
		"--nats-nkey=" + seedFile:         {Nkeys: []*server.NkeyUser{{Nkey: publicKey}}},
	} {
		urlFlag := "--nats-url=" + startServer(t, options).ClientURL()
		if _, err := connectWithFlags(t, append(strings.Fields(flags), urlFlag)...); err != nil {
			t.Errorf("Connect with %s: unexpected error: %v", flags, err)
		}
		if _, err := connectWithFlags(t, urlFlag); !strings.Contains(fmt.Sprint(err), "log in with --nats-user") {
			t.Errorf("Connect without %s: error = %v, expected advice on the login flags", flags, err)
		}
	}
}

func TestConnect_ErrorHasRemedyAndOmitsPassword(t *testing.T) {
	stoppedServer, runningServer := startServer(t, &server.Options{}), startServer(t, &server.Options{})
	stoppedAddress := stoppedServer.Addr().String()
	stoppedServer.Shutdown()
	if _, err := connectWithFlags(t, "--nats-url", stoppedAddress+", "+runningServer.ClientURL()); err != nil {
		t.Errorf("Connect with one of two servers running: unexpected error: %v", err)
	}
	for url, expected := range map[string]string{
		"nats://u:secret@" + stoppedAddress:   "start a worker",
		"secret@" + stoppedAddress:            "start a worker",
		"nats://u:secret %@" + stoppedAddress: "percent-encoded",
		"nats://u:secret/x@" + stoppedAddress: "percent-encoded",
	} {
		_, err := connectWithFlags(t, "--nats-url", url)
		if message := fmt.Sprint(err); !strings.Contains(message, expected) || strings.Contains(message, "secret") {
			t.Errorf("Connect(%q) error = %v, expected %q and no password", url, err, expected)
		}
	}
}

func TestWithPermissionCancel_CauseIsServerError(t *testing.T) {
	natsServer := startServer(t, &server.Options{Users: []*server.User{{Username: "u", Password: "p", Permissions: &server.Permissions{
		Publish: &server.SubjectPermission{Deny: []string{"locked"}},
	}}}})
	nc, err := connectWithFlags(t, "--nats-url", natsServer.ClientURL(), "--nats-user=u", "--nats-password=p")
	if err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Second)
	defer cancel()
	ctx, stop := natsutil.WithPermissionCancel(ctx, nc)
	defer stop()
	_, err = nc.RequestWithContext(ctx, "locked", nil)
	if cause := context.Cause(ctx); !errors.Is(cause, nats.ErrPermissionViolation) || !strings.Contains(cause.Error(), "locked") {
		t.Errorf("request error = %v, context cause = %v, expected a permission violation on the subject locked", err, cause)
	}
}
