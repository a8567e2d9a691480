package agentlog

import (
	"encoding/json/jsontext"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/klauspost/compress/zstd"
	"golang.org/x/text/encoding/unicode"

	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/testenv"
)

var sampleByName = map[string]string{
	"pi": piSample, "export": exportSample, "claude": claudeSample, "codex": codexSample, "chat": chatSample, "responses": responsesSample,
	"gemini": geminiSample, "opencode": opencodeSample, "qwen": qwenSample,
}

func compressZstd(log string) string {
	encoder, _ := zstd.NewWriter(nil)
	return string(encoder.EncodeAll([]byte(log), nil))
}

func indentJSON(log string) string {
	var values []string
	for line := range strings.Lines(log) {
		value := jsontext.Value(line)
		_ = value.Indent()
		values = append(values, string(value))
	}
	return joinLines(values...)
}

func convertToCRLF(log string) string { return strings.ReplaceAll(log, "\n", "\r\n") }

func TestDecode_ResultIsIndependentOfEncoding(t *testing.T) {
	for encodingName, encodeLog := range map[string]func(string) string{
		"gzip":             testenv.CompressGzip,
		"zstd":             compressZstd,
		"CRLF":             convertToCRLF,
		"indented":         indentJSON,
		"all combined":     func(log string) string { return testenv.CompressGzip("\ufeff" + convertToCRLF("\n"+indentJSON(log))) },
		"BOM":              func(log string) string { return "\ufeff" + log },
		"blank lines":      func(log string) string { return "\n" + strings.ReplaceAll(log, "\n", "\n \t\n\n") },
		"no final newline": strings.TrimSpace,
		"UTF-16": func(log string) string {
			utf16Log, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(log)
			return utf16Log
		},
	} {
		for name, log := range sampleByName {
			check.Equal(t, name+", "+encodingName, mustDecode(t, encodeLog(log)), mustDecode(t, log))
		}
	}
}

func TestDecode_TruncatedLastLineIsSkipped(t *testing.T) {
	intactSession := decodeSingleSession(t, piSample)
	lastLine := buildPiLine("message", "é", "b", `"x":[true,null,-1.5e3,"\ud83d\ude00\n"]`)
	for length := 1; length < len(lastLine); length++ {
		for _, suffix := range []string{"", "\r\n\r\n"} {
			session := decodeSingleSession(t, piSample+lastLine[:length]+suffix)
			check.Equal(t, "requests", session.Requests, intactSession.Requests)
			checkNoteContains(t, session, "last line is incomplete")
		}
	}
}

func TestDecode_SkipsOnlyCorruptLines(t *testing.T) {
	fullLine := buildPiLine("message", "x", "u", `"message":{"role":"user","content":"a \" }"}`)
	for name, log := range sampleByName {
		intactSessions, lines := mustDecode(t, log), strings.SplitAfter(log, "\n")
		for lineIndex := range len(lines) - 2 {
			for _, corruptText := range []string{"garbage\n", "42\n", strings.Repeat("[", 20_000) + "\n", fullLine[:30] + "\n", fullLine[:len(fullLine)-1] + "\n", fullLine[:len(fullLine)-4], "\x00\x00\x00"} {
				actual := mustDecode(t, strings.Join(slices.Insert(slices.Clone(lines), lineIndex, corruptText), ""))
				check.Equal(t, name, actual[0].Requests, intactSessions[0].Requests)
				checkNoteContains(t, actual[0], fmt.Sprint("in line ", lineIndex+1))
			}
		}
	}
}

func TestDecode_PreservesInvalidUnicodeAndLongText(t *testing.T) {
	for _, content := range []string{`\ud83d`, "\xff\xfe", strings.Repeat("long ", 1<<20)} {
		session := decodeSingleSession(t, strings.Replace(piSample, `"content":"u"`, `"content":"`+content+`"`, 1))
		if string(session.Requests[0].NewMessages[0]) != `{"role":"user","content":"`+content+`"}` {
			t.Errorf("Decode modified the message content %.10q, expected identical bytes", content)
		}
	}
}

