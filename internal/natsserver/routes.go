package natsserver

import (
	"fmt"
	"math/rand/v2"
	"net"
)

// Route ports lie below 32768, where the ephemeral range starts: the kernel could assign an ephemeral port to another
// socket before the server binds it.
const firstRoutePort, routePortCount = 20_000, 12_000

// FindRouteAddresses returns count free loopback addresses, for cluster servers that need each other's route addresses
// before they start.
func FindRouteAddresses(count int) (addresses []string, err error) {
	for _, offset := range rand.Perm(routePortCount) {
		var listener net.Listener
		if listener, err = net.Listen("tcp", fmt.Sprint("127.0.0.1:", firstRoutePort+offset)); err != nil {
			continue
		}
		addresses = append(addresses, listener.Addr().String())
		if err := listener.Close(); err != nil || len(addresses) == count {
			return addresses, err
		}
	}
	return nil, fmt.Errorf("find %d free ports on loopback: %w", count, err)
}
