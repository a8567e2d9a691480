package agentlog

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/testenv"
)

// The files in testdata/logs were written by Gemini CLI 0.72.0 and opencode 1.19.5, run against a scripted model. The
// expected token counts and history lengths are those of the requests that the model received.

func readRecordedLog(t testing.TB, name string) string {
	t.Helper()
	file, err := os.Open(testenv.FindTestdata(t, "logs/"+name+".gz"))
	check.NoError(t, err)
	defer file.Close()
	decompressedStream, err := openDecompressor(file)
	check.NoError(t, err)
	log, err := io.ReadAll(decompressedStream)
	check.NoError(t, err)
	return string(log)
}

// formatHistoryLengths returns the message count of each request, prefixed with "*" if the request follows a
// compaction.
func formatHistoryLengths(session Session) string {
	var lengths []string
	for request, history := range session.Histories() {
		if lengths = append(lengths, fmt.Sprint(len(history))); request.FollowsCompaction {
			lengths[len(lengths)-1] = "*" + lengths[len(lengths)-1]
		}
	}
	return strings.Join(lengths, " ")
}

func TestGeminiCLI_ParsesRecordedLog(t *testing.T) {
	session := decodeSingleSession(t, readRecordedLog(t, "gemini-cli.jsonl"))
	check.Equal(t, "source, format and model", session.Source+" "+session.Format+" "+session.Requests[0].Model, "gemini-cli gemini gemini-3.1-pro-preview-customtools")
	check.Equal(t, "prompt tokens", listPromptTokens(session), []int{13394, 14730, 17368, 17496, 18832, 18910, 20246, 14828, 14779})
	// Gemini CLI sends its initial context and the first user message as one message.
	check.Equal(t, "lengths", formatHistoryLengths(session), "2 4 6 8 10 12 14 *8 *6")
	check.Equal(t, "prefix length after resume", session.Requests[5].PrefixLength, 10)
	check.Equal(t, "cache read tokens", session.Requests[1].Usage.CacheReadTokens, 13394)
	check.Equal(t, "notes", session.Notes, nil)
}

var geminiSample = joinLines(`{"sessionId":"s","projectHash":"p","messages":[`+
	`{"id":"u","timestamp":"`+formatTimestamp(1)+`","type":"user","content":"u"},{"id":"i","type":"info","content":"notice"},`+
	`{"id":"a","timestamp":"`+formatTimestamp(2)+`","type":"gemini","content":"a","model":"m","tokens":{"input":10},`+
	`"toolCalls":[{"id":"c","name":"read","args":{},"timestamp":"`+formatTimestamp(3)+`","result":[{"functionResponse":{"id":"c","name":"read","response":{"output":"r"}}}]}]},`+
	`{"id":"b","timestamp":"`+formatTimestamp(4)+`","type":"gemini","content":"b","model":"m","tokens":{"input":20}}]}`,
	`{"$rewindTo":"b"}`,
	`{"$patch":{"id":"u","content":[{"text":"v"}]}}`,
	`{"id":"d","timestamp":"`+formatTimestamp(5)+`","type":"gemini","content":"d","model":"m"}`,
	`{"id":"d","timestamp":"`+formatTimestamp(5)+`","type":"gemini","content":"d","model":"m","tokens":{"input":30}}`,
	`{"$set":{"messages":[{"id":"s","type":"user","content":"S"}]}}`,
	`{"id":"e","timestamp":"`+formatTimestamp(6)+`","type":"gemini","content":"e","model":"m","tokens":{"input":5}}`)

func TestGeminiCLI_ParsesOldLayoutAndPatches(t *testing.T) {
	session := decodeSingleSession(t, geminiSample)
	checkHistories(t, session, "u", "u a+c c", "v a+c c", "*S")
	check.Equal(t, "prompt tokens", listPromptTokens(session), []int{10, 20, 30, 5})
	check.Equal(t, "times", listStartSeconds(session), []int{1, 3, 5, 6})
}

