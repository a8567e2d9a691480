package wire

// ModelPatch is one row of the model table. Unset fields are inherited from less specific rows.
type ModelPatch struct {
	ContextWindow    *int64      `json:"contextWindow,omitempty"`
	InputPrice       *float64    `json:"inputPrice,omitempty"`
	ReadPrice        *float64    `json:"readPrice,omitempty"`
	WritePrice       *float64    `json:"writePrice,omitempty"`
	LongWritePrice   *float64    `json:"longWritePrice,omitempty"`
	PriceTiers       []PriceTier `json:"priceTiers,omitzero"`
	CacheTTL         Duration    `json:"cacheTtl,omitempty"`
	LongCacheTTL     Duration    `json:"longCacheTtl,omitempty"`
	BindsThinking    *bool       `json:"bindsThinking,omitempty"`
	TakesBreakpoints *bool       `json:"takesBreakpoints,omitempty"`
	// AliasOf, if set, is the model behind the deployment whose full name is the row's key. Such a row has no other
	// field.
	AliasOf string `json:"aliasOf,omitempty"`
}

// PriceTier multiplies every input price by Factor, for all tokens of a prompt that has more than Above tokens.
type PriceTier struct {
	Above  int64   `json:"above"`
	Factor float64 `json:"factor"`
}

// GatewayDefaults contains values that a gateway supplies by default. Any explicit setting overrides them.
type GatewayDefaults struct {
	Mode string `json:"mode,omitempty"`
	// CacheTTL and ContextWindow are true if the Request fields of the same names are defaults.
	CacheTTL      bool `json:"cacheTtl,omitempty"`
	ContextWindow bool `json:"contextWindow,omitempty"`
}

// SettingsChange describes a new version of the pool's settings in an audit event.
type SettingsChange struct {
	Version uint64 `json:"version"`
	Author  string `json:"by"`
	// RolledBackTo is the version that a rollback restored; 0 means no stored settings.
	RolledBackTo *uint64 `json:"rolledBackTo,omitempty"`
	// Changes has one line per changed key, such as `tenants.acme.mode: "auto" -> "off"`.
	Changes []string `json:"changes"`
}