func TestDecode_InvalidLogErrorStatesCause(t *testing.T) {
	compressedLog := testenv.CompressGzip(piSample)
	for _, test := range []struct{ log, expected string }{
		{"", "log: the file is empty"},
		{"\ufeff\r\n \n", "the file is empty"},
		{"name,size\n", "not a pi, OpenClaw"},
		{`{"theme":"dark"}`, "not a pi, OpenClaw"},
		{joinLines(piHeader, buildPiUser("u", "")), "no model request"},
		{joinLines(piHeader, "", `{"type":"mess`, buildPiUser("u", "")), "no model request; skipped malformed JSON objects in line 3"},
		{"\n{\n\"messages\": [\n oops ]}", "line 4: not valid JSON"},
		{chatSample[:40], "line 1: not valid JSON: unexpected EOF"},
		{compressedLog[:len(compressedLog)/2], "compressed data is truncated"},
		{testenv.CompressGzip(sqliteMagic), "uncompressed file"},
	} {
		_, err := Decode("log", strings.NewReader(test.log))
		checkErrorContains(t, err, test.expected)
	}
}

func TestDecode_ErrorOmitsLogContent(t *testing.T) {
	_, err := Decode("log", strings.NewReader(`{"private":{"words":oops}}`))
	if err == nil || strings.Contains(err.Error(), "private") {
		t.Errorf("Decode error = %v, expected an error without log content", err)
	}
}

func TestDecode_ReadErrorIsNotTreatedAsTruncation(t *testing.T) {
	readErr := errors.New("disk failed")
	_, err := Decode("log", io.MultiReader(strings.NewReader(piSample+`{"ty`), iotest.ErrReader(readErr)))
	if !errors.Is(err, readErr) {
		t.Errorf("Decode error = %v, expected %v", err, readErr)
	}
}

type repeatingReader byte

func (r repeatingReader) Read(p []byte) (int, error) {
	for i := range p {
		p[i] = byte(r)
	}
	return len(p), nil
}

func TestDecode_EnforcesSizeLimits(t *testing.T) {
	_, err := decode("log", strings.NewReader(testenv.CompressGzip(piSample+strings.Repeat("\n", 1<<20))), 1<<16)
	checkErrorContains(t, err, errLogTooLarge.Error())
	_, err = Decode("log", io.MultiReader(strings.NewReader(piSample), repeatingReader('x')))
	checkErrorContains(t, err, "line 6: record exceeds the limit of 128 MiB")
}

func TestRead_MissingFileErrorContainsPathOnce(t *testing.T) {
	path := filepath.Join(t.TempDir(), "gone.jsonl")
	_, err := Read(path)
	if err == nil || strings.Count(err.Error(), path) != 1 {
		t.Errorf("Read error = %v, expected the path exactly once", err)
	}
}

func checkWellFormed(t testing.TB, sessions []Session) {
	t.Helper()
	if len(sessions) == 0 {
		t.Fatal("got 0 sessions and a nil error, expected at least 1 session")
	}
	for _, session := range sessions {
		previousMs := int64(0)
		for i, request := range session.Requests {
			usage, baseLength := request.Usage, 0
			if request.PrefixLength > 0 {
				baseRequest := session.Requests[i-1-request.SkippedRequestCount]
				baseLength = baseRequest.PrefixLength + len(baseRequest.NewMessages)
			}
			if request.PrefixLength > baseLength || request.StartedAtMs < previousMs || usage.CacheReadTokens+usage.CacheWriteTokens > usage.PromptTokens || usage.CacheWrite1hTokens > usage.CacheWriteTokens {
				t.Fatalf("%s, request %d: PrefixLength = %d (base length %d), StartedAtMs = %d (previous %d), Usage = %+v; expected a prefix within the base, non-decreasing times and cache counts within the prompt", session.Name, i, request.PrefixLength, baseLength, request.StartedAtMs, previousMs, usage)
			}
			for _, message := range slices.Concat(request.NewMessages, request.Reply) {
				if value := jsontext.Value(message); !value.IsValid(allowInvalidUTF8, allowDuplicateNames) || value.Kind() != '{' {
					t.Fatalf("%s, request %d: message = %.200q, expected a JSON object", session.Name, i, message)
				}
			}
			previousMs = request.StartedAtMs
		}
	}
}

func FuzzDecode(f *testing.F) {
	for _, log := range sampleByName {
		f.Add(log)
		f.Add(indentJSON(log))
	}
	f.Fuzz(func(t *testing.T, log string) {
		if sessions, err := decode("log", strings.NewReader(log), 1<<20); err == nil {
			checkWellFormed(t, sessions)
		}
	})
}
