package configfile

import (
	"cmp"
	"io"
	"os"
	"strings"
	"testing"

	"github.com/rs/zerolog"
	"github.com/spf13/pflag"
	"github.com/tidwall/gjson"

	"github.com/secateur/secateur/internal/testkit/check"
)

func parseFlags(args string) (*Flags, error) {
	flags, flagSet := new(Flags), pflag.NewFlagSet("", pflag.ContinueOnError)
	flagSet.SetOutput(io.Discard)
	flags.Register(flagSet)
	return flags, flagSet.Parse(strings.Fields(args))
}

func TestFlags_ModeOverridesFileAndSourceIsLogged(t *testing.T) {
	t.Chdir(t.TempDir())
	check.NoError(t, os.WriteFile("a.json5", []byte(`{mode: "off"}`), 0o600))
	for _, testCase := range []struct{ args, defaultMode, expectedMode, expectedLog string }{
		{"--config a.json5 --mode payback", "cache-ttl", "payback", "the mode is payback, from --mode"},
		{"--config a.json5", "cache-ttl", "off", "the mode is off, from a.json5"},
		{"", "cache-ttl", "cache-ttl", "the mode is cache-ttl, from the default"},
		{"", "", "", "no mode is set, so the pool decides"},
	} {
		var logOutput strings.Builder
		defaults, err := check.Must(parseFlags(testCase.args)).Load(zerolog.New(&logOutput), testCase.defaultMode, "the pool decides")
		check.NoError(t, err)
		check.Equal(t, "mode", cmp.Or(defaults.Mode, defaults.DefaultMode), testCase.expectedMode)
		check.Equal(t, "mode is only a default", defaults.Mode == "", testCase.args == "")
		check.Equal(t, "log", gjson.Get(logOutput.String(), "message").Str, testCase.expectedLog)
	}
	if _, err := parseFlags("--mode fast"); err == nil || !strings.Contains(err.Error(), `"payback"`) {
		t.Errorf("parseFlags(--mode fast) error = %v, expected a list of the valid modes", err)
	}
}
