package cli

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/rs/zerolog"
	"github.com/spf13/pflag"

	"github.com/secateur/secateur/internal/textfmt"
)

// AddLogFlags declares --log-level and --log-format. The returned function creates a logger that writes to stderr; call
// it after the flags are parsed.
func AddLogFlags(flags *pflag.FlagSet) func() zerolog.Logger {
	level := &enumFlag{"info", []string{"debug", "info", "warn", "error"}}
	format := &enumFlag{"auto", []string{"auto", "text", "json"}}
	flags.Var(level, "log-level", "minimum `level` to log: debug, info, warn or error")
	flags.Var(format, "log-format", "`format` of the log: text, json, or auto for text on a terminal")
	return func() zerolog.Logger {
		log, isTerminal := zerolog.New(os.Stderr), textfmt.IsTerminal(os.Stderr)
		if format.value == "text" || format.value == "auto" && isTerminal {
			log = zerolog.New(zerolog.ConsoleWriter{
				Out: os.Stderr, NoColor: !isTerminal, TimeFormat: time.TimeOnly, FormatPrepare: escapeMessageField,
			})
		}
		minLevel, _ := zerolog.ParseLevel(level.value) // Every allowed value is a valid zerolog level.
		return log.Level(minLevel).With().Timestamp().Logger()
	}
}

// escapeMessageField escapes control characters in the message, the only field that zerolog.ConsoleWriter does not
// quote.
func escapeMessageField(event map[string]any) error {
	if message, ok := event[zerolog.MessageFieldName].(string); ok {
		event[zerolog.MessageFieldName] = textfmt.EscapeLine(message)
	}
	return nil
}

// enumFlag is a pflag.Value that accepts one of allowedValues, ignoring case.
type enumFlag struct {
	value         string
	allowedValues []string
}

func (f *enumFlag) String() string { return f.value }
func (f *enumFlag) Type() string   { return "string" }

func (f *enumFlag) Set(value string) error {
	if value = strings.ToLower(value); !slices.Contains(f.allowedValues, value) {
		return fmt.Errorf("expected one of %s", strings.Join(f.allowedValues, ", "))
	}
	f.value = value
	return nil
}