func TestGeminiCLI_SubAgentReferencesParent(t *testing.T) {
	dir := t.TempDir()
	mainPath := writeFile(t, filepath.Join(dir, "session-2027-01-15T08-00-0123abcd.jsonl"), geminiSample)
	subAgentPath := writeFile(t, filepath.Join(dir, "0123abcd-ef", "x.jsonl"), strings.Replace(geminiSample, "{", `{"kind":"subagent",`, 1))
	check.Equal(t, "parent", mustRead(t, subAgentPath)[0].Parent, mainPath)
}

func TestOpencode_ParsesRecordedDatabaseAndExport(t *testing.T) {
	path := filepath.Join(t.TempDir(), "opencode.db")
	db := openWritableDatabase(t, path)
	mustExec(t, db, "BEGIN;"+readRecordedLog(t, "opencode.sql")+"COMMIT;")
	check.Equal(t, "log files", mustFindLogs(t, filepath.Dir(path), 1), []string{path})
	sessions := mustRead(t, path)
	if len(sessions) != 3 {
		t.Fatalf("Read returned %d sessions, expected 3", len(sessions))
	}
	mainSession, subAgentSession, forkSession := sessions[0], sessions[1], sessions[2]
	check.Equal(t, "prompt tokens", listPromptTokens(mainSession), []int{10523, 11967, 14774, 14910, 15081, 16512, 1540, 15196, 3560, 12164})
	// In the actual requests, adjacent messages with the same role are merged.
	check.Equal(t, "lengths", formatHistoryLengths(mainSession), "1 3 6 8 10 12 1 *14 1 *9")
	check.Equal(t, "sub-agent", fmt.Sprint(subAgentSession.Parent, listPromptTokens(subAgentSession)), fmt.Sprint(mainSession.Name, []int{8267, 9711}))
	check.Equal(t, "export", decodeSingleSession(t, readRecordedLog(t, "opencode-export.json")).Requests, mainSession.Requests)
	for i, request := range mainSession.Requests {
		if request.DeduplicationKey == 0 || forkSession.Requests[i].DeduplicationKey != request.DeduplicationKey {
			t.Errorf("request %d: expected the same non-zero DeduplicationKey in the main session and the fork", i)
		}
	}

	mustExec(t, db, `UPDATE part SET data = '{"type":"te' WHERE rowid = 2`)
	corruptSession := mustRead(t, path)[0]
	checkNoteContains(t, corruptSession, "row 2")
	check.Equal(t, "prompt tokens after corruption", listPromptTokens(corruptSession), listPromptTokens(mainSession))
}

var opencodeSample = joinLines(`{"info":{"id":"s"},"messages":[{"info":{"id":"u","role":"user"},"parts":[{"type":"text","text":"u"},{"type":"text","text":"x","ignored":true}]},` +
	`{"info":{"id":"a","role":"assistant","time":{"created":1800000001000}},"parts":[{"type":"step-start"},` +
	`{"type":"tool","tool":"read","callID":"c","state":{"status":"completed","input":{},"output":"r","time":{"compacted":1800000040000}}},` +
	`{"type":"step-finish","tokens":{"input":1,"cache":{"read":2,"write":4}}},{"type":"step-start"},{"type":"text","text":"a"},{"type":"step-finish","tokens":{"input":9}}]},` +
	`{"info":{"id":"f","role":"assistant","error":{},"time":{"created":1800000035000}},"parts":[]},` +
	`{"info":{"id":"b","role":"assistant","time":{"created":1800000050000},"tokens":{"input":8}},"parts":[{"type":"text","text":"b"}]}]}`)

func TestOpencode_ParsesStepsFailuresAndClearedResults(t *testing.T) {
	session := decodeSingleSession(t, opencodeSample)
	checkHistories(t, session, "u", "u c r", "!u c r a", "u c [Old tool result content cleared] a")
	check.Equal(t, "prompt tokens", listPromptTokens(session), []int{7, 9, 0, 8})
}

