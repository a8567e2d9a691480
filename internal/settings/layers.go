package settings

import (
	"cmp"
	"maps"
	"reflect"

	"github.com/secateur/secateur/internal/wire"
)

// Defaults holds the settings of one source: a settings file or the pool.
type Defaults struct {
	wire.Config
	Models  Table              `json:"modelTable,omitempty"`
	Tenants map[string]Section `json:"tenants,omitempty"`

	// Pool holds the pool's settings, which have lower precedence than a worker's file. It may be nil.
	Pool *Defaults `json:"-"`
	// DefaultMode is the command's default mode, which has the lowest precedence.
	DefaultMode string `json:"-"`
}

// Section holds the settings of one source for one tenant.
type Section struct {
	wire.Config
	Models Table `json:"modelTable,omitempty"`
}

// ResolveTenant merges the tenant's section over the global settings of d. A nil d gives an empty Section.
func (d *Defaults) ResolveTenant(tenant string) Section {
	if d == nil {
		return Section{}
	}
	section := Section{d.Config, d.Models}
	if tenantSection, found := d.Tenants[tenant]; found {
		config, upperConfig := d.Config, tenantSection.Config // copied here so that only this branch allocates
		applyOverlay(&config, &upperConfig)
		section = Section{config, d.Models.mergeRows(tenantSection.Models)}
	}
	return section
}

// HasTenant reports whether d or d.Pool has a section for tenant.
func (d *Defaults) HasTenant(tenant string) bool {
	if d == nil {
		return false
	}
	_, found := d.Tenants[tenant]
	return found || d.Pool.HasTenant(tenant)
}

// mergeLayers returns the effective config and model of a request. The layers, from lowest to highest precedence, are
// the default mode, the pool's settings, the file, sessionConfig and the settings that the pool enforces. Within the
// pool's settings and within the file, the tenant's section overrides the global keys.
func (d *Defaults) mergeLayers(sessionConfig *wire.Config, request *wire.Request) (wire.Config, Model) {
	pool, file := d.Pool.ResolveTenant(request.Tenant), d.ResolveTenant(request.Tenant)
	config := wire.Config{Mode: cmp.Or(derefOrZero(request.GatewayDefaults).Mode, d.DefaultMode)}
	for _, layer := range [...]*wire.Config{&pool.Config, &file.Config, sessionConfig, extractEnforcedConfig(&pool.Config)} {
		// applyOverlay uses reflection and is slow, so the first non-empty layer, usually the only one, is copied
		// instead.
		switch {
		case layer == nil || *layer == wire.Config{}:
		case config == wire.Config{Mode: config.Mode}:
			mode := config.Mode
			config = *layer
			config.Mode = cmp.Or(layer.Mode, mode)
		default:
			mergedConfig, upperConfig := config, *layer // copied here so that only this branch allocates
			applyOverlay(&mergedConfig, &upperConfig)
			config = mergedConfig
		}
	}
	return config, lookupModel(derefOrZero(request.Route).Model, lookupBuiltin, pool.Models, file.Models, request.ModelTable)
}

// extractEnforcedConfig returns the pool settings that no other layer may override because they disable editing: mode
// "off" and observe.
func extractEnforcedConfig(pool *wire.Config) *wire.Config {
	var enforcedConfig wire.Config
	if pool.Mode == ModeOff {
		// Image aging would otherwise continue or start, and invalidate warm caches.
		enforcedConfig.Mode, enforcedConfig.ImageCleanup = ModeOff, ImagesOff
	}
	if derefOrZero(pool.Observe) {
		enforcedConfig.Observe = pool.Observe
	}
	return &enforcedConfig
}

// OverrideGatewayDefaults makes the configured model tables take precedence over the cache TTL and the context window
// of request, where `Presumed` marks those as gateway defaults.
func (d *Defaults) OverrideGatewayDefaults(request *wire.Request) {
	gatewayDefaults := derefOrZero(request.GatewayDefaults)
	if !gatewayDefaults.CacheTTL && !gatewayDefaults.ContextWindow {
		return
	}
	configuredModel := lookupModel(derefOrZero(request.Route).Model, lookupEmpty, d.Pool.ResolveTenant(request.Tenant).Models, d.ResolveTenant(request.Tenant).Models, request.ModelTable)
	if gatewayDefaults.CacheTTL && configuredModel.CacheTTL != "" {
		request.CacheTTL = configuredModel.CacheTTL
	}
	if gatewayDefaults.ContextWindow && configuredModel.ContextWindow != 0 {
		request.ContextWindow = nil
	}
}

// mergeRows returns t with the rows of overrides merged in, field by field. If either row of a key is an alias, the
// overriding row replaces the other.
func (t Table) mergeRows(overrides Table) Table {
	if len(overrides) == 0 {
		return t
	}
	mergedTable := make(Table, len(t)+len(overrides))
	maps.Copy(mergedTable, t)
	for key, patch := range overrides {
		var mergedRow ModelPatch
		if baseRow := mergedTable[key]; baseRow.AliasOf == "" && patch.AliasOf == "" {
			mergedRow = baseRow
		}
		applyOverlay(&mergedRow, &patch)
		mergedTable[key] = mergedRow
	}
	return mergedTable
}

// applyOverlay copies each non-zero field of overrides to base. Nested structs are merged; slices and all other values
// are replaced. It never writes through a pointer in base, because other layers may share the target.
func applyOverlay[T any](base, overrides *T) {
	if overrides != nil {
		applyFieldOverlay(reflect.ValueOf(base).Elem(), reflect.ValueOf(overrides).Elem())
	}
}

func applyFieldOverlay(base, overrides reflect.Value) {
	for i := range overrides.NumField() {
		switch field, value := base.Field(i), overrides.Field(i); {
		case value.IsZero():
		case value.Kind() == reflect.Pointer && value.Elem().Kind() == reflect.Struct && !field.IsNil():
			mergedStruct := reflect.New(value.Type().Elem())
			mergedStruct.Elem().Set(field.Elem())
			applyFieldOverlay(mergedStruct.Elem(), value.Elem())
			field.Set(mergedStruct)
		default:
			field.Set(value)
		}
	}
}
