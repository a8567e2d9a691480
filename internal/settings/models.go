package settings

import (
	"cmp"
	_ "embed"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/zeebo/xxh3"

	"github.com/secateur/secateur/internal/wire"
)

// Model holds the properties of one model, merged from the matching rows of the model tables.
type Model struct {
	// HasKnownPrice is false if InputPrice comes from the wildcard row.
	HasKnownPrice bool
	// ContextWindow is in tokens, or 0 if unknown.
	ContextWindow int64
	// InputPrice is in US dollars per million tokens; the other prices are multiples of it.
	InputPrice, ReadPrice, WritePrice, LongWritePrice float64
	PriceTiers                                        []PriceTier
	// CacheTTL is the cache TTL of a request that specifies none. LongCacheTTL is the TTL that is billed at
	// LongWritePrice.
	CacheTTL, LongCacheTTL wire.Duration
	BindsThinking          bool
	// SupportsBreakpoints is true if the model accepts OpenAI's prompt_cache_breakpoint.
	SupportsBreakpoints bool
}

// ModelPatch is one row of a Table.
type ModelPatch = wire.ModelPatch

// Table maps a substring of a model ID, or "*" for every model, to model properties. Matching ignores case and treats
// "." as "-", because resellers change the punctuation of IDs and add prefixes. A key that ends in "$" does not match a
// later version: "opus-5$" does not match "opus-5-5".
type Table map[string]ModelPatch

const wildcardKey = "*"

//go:embed models.json
var builtinJSON []byte

var builtinRows = func() []modelRow {
	var table Table
	if err := wire.JSON.Unmarshal(builtinJSON, &table); err != nil {
		panic("models.json: " + err.Error())
	}
	return table.selectRows(func(modelPattern) bool { return true })
}()

type modelRow struct {
	modelPattern
	originalKey string
	patch       ModelPatch
}

// A modelPattern is the key of a row, parsed for matching.
type modelPattern struct {
	canonicalKey, substring string
	isExactVersion          bool
}

// Lookup applies the matching built-in rows and then the matching rows of t, each group from the shortest key to the
// longest.
func (t Table) Lookup(id string) Model { return lookupModel(id, lookupBuiltin, t) }

// modelCache is a direct-mapped cache of lookupBuiltin results, indexed by the hash of the model ID, so that a request
// does not match its ID against every built-in row. A collision overwrites the entry, and the slot count bounds the
// memory.
var modelCache [256]atomic.Pointer[modelCacheEntry]

type modelCacheEntry struct {
	id string
	Model
}

// lookupBuiltin returns the model that the built-in rows define for canonicalID.
func lookupBuiltin(canonicalID string) Model {
	cacheSlot := &modelCache[xxh3.HashString(canonicalID)%uint64(len(modelCache))]
	if entry := cacheSlot.Load(); entry != nil && entry.id == canonicalID {
		return entry.Model
	}
	var model Model
	for i := range builtinRows {
		if builtinRows[i].matchesID(canonicalID) {
			model.applyRow(&builtinRows[i])
		}
	}
	if len(canonicalID) <= wire.MaxModelBytes {
		cacheSlot.Store(&modelCacheEntry{strings.Clone(canonicalID), model})
	}
	return model
}

func lookupEmpty(string) Model { return Model{} }

// lookupModel resolves id if it is an alias, and applies the matching rows of each table to the result of lookupBase.
// If several tables define the alias, the last table takes precedence.
func lookupModel(id string, lookupBase func(canonicalID string) Model, tables ...Table) Model {
	var aliasTarget string
	for _, table := range tables {
		aliasTarget = cmp.Or(table.ResolveAlias(id), aliasTarget)
	}
	id = canonicalizeModelID(cmp.Or(aliasTarget, id))
	model := lookupBase(id)
	for _, table := range tables {
		matchedRows := table.findMatchingRows(id)
		for i := range matchedRows {
			model.applyRow(&matchedRows[i])
		}
	}
	return model
}

