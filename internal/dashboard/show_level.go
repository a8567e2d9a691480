package dashboard

import (
	"fmt"
	"regexp"
	"slices"

	"github.com/secateur/secateur/internal/recallid"
)

// ShowLevel limits what the pages reveal of a tool result. Each level includes the lower ones. It implements
// pflag.Value for --show.
type ShowLevel uint8

// The show levels, in ascending order.
const (
	// ShowSizes shows only the data in audit events: tool names and sizes.
	ShowSizes ShowLevel = iota
	// ShowPaths adds each call's path or command.
	ShowPaths
	// ShowContent adds each result's text.
	ShowContent
)

var showLevelNames = []string{"sizes", "paths", "content"}

func (s *ShowLevel) String() string { return showLevelNames[*s] }

// Type returns the name of the flag's value in help texts.
func (*ShowLevel) Type() string { return "level" }

// Set parses name as a show level.
func (s *ShowLevel) Set(name string) error {
	level := slices.Index(showLevelNames, name)
	if level < 0 {
		return fmt.Errorf("show level is %q, expected sizes, paths or content", name)
	}
	*s = ShowLevel(level)
	return nil
}

// AllowsPaths reports whether the pages may show paths and commands.
func (s ShowLevel) AllowsPaths() bool { return s >= ShowPaths }

// AllowsContent reports whether the pages may show the text of results.
func (s ShowLevel) AllowsContent() bool { return s >= ShowContent }

// truncatedHandlePattern matches a possible handle fragment next to the ellipsis of a shortened target.
// recallid.RedactHandles cannot detect such a fragment, because its checksum cannot be verified.
var truncatedHandlePattern = regexp.MustCompile(`^\.\.\.[a-z2-7]{12,}|[a-z2-7]{12,}\.\.\.$`)

// redactTarget returns the part of shortenedTarget, a call's path or command, that may be shown and searched at level
// s.
func (s ShowLevel) redactTarget(shortenedTarget string) string {
	if !s.AllowsPaths() {
		return ""
	}
	return truncatedHandlePattern.ReplaceAllString(recallid.RedactHandles(shortenedTarget), "...")
}
