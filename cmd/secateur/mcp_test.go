package main

import (
	"net"
	"testing"

	"github.com/spf13/pflag"

	"github.com/secateur/secateur/internal/testkit/check"
)

func TestMCPFlags_DisabledByDefaultOnNonLoopbackAddress(t *testing.T) {
	for addressAndFlag, expectedDisabled := range map[[2]string]bool{{"127.0.0.1", ""}: false, {"::1", "--mcp=false"}: true, {"0.0.0.0", ""}: true, {"0.0.0.0", "--mcp"}: false} {
		var accessFlags mcpFlags
		flags := pflag.NewFlagSet("proxy", pflag.ContinueOnError)
		accessFlags.registerFlags(flags)
		check.NoError(t, flags.Parse(addressAndFlag[1:]))
		check.Equal(t, addressAndFlag[0]+" "+addressAndFlag[1], accessFlags.buildAccessPolicy(&net.TCPAddr{IP: net.ParseIP(addressAndFlag[0])}).IsDisabled, expectedDisabled)
	}
}