func buildQwenLine(kind, uuid, parent, extraMembers string) string {
	return fmt.Sprintf(`{"uuid":%q,"parentUuid":%s,"sessionId":"s","timestamp":%q,"type":%q,%s}`, uuid, formatParentID(parent), formatTimestamp(1), kind, extraMembers)
}

var qwenSample = joinLines(
	buildQwenLine("system", "t", "", `"subtype":"ui_telemetry","systemPayload":{}`),
	buildQwenLine("user", "u", "t", `"message":{"role":"user","parts":[{"text":"u"}]}`),
	buildQwenLine("assistant", "a", "u", `"model":"qwen3-coder","message":{"role":"model","parts":[{"text":"a"}]}`),
	buildQwenLine("assistant", "a", "u", `"message":{"role":"model","parts":[{"functionCall":{"id":"c","name":"read"}}]},"usageMetadata":{"promptTokenCount":10}`),
	buildQwenLine("tool_result", "r", "a", `"message":{"role":"user","parts":[{"functionResponse":{"id":"c","name":"read","response":{"output":"r"}}}]}`),
	buildQwenLine("assistant", "b", "r", `"message":{"role":"model","parts":[{"text":"b"}]},"usageMetadata":{"promptTokenCount":20,"cachedContentTokenCount":10}`),
	buildQwenLine("system", "k", "b", `"subtype":"chat_compression","systemPayload":{"compressedHistory":[{"role":"user","parts":[{"text":"S"}]}]}`),
	buildQwenLine("assistant", "d", "k", `"message":{"role":"model","parts":[{"text":"d"}]},"usageMetadata":{"promptTokenCount":5}`),
)

func TestQwenCode_IsNotDetectedAsClaudeCode(t *testing.T) {
	session := decodeSingleSession(t, qwenSample)
	check.Equal(t, "source, format and model", session.Source+" "+session.Format+" "+session.Requests[0].Model, "qwen-code gemini qwen3-coder")
	checkHistories(t, session, "u", "u a c c", "*S")
	check.Equal(t, "prompt tokens", listPromptTokens(session), []int{10, 20, 5})
}

func TestFormatDetection_MessagesOverrideEnvelope(t *testing.T) {
	session := decodeSingleSession(t, joinLines(buildPiUser("u", ""),
		buildPiLine("message", "a", "u", `"message":{"role":"assistant","content":[{"type":"tool_use","id":"c","name":"Read","input":{}}]}`)))
	check.Equal(t, "format", session.Format, "anthropic")
	checkNoteContains(t, session, "another agent's log")
}

func TestMessageList_FindsHistoryUnderNonStandardKey(t *testing.T) {
	const messagesJSON = `[{"role":"user","content":"u"},{"role":"assistant","content":"a"},{"role":"user","content":"v"}]`
	for _, log := range []string{
		`{"history":` + messagesJSON + `}`, `{"data":` + messagesJSON + `}`, `{"data":{"messages":` + messagesJSON + `}}`, `{"data":[{"traj":` + messagesJSON + `}]}`,
		`{"demo":[{"role":"user","content":"x"}],"history":` + messagesJSON + `}`,
	} {
		checkHistories(t, decodeSingleSession(t, log), "u", "u a v")
	}
	checkHistories(t, decodeSingleSession(t, `{"object":"list","data":[{"role":"assistant","content":"a"},{"role":"user","content":"u"}]}`), "u")
	geminiSession := decodeSingleSession(t, `{"contents":[{"parts":[{"text":"u"}]},{"role":"model","parts":[{"text":"a"}]}],"usageMetadata":{"promptTokenCount":7}}`)
	check.Equal(t, "Gemini format and prompt tokens", fmt.Sprint(geminiSession.Format, listPromptTokens(geminiSession)), "gemini[7]")
}

