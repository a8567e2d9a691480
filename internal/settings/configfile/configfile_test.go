package configfile

import (
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"github.com/secateur/secateur/internal/testkit/testenv"
	"github.com/secateur/secateur/internal/wire"
)

// loadFiles writes texts to the files main, a and b, and returns the settings loaded from main as compact JSON.
func loadFiles(t *testing.T, texts ...string) (string, error) {
	t.Helper()
	dir := t.TempDir()
	for i, text := range texts {
		if err := os.WriteFile(filepath.Join(dir, []string{"main", "a", "b"}[i]), []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	return loadPath(t, filepath.Join(dir, "main"))
}

func loadPath(t *testing.T, path string) (string, error) {
	t.Helper()
	defaults, err := Load(path)
	text, marshalErr := wire.JSON.Marshal(struct {
		wire.Config
		Window int64 `json:"window,omitempty"`
	}{defaults.Config, defaults.Models.Lookup("mine").ContextWindow})
	if marshalErr != nil {
		t.Fatal(marshalErr)
	}
	return string(text), err
}

func TestLoad_AcceptsValidFiles(t *testing.T) {
	t.Setenv("PRUNE_TTL", "7m")
	t.Setenv("PART", "a")
	utf16Text, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String("{mode:'off'}\r\n")
	const offConfig, tableMember = `{"mode":"off"}`, `modelTable:{mine:{contextWindow:9}}`
	for name, testCase := range map[string]struct {
		files    []string
		expected string
	}{
		"plain object":              {[]string{`{mode:'off',}`}, offConfig},
		"nothing set":               {[]string{`{}`}, `{}`},
		"only tools":                {[]string{`{tools:{deny:['x']}}`}, `{"tools":{"deny":["x"]}}`},
		"wrapped":                   {[]string{`{contextPruning:{mode:'off'}, workspace:'~'}`}, offConfig},
		"schema":                    {[]string{`{$schema:'x', mode:'off'}`}, offConfig},
		"comment at the end":        {[]string{"{mode:'off'} // no line break"}, offConfig},
		"comments everywhere":       {[]string{"/** a **/ { // b\r\n mode /* c */ : /**/ 'off' /* d */ , /* e */ }"}, offConfig},
		"stars and slashes":         {[]string{"/*\n * it's 'web_*', see a/b\n */ {hardClear/**/:{placeholder:'/* \\' // */'}}"}, `{"hardClear":{"placeholder":"/* ' // */"}}`},
		"escapes":                   {[]string{"{hardClear:{placeholder:'\\x41\\q\t\\\r\nb'}}"}, `{"hardClear":{"placeholder":"Aq\tb"}}`},
		"keys and spaces":           {[]string{"{env:{café:-1, 名前:+Infinity, default:0xF},\u00a0contextPruning:{mode:'off'}}"}, offConfig},
		"source map comment":        {[]string{"{mode:'off'}\n//# sourceMappingURL=gone"}, offConfig},
		"UTF-8 BOM":                 {[]string{"\ufeff{mode:'off'}"}, offConfig},
		"UTF-16":                    {[]string{utf16Text}, offConfig},
		"numbers":                   {[]string{`{ttl:5, softTrimRatio:.5, minPrunableToolChars:5e4}`}, `{"ttl":"5","softTrimRatio":0.5,"minPrunableToolChars":50000}`},
		"null is unset":             {[]string{`{mode:'off', ttl:null, tools:null}`}, offConfig},
		"OpenClaw, no pruning":      {[]string{`{tools:{allow:['read']}, models:{mode:'replace'}}`}, `{}`},
		"OpenClaw's heartbeat":      {[]string{`{agents:{defaults:{heartbeat:{every:'2h', to:'${UNSET}'}}}}`}, `{"heartbeat":{"every":"2h"}}`},
		"inner heartbeat overrides": {[]string{`{heartbeat:{every:'2h'}, contextPruning:{heartbeat:{every:'1h'}}}`}, `{"heartbeat":{"every":"1h"}}`},
		"unrelated includes":        {[]string{`{models:{$include:'gone'}, agents:{list:{$include:'gone'}, defaults:{contextPruning:{mode:'off'}}}}`}, offConfig},
		"table inside":              {[]string{`{contextPruning:{` + tableMember + `}}`}, `{"window":9}`},
		"sibling table":             {[]string{`{contextPruning:{},` + tableMember + `}`}, `{"window":9}`},
		"sibling table, OpenClaw":   {[]string{`{agents:{defaults:{` + tableMember + `}}}`}, `{"window":9}`},
		"variables":                 {[]string{`{ttl:'${PRUNE_TTL}', hardClear:{placeholder:'$${KEPT} ${lower} $X'}}`}, `{"ttl":"7m","hardClear":{"placeholder":"${KEPT} ${lower} $X"}}`},
		"includes on the key path":  {[]string{`{agents:{$include:'./${PART}'}}`, `{defaults:{contextPruning:{$include:'b'}}}`, `{mode:'off'}`}, offConfig},
		"included list":             {[]string{`{tools:{allow:{$include:'a'}, deny:[]}}`, `['${PART}']`}, `{"tools":{"allow":["a"],"deny":[]}}`},
		"includes merge": {
			[]string{`{$include:['a','b'], ttl:'3m'}`, `{mode:'payback', ttl:'1m', tools:{deny:['x']}}`, `{mode:'off', tools:{deny:['y']}}`},
			`{"mode":"off","ttl":"3m","tools":{"deny":["x","y"]}}`,
		},
	} {
		if actual, err := loadFiles(t, testCase.files...); err != nil || actual != testCase.expected {
			t.Errorf("%s: Load() = %s, %v; expected %s", name, actual, err, testCase.expected)
		}
	}
}

func TestLoad_AcceptsCapturedOpenClawFiles(t *testing.T) {
	for name, expected := range map[string]string{
		"offline.json": `{"mode":"off","heartbeat":{"every":"0m"}}`,
		"openclaw.json": `{"mode":"cache-ttl","ttl":"1h","tools":{"allow":["exec","read","web_*"],"deny":["*image*"]},` +
			`"hardClear":{"enabled":true,"placeholder":"[older output dropped]"},"heartbeat":{"every":"55m"}}`,
	} {
		if actual, err := loadPath(t, testenv.FindTestdata(t, "captures/config/"+name)); err != nil || actual != expected {
			t.Errorf("Load(%s) = %s, %v; expected %s", name, actual, err, expected)
		}
	}
}

func TestLoad_RejectsInvalidFiles(t *testing.T) {
	for expected, files := range map[string][]string{
		`main: no such file`:                                       {},
		`main: the file is empty`:                                  {" \n"},
		`main: line 2 is not valid JSON5`:                          {"{\nmode: off\n}"},
		`main: the top level must be an object`:                    {`[]`},
		`main: unknown key "mdoe"; valid keys are mode, ttl`:       {`{mdoe:'off'}`},
		`main: unknown key "models"`:                               {`{mode:'off', models:{}}`},
		`unknown key "tools.alow"; valid keys are allow, deny`:     {`{tools:{alow:[]}}`},
		`in contextPruning: mode is "on"; it must be one of "off"`: {`{contextPruning:{mode:'on'}}`},
		`ttl is "soon"; it must be a duration`:                     {`{ttl:'soon'}`},
		`hardClear.enabled must be true or false`:                  {`{hardClear:{enabled:'yes'}}`},
		`keepLastAssistants must be a whole number`:                {`{keepLastAssistants:1.5}`},
		`softTrimRatio is +Inf`:                                    {`{softTrimRatio:Infinity}`},
		`contextPruning must be an object`:                         {`{contextPruning:'off'}`},
		`ttl is at the top level; move it`:                         {`{contextPruning:{}, ttl:'1h'}`},
		`remove one of the two`:                                    {`{contextPruning:{}, agents:{defaults:{contextPruning:{}}}}`},
		`in agents.defaults: heartbeat.every is "often"`:           {`{agents:{defaults:{heartbeat:{every:'often'}}}}`},
		`unknown key "modelTable.m.window"`:                        {`{contextPruning:{}, modelTable:{m:{window:1}}}`},
		`ttl: the environment variable NOT_SET is not set`:         {`{ttl:'${NOT_SET}'}`},
		`a: in agents.defaults.contextPruning: side is "both"`:     {`{agents:{$include:'a'}}`, `{defaults:{contextPruning:{side:'both'}}}`},
		`gone: no such file`:                                       {`{agents:{$include:'gone'}}`},
		`a path or a list of paths`:                                {`{$include:1}`},
		`check for an include cycle`:                               {`{$include:'main'}`},
		`more than 256 includes`:                                   {`{$include:[` + strings.Repeat(`'a',`, 300) + `]}`, `{}`},
		`nested deeper than any setting`:                           {`{tools:` + strings.Repeat("[", 20) + strings.Repeat("]", 20) + `}`},
		`nesting depth exceeded`:                                   {`{tools:` + strings.Repeat("[", 500_000) + strings.Repeat("]", 500_000) + `}`},
		`line 3 is not valid JSON5`:                                {"{\nmode: 'off'\nttl: 5}"},
		`expected a value`:                                         {`{ttl: 2*3}`},
		`expected a key`:                                           {`{mode}`},
		`a numeric key must be quoted`:                             {`{1:2}`},
		`has an extra comma`:                                       {`{tools:{deny:[,]}}`},
		`unexpected content after`:                                 {"{}\n{}"},
		`must contain one value`:                                   {`{},{}`},
		`at most 1048576 bytes`:                                    {`{}` + strings.Repeat(" ", maxFileBytes)},
	} {
		if _, err := loadFiles(t, files...); !strings.Contains(fmt.Sprint(err), expected) {
			t.Errorf("Load() error = %.300v, expected it to contain %s", err, expected)
		}
	}
}

func TestPruningOnlyKeys_CoverEveryConfigField(t *testing.T) {
	for field := range reflect.TypeFor[wire.Config]().Fields() {
		key, _, _ := strings.Cut(field.Tag.Get("json"), ",")
		if !slices.Contains(pruningOnlyKeys, key) && key != "tools" && key != "heartbeat" {
			t.Errorf("pruningOnlyKeys does not contain the wire.Config key %s", key)
		}
	}
}

func FuzzLoad(f *testing.F) {
	f.Add(`{mode:'cache-ttl', ttl:5, tools:{allow:["a",],}, softTrim:{maxChars:0x10}} // c`)
	f.Add(`{agents:{defaults:{heartbeat:{every:'${HOME}'}, contextPruning:{$include:['main']}}}}`)
	f.Add(`/**/{contextPruning:{softTrimRatio:+.5e0}, modelTable:{'\u00e9':{readPrice:NaN}}}`)
	path := filepath.Join(f.TempDir(), "main")
	f.Fuzz(func(t *testing.T, text string) {
		if strings.Contains(text, "include") && strings.ContainsAny(text, `/\`) {
			t.Skip("the input could include a file outside the test directory")
		}
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		defaults, err := Load(path)
		if err != nil && !strings.HasPrefix(err.Error(), path) {
			t.Errorf("Load() error = %v, expected the file path as its prefix", err)
		}
		if err := defaults.Validate(); err != nil {
			t.Errorf("Validate() of the loaded settings = %v, expected nil", err)
		}
	})
}