func (t Table) findMatchingRows(canonicalID string) []modelRow {
	if len(t) == 0 {
		return nil
	}
	return t.selectRows(func(pattern modelPattern) bool { return pattern.matchesID(canonicalID) })
}

// FilterByModel returns the non-alias rows that match id, which must not be an alias. The result is small regardless of
// the size of t.
func (t Table) FilterByModel(id string) (rows Table) {
	for _, row := range t.findMatchingRows(canonicalizeModelID(id)) {
		if row.patch.AliasOf != "" {
			continue
		}
		if rows == nil {
			rows = Table{}
		}
		rows[row.originalKey] = row.patch
	}
	return rows
}

// ResolveAlias returns the model ID for which name, such as a deployment name, is an alias, or "".
func (t Table) ResolveAlias(name string) string {
	for key, patch := range t {
		if patch.AliasOf != "" && canonicalizeModelID(key) == canonicalizeModelID(name) {
			return patch.AliasOf
		}
	}
	return ""
}

// selectRows returns the rows that shouldInclude accepts, in the order of application: shortest key first.
func (t Table) selectRows(shouldInclude func(modelPattern) bool) (rows []modelRow) {
	for originalKey, patch := range t {
		if pattern := parsePattern(originalKey); shouldInclude(pattern) {
			rows = append(rows, modelRow{pattern, originalKey, patch})
		}
	}
	slices.SortFunc(rows, func(a, b modelRow) int {
		return cmp.Or(len(a.canonicalKey)-len(b.canonicalKey), cmp.Compare(a.originalKey, b.originalKey))
	})
	return rows
}

func parsePattern(originalKey string) modelPattern {
	pattern := modelPattern{canonicalKey: canonicalizeModelID(originalKey)}
	if pattern.canonicalKey != wildcardKey {
		pattern.substring, pattern.isExactVersion = strings.CutSuffix(pattern.canonicalKey, "$")
	}
	return pattern
}

func (p *modelPattern) matchesID(id string) bool {
	matchIndex := strings.Index(id, p.substring)
	return matchIndex >= 0 && (!p.isExactVersion || !isVersionContinuation(id[matchIndex+len(p.substring):]))
}

// isVersionContinuation reports whether suffix, the part of a model ID after a matched key, extends the version number.
// It is true for "0" and "-5-v1", and false for "-0", a context size such as "-1m", and a date, which has more than 2
// digits.
func isVersionContinuation(suffix string) bool {
	minorVersion, hasSeparator := strings.CutPrefix(suffix, "-")
	remainder := strings.TrimLeft(minorVersion, "0123456789")
	number := minorVersion[:len(minorVersion)-len(remainder)]
	if !hasSeparator || number == "" {
		return number != ""
	}
	hasUnit := strings.HasPrefix(remainder, "k") || strings.HasPrefix(remainder, "m")
	return len(number) <= 2 && number != "0" && !hasUnit
}

func canonicalizeModelID(id string) string { return strings.ReplaceAll(normalizeName(id), ".", "-") }

func (m *Model) applyRow(row *modelRow) {
	patch := &row.patch
	m.HasKnownPrice = m.HasKnownPrice || row.canonicalKey != wildcardKey && patch.InputPrice != nil
	assignIfSet(&m.ContextWindow, patch.ContextWindow)
	assignIfSet(&m.InputPrice, patch.InputPrice)
	assignIfSet(&m.ReadPrice, patch.ReadPrice)
	assignIfSet(&m.WritePrice, patch.WritePrice)
	assignIfSet(&m.LongWritePrice, patch.LongWritePrice)
	assignIfSet(&m.BindsThinking, patch.BindsThinking)
	assignIfSet(&m.SupportsBreakpoints, patch.TakesBreakpoints)
	m.CacheTTL = cmp.Or(patch.CacheTTL, m.CacheTTL)
	m.LongCacheTTL = cmp.Or(patch.LongCacheTTL, m.LongCacheTTL)
	if patch.PriceTiers != nil {
		m.PriceTiers = patch.PriceTiers
	}
}

func assignIfSet[T any](field, value *T) {
	if value != nil {
		*field = *value
	}
}
