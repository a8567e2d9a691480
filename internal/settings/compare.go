package settings

import (
	"cmp"
	"encoding/json/jsontext"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/secateur/secateur/internal/wire"
)

// DescribeChanges returns one line for each key whose value differs between previousSettings and currentSettings.
// Values are truncated to 200 characters.
func DescribeChanges(previousSettings, currentSettings *Defaults) []string {
	previousValues, currentValues := flattenSettings(previousSettings), flattenSettings(currentSettings)
	var lines []string
	for _, key := range mergeSortedKeys(previousValues, currentValues) {
		if previousValues[key] != currentValues[key] {
			lines = append(lines, fmt.Sprintf("%s: %.200s -> %.200s", key, cmp.Or(previousValues[key], "unset"), cmp.Or(currentValues[key], "unset")))
		}
	}
	return lines
}

// DescribeShadowedKeys returns one line for each pool setting that overrides, the settings of a file or a request,
// replaces with a different value. A tenant's key is listed only if its line differs from the global one.
func DescribeShadowedKeys(pool, overrides *Defaults) []string {
	var lines []string
	var globalSuffixByKey map[string]string
	for _, tenant := range append([]string{""}, mergeSortedKeys(pool.Tenants, overrides.Tenants)...) {
		suffixByKey := findShadowedKeys(pool.ResolveTenant(tenant), overrides.ResolveTenant(tenant))
		for _, key := range slices.Sorted(maps.Keys(suffixByKey)) {
			if tenant == "" {
				lines = append(lines, key+suffixByKey[key])
			} else if suffixByKey[key] != globalSuffixByKey[key] {
				lines = append(lines, "tenants."+tenant+"."+key+suffixByKey[key])
			}
		}
		if tenant == "" {
			globalSuffixByKey = suffixByKey
		}
	}
	return lines
}

// DescribeTenantShadowedKeys is DescribeShadowedKeys for the config in the requests of one tenant.
func DescribeTenantShadowedKeys(pool *Defaults, tenant string, config *wire.Config) []string {
	if tenant == "" {
		return DescribeShadowedKeys(&Defaults{Config: pool.Config}, &Defaults{Config: *config})
	}
	return DescribeShadowedKeys(&Defaults{Tenants: map[string]Section{tenant: pool.ResolveTenant(tenant)}}, &Defaults{Tenants: map[string]Section{tenant: {Config: *config}}})
}

// findShadowedKeys maps each key of pool that overrides shadows to the text that follows the key in its report line.
func findShadowedKeys(pool, overrides Section) map[string]string {
	effectiveSection := Section{Config: overrides.Config, Models: Table{}}
	applyOverlay(&effectiveSection.Config, extractEnforcedConfig(&pool.Config))
	for key := range pool.Models {
		// A row whose key is a substring of this key also shadows the pool's row.
		var mergedPatch ModelPatch
		for _, matchedRow := range overrides.Models.findMatchingRows(parsePattern(key).substring) {
			applyOverlay(&mergedPatch, &matchedRow.patch)
		}
		effectiveSection.Models[key] = mergedPatch
	}
	suffixByKey, overrideValues, effectiveValues := map[string]string{}, flattenSettings(&overrides), flattenSettings(&effectiveSection)
	for key, value := range flattenSettings(&pool) {
		// A value that differs only because of a setting that the pool enforces is not shadowed.
		if effectiveValue, isSet := effectiveValues[key]; isSet && effectiveValue != value && (overrideValues[key] == effectiveValue || isModelKey(key)) {
			suffixByKey[key] = fmt.Sprintf(" is %.200s in the pool, and shadowed by %.200s", value, effectiveValue)
		}
	}
	return suffixByKey
}

func isModelKey(key string) bool { return strings.HasPrefix(key, "modelTable.") }

// flattenSettings maps the dotted path of each key that source sets to the key's JSON value.
func flattenSettings[T Defaults | Section](source *T) map[string]string {
	valueByPath := map[string]string{}
	var collectValues func(prefix string, value jsontext.Value)
	collectValues = func(prefix string, value jsontext.Value) {
		var object map[string]jsontext.Value
		_ = wire.JSON.Unmarshal(value, &object) // Marshal produced value, so it is valid JSON
		for key, member := range object {
			if member.Kind() == '{' {
				collectValues(prefix+key+".", member)
			} else {
				valueByPath[prefix+key] = string(member)
			}
		}
	}
	encodedSource, _ := wire.JSON.Marshal(source) // valid settings always marshal
	collectValues("", encodedSource)
	return valueByPath
}

func mergeSortedKeys[V any](a, b map[string]V) []string {
	keys := slices.AppendSeq(slices.Collect(maps.Keys(a)), maps.Keys(b))
	slices.Sort(keys)
	return slices.Compact(keys)
}
