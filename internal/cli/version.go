package cli

import (
	"cmp"
	"runtime/debug"
)

// version is set for a release with -ldflags "-X <this package>.version=...".
var version string

// Version returns the release version, or else the module version from the build info, or else "(devel)".
func Version() string {
	var moduleVersion string
	if info, ok := debug.ReadBuildInfo(); ok {
		moduleVersion = info.Main.Version
	}
	return cmp.Or(version, moduleVersion, "(devel)")
}
