package proxy

import (
	"github.com/secateur/secateur/internal/gateway/provider"
	"github.com/secateur/secateur/internal/settings"
)

// tenantConfig holds one tenant's settings from the proxy's config file and flags. It is immutable.
type tenantConfig struct {
	settings.Section
	defaultMode string
	// modelsByProvider holds Models for each provider, with that provider's cache TTL for models that have none.
	modelsByProvider map[*provider.Provider]settings.Table
}

// settingsSnapshot has an entry for each tenant in the config file, and one under "" for all other tenants and for no
// tenant.
type settingsSnapshot struct {
	source          settings.Defaults
	configsByTenant map[string]*tenantConfig
}

// Reload replaces the proxy's settings for subsequent requests.
func (p *Proxy) Reload(source settings.Defaults) {
	snapshot := &settingsSnapshot{source: source, configsByTenant: map[string]*tenantConfig{"": nil}}
	for name := range source.Tenants {
		snapshot.configsByTenant[name] = nil
	}
	for name := range snapshot.configsByTenant {
		config := &tenantConfig{Section: source.ResolveTenant(name), defaultMode: source.DefaultMode, modelsByProvider: map[*provider.Provider]settings.Table{}}
		for _, api := range provider.All {
			config.modelsByProvider[api] = inheritCacheTTL(api.CacheFamily, config.Models)
		}
		snapshot.configsByTenant[name] = config
	}
	p.settings.Store(snapshot)
}

// ListShadowedSettings returns the names of the pool's settings that the proxy's settings override.
func (p *Proxy) ListShadowedSettings(poolSettings *settings.Defaults) []string {
	return settings.DescribeShadowedKeys(poolSettings, &p.settings.Load().source)
}

func (p *Proxy) findTenantConfig(tenant string) *tenantConfig {
	configsByTenant := p.settings.Load().configsByTenant
	if config, found := configsByTenant[tenant]; found {
		return config
	}
	return configsByTenant[""]
}
