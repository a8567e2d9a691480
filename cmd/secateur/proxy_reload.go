package main

import (
	"errors"

	"github.com/secateur/secateur/internal/proxy"
	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/settingsstatus"
)

// watchSettings reloads the settings, token and TLS files on SIGHUP, and answers settings status queries with the pool
// settings that the proxy's file shadows. The returned function stops only the status responder.
func (r *proxyRunner) watchSettings(handler *proxy.Proxy) (stop func()) {
	r.reloadSignals.HandleReloads(r.proxyOptions.Log, func() error {
		defaults, err := r.loadSettings()
		if err == nil {
			handler.Reload(defaults)
			if r.embeddedPool != nil {
				r.embeddedPool.Reload(defaults)
			}
		}
		return errors.Join(err, r.proxyOptions.Authenticator.Reload())
	})
	if r.embeddedPool != nil {
		return func() {} // The embedded worker uses the same settings file and answers the query for both.
	}
	return settingsstatus.StartResponder(r.proxyOptions.Conn, "proxy", func(poolSettings *settings.Defaults) settingsstatus.Status {
		return settingsstatus.Status{ShadowedByFile: handler.ListShadowedSettings(poolSettings)}
	})
}
