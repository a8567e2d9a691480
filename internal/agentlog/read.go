package agentlog

import (
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/tidwall/gjson"
)

// Errors that callers can distinguish from a corrupt log.
var (
	// ErrEmpty is returned for a file that contains only whitespace.
	ErrEmpty = errors.New("the file is empty")
	// ErrUnknownFormat is returned for a file that matches no supported log format.
	ErrUnknownFormat = errors.New("not a pi, OpenClaw, Claude Code, Codex, opencode, Gemini CLI or Qwen Code log, nor a history of messages")
	// ErrNoRequests is returned for a log without model requests.
	ErrNoRequests = errors.New("the log contains no model request")
)

var errNotObject = errors.New("log entry is not a JSON object")

// logReader accumulates the records of one log format.
type logReader interface {
	addRecord(record gjson.Result, fields jsonObject) error
	finishBuilders() ([]*sessionBuilder, error)
}

// Read returns the sessions in the file at path: usually one, or several for a database or a log with sub-agents. Each
// session has at least one request. Error messages start with path.
func Read(path string) ([]Session, error) {
	if readSQLiteHeader(path) != nil {
		sessions, err := readDatabase(path)
		if err != nil {
			return nil, wrapPathError(path, err)
		}
		return sessions, nil
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, wrapPathError(path, err)
	}
	defer file.Close()
	return Decode(path, file)
}

// Decode is like Read for a stream. It does not support databases.
func Decode(name string, r io.Reader) ([]Session, error) {
	sessions, err := decode(name, r, MaxLogBytes)
	if err != nil {
		return nil, wrapPathError(name, err)
	}
	return sessions, nil
}

func decode(name string, r io.Reader, limitBytes int64) ([]Session, error) {
	decompressedStream, err := openDecompressor(r)
	if err != nil {
		return nil, err
	}
	defer decompressedStream.Close()

	var formatReader logReader
	scanner := newRecordScanner(decompressedStream, limitBytes, func(record gjson.Result) (isFormatKnown bool, err error) {
		fields := record.Map()
		// The first records of a log may not identify its format, or may be records that Qwen Code shares with Claude
		// Code.
		claudeCandidate, isClaude := formatReader.(*claudeReader)
		isMisdetectedQwen := isClaude && len(claudeCandidate.agents[0].Requests) == 0 && isQwenLine(fields)
		if formatReader == nil || isMisdetectedQwen {
			if formatReader = selectReader(name, fields); formatReader == nil {
				return false, nil
			}
		}
		return true, formatReader.addRecord(record, fields)
	})
	if err := scanner.readRecords(); err != nil {
		return nil, err
	}
	builders, err := formatReader.finishBuilders()
	if err != nil {
		return nil, err
	}
	scanner.corruption.addNoteTo(builders...)
	if scanner.isTruncated {
		for _, builder := range builders {
			builder.addNote("the last line is incomplete, and was skipped")
		}
	}
	sessions, err := buildSessions(builders)
	if err != nil && scanner.corruption.count > 0 {
		err = fmt.Errorf("%w; %s", err, &scanner.corruption)
	}
	return sessions, err
}

// selectReader returns a logReader for the log format that record belongs to, or nil.
func selectReader(name string, record jsonObject) logReader {
	switch {
	case isPiEntry(record):
		return newPiReader(name, SourcePi)
	case isExportEvent(record):
		return &exportReader{name: name}
	case isQwenLine(record):
		return newQwenReader(name)
	case isClaudeLine(record):
		return newClaudeReader(name)
	case isCodexLine(record):
		return newCodexReader(name)
	case isGeminiRecord(record):
		return newGeminiReader(name)
	case isOpencodeExport(record):
		return &opencodeExportReader{name: name}
	case isMessage(record) || findRequestBodies(record, 0) != nil:
		return &listReader{name: name}
	}
	return nil
}

func wrapPathError(path string, err error) error {
	if pathErr, ok := errors.AsType[*os.PathError](err); ok && pathErr.Path == path {
		err = pathErr.Err
	}
	return fmt.Errorf("%s: %w", path, err)
}