func TestCodex_ParsesContextWindowAndCacheWrites(t *testing.T) {
	request := decodeSingleSession(t, joinLines(
		`{"type":"response_item","payload":{"type":"message","role":"user","content":"u"}}`,
		`{"type":"response_item","payload":{"type":"message","role":"assistant","content":"a"}}`,
		`{"type":"event_msg","payload":{"type":"token_count","info":{"model_context_window":258400,`+
			`"last_token_usage":{"input_tokens":100,"cached_input_tokens":60,"cache_write_input_tokens":30}}}}`)).Requests[0]
	check.Equal(t, "window", request.ContextWindow, 258_400)
	check.Equal(t, "usage", request.Usage, Usage{PromptTokens: 100, CacheReadTokens: 60, CacheWriteTokens: 30})
}

func TestAnthropicUsage_PromptTokensComeFromLastIteration(t *testing.T) {
	session := decodeSingleSession(t, joinLines(`{"type":"user","message":{"content":"u"}}`, `{"type":"assistant","message":{"content":"a","usage":{"input_tokens":30,"cache_read_input_tokens":200,`+
		`"iterations":[{"type":"message","input_tokens":10,"cache_read_input_tokens":100},{"type":"message","input_tokens":20,"cache_read_input_tokens":100},{"type":"compaction","input_tokens":999}]}}}`))
	check.Equal(t, "prompt tokens", listPromptTokens(session), []int{120})
}

func TestFindDefaultLogDirectories_UsesDefaultsAndEnvironment(t *testing.T) {
	homeDir, codexDir := t.TempDir(), t.TempDir()
	for _, envName := range []string{"CLAUDE_CONFIG_DIR", "XDG_DATA_HOME", "GEMINI_CLI_HOME", "QWEN_HOME", "PI_CODING_AGENT_DIR", "OPENCLAW_STATE_DIR"} {
		t.Setenv(envName, "")
	}
	t.Setenv("HOME", homeDir)
	t.Setenv("USERPROFILE", homeDir)
	t.Setenv("CODEX_HOME", codexDir)
	expected := []string{
		writeFile(t, filepath.Join(homeDir, ".claude/projects/p/a.jsonl"), ""),
		writeFile(t, filepath.Join(codexDir, "sessions/2027/b.jsonl"), ""),
		writeFile(t, filepath.Join(homeDir, ".gemini/tmp/p/chats/c.json"), geminiSample),
	}
	for _, ignoredPath := range []string{".claude/history.jsonl", ".codex/sessions/d.jsonl", ".gemini/tmp/p/checkpoint.json", ".pi/agent/sessions/notes.txt"} {
		writeFile(t, filepath.Join(homeDir, ignoredPath), chatSample)
	}
	directories, errs := FindDefaultLogDirectories()
	var actual []string
	for _, directory := range directories {
		actual = append(actual, directory.Files...)
	}
	check.Equal(t, "files", actual, expected)
	check.Equal(t, "errors", errs, nil)
}

func fuzzWithHeader(f *testing.F, header string, seeds ...string) {
	for _, seed := range seeds {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, log string) {
		if sessions, err := decode("log", strings.NewReader(header+"\n"+log), 1<<20); err == nil {
			checkWellFormed(t, sessions)
		}
	})
}

func FuzzGeminiCLI(f *testing.F) {
	fuzzWithHeader(f, `{"sessionId":"s","projectHash":"p"}`, geminiSample, geminiSample+joinLines(`{"$patch":{"removeIds":["s"],"orderIds":["e","a"]}}`, `{"type":"gemini"}`))
}

func FuzzOpencode(f *testing.F) {
	fuzzWithHeader(f, `{"info":{"role":"user"},"parts":[]}`, opencodeSample, strings.Replace(opencodeSample, `"id":"b"`, `"summary":true`, 1))
}

func FuzzQwenCode(f *testing.F) {
	fuzzWithHeader(f, `{"type":"user","message":{"parts":[]}}`, qwenSample)
}

func FuzzCorruptLines(f *testing.F) { fuzzWithHeader(f, piHeader, piSample[:90]+piSample) }
