package agentlog

import (
	"bufio"
	"bytes"
	"encoding/json/jsontext"
	"errors"
	"fmt"
	"io"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"
	"github.com/tidwall/gjson"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Limits on decompressed sizes, in bytes.
const (
	// MaxLogBytes bounds a log file, or the total of the transcripts in a database.
	MaxLogBytes = 1 << 30
	// MaxRecordBytes bounds a line, a database row, or a file of indented JSON.
	MaxRecordBytes = 128 << 20
)

var (
	errLogTooLarge    = fmt.Errorf("decompressed log exceeds the limit of %d MiB", MaxLogBytes>>20)
	errRecordTooLarge = fmt.Errorf("record exceeds the limit of %d MiB", MaxRecordBytes>>20)

	gzipMagic = []byte{0x1f, 0x8b}
	zstdMagic = []byte{0x28, 0xb5, 0x2f, 0xfd}

	// Agents truncate tool output in the middle of a UTF-8 sequence and log the result unchanged.
	allowInvalidUTF8    = jsontext.AllowInvalidUTF8(true)
	allowDuplicateNames = jsontext.AllowDuplicateNames(true)
)

// readBufferBytes is the initial size of the buffers that read a log. The line buffer grows up to MaxRecordBytes.
const readBufferBytes = 64 << 10

// openDecompressor detects gzip or zstd by its magic number and returns a reader of the decompressed data. Other input
// is passed through.
func openDecompressor(r io.Reader) (io.ReadCloser, error) {
	bufferedReader := bufio.NewReaderSize(r, readBufferBytes)
	magic, err := bufferedReader.Peek(len(zstdMagic))
	switch {
	case err != nil && !errors.Is(err, io.EOF):
		return nil, err
	case bytes.HasPrefix(magic, gzipMagic):
		return gzip.NewReader(bufferedReader)
	case bytes.HasPrefix(magic, zstdMagic):
		decoder, err := zstd.NewReader(bufferedReader, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(MaxRecordBytes))
		if err != nil {
			return nil, err
		}
		return decoder.IOReadCloser(), nil
	}
	return io.NopCloser(bufferedReader), nil
}

func newUTF8Reader(r io.Reader) io.Reader {
	return transform.NewReader(r, unicode.BOMOverride(transform.Nop))
}

// limitedReader returns errLogTooLarge at the limit, where io.LimitReader would return io.EOF.
type limitedReader struct {
	source         io.Reader
	remainingBytes int64
}

func (l *limitedReader) Read(p []byte) (int, error) {
	n, err := l.source.Read(p)
	if l.remainingBytes -= int64(n); l.remainingBytes < 0 {
		return 0, errLogTooLarge
	}
	if errors.Is(err, io.ErrUnexpectedEOF) {
		err = errors.New("decompress log: compressed data is truncated")
	}
	return n, err
}

// recordScanner splits a log into JSON values, either one per line or indented over several lines. Each element of a
// top-level array is a record.
//
// Each line is first parsed on its own. An incomplete value before the log format is known switches to
// readIndentedJSON, unless two complete objects follow. An incomplete last line sets isTruncated. Any other invalid
// line is skipped and counted in corruption, and complete objects at its end are recovered.
type recordScanner struct {
	lineScanner *bufio.Scanner
	lineNumber  int
	// lookahead has the lines that peekLines read and scanLine has not yet returned.
	lookahead [][]byte
	// visitRecord processes one record and reports whether the log format has been detected.
	visitRecord   func(gjson.Result) (isFormatKnown bool, err error)
	isFormatKnown bool
	corruption    corruptionReport
	// firstParseErr is the error of the first corrupt line.
	firstParseErr error
	// isTruncated is set if the last line was incomplete and was skipped.
	isTruncated bool
}

// maxLookaheadLines bounds the blank lines that peekLines buffers to reach a non-blank line.
const maxLookaheadLines = 1000

// maxLeadingCorruptLines is the number of corrupt lines tolerated before a record identifies the log format.
const maxLeadingCorruptLines = 20

func newRecordScanner(r io.Reader, limitBytes int64, visitRecord func(gjson.Result) (bool, error)) *recordScanner {
	lineScanner := bufio.NewScanner(newUTF8Reader(&limitedReader{r, limitBytes}))
	lineScanner.Buffer(make([]byte, readBufferBytes), MaxRecordBytes)
	lineScanner.Split(newLineSplitter())
	return &recordScanner{lineScanner: lineScanner, visitRecord: visitRecord, corruption: corruptionReport{unit: "line"}}
}

// newLineSplitter returns a split function like bufio.ScanLines that resumes its newline search after each read.
// bufio.ScanLines restarts the search, which is quadratic in the line length.
func newLineSplitter() bufio.SplitFunc {
	searchedBytes := 0
	return func(data []byte, atEOF bool) (int, []byte, error) {
		if !atEOF && bytes.IndexByte(data[searchedBytes:], '\n') < 0 {
			searchedBytes = len(data)
			return 0, nil, nil
		}
		searchedBytes = 0
		return bufio.ScanLines(data, atEOF)
	}
}

// scanLine returns the next line, or false at the end of the input.
func (s *recordScanner) scanLine() (line []byte, ok bool) {
	if len(s.lookahead) > 0 {
		line, s.lookahead = s.lookahead[0], s.lookahead[1:]
	} else if s.lineScanner.Scan() {
		line = s.lineScanner.Bytes()
	} else {
		return nil, false
	}
	s.lineNumber++
	return line, true
}

// scanNonBlankLine returns the next non-blank line, or nil at the end of the input.
func (s *recordScanner) scanNonBlankLine() []byte {
	for line, ok := s.scanLine(); ok; line, ok = s.scanLine() {
		if line = bytes.TrimSpace(line); len(line) > 0 {
			return line
		}
	}
	return nil
}

// peekLines returns up to count of the next non-blank lines without consuming them. It invalidates the buffer of the
// current line.
func (s *recordScanner) peekLines(count int) (lines [][]byte) {
	for i := 0; len(lines) < count; i++ {
		if i == len(s.lookahead) {
			if i == maxLookaheadLines || !s.lineScanner.Scan() {
				break
			}
			s.lookahead = append(s.lookahead, bytes.Clone(s.lineScanner.Bytes()))
		}
		if line := bytes.TrimSpace(s.lookahead[i]); len(line) > 0 {
			lines = append(lines, line)
		}
	}
	return lines
}

func (s *recordScanner) wrapScanError() error {
	if errors.Is(s.lineScanner.Err(), bufio.ErrTooLong) {
		return fmt.Errorf("line %d: %w", s.lineNumber+1, errRecordTooLarge)
	}
	return s.lineScanner.Err()
}

func (s *recordScanner) readRecords() error {
	line := s.scanNonBlankLine()
	if line == nil && s.wrapScanError() == nil {
		return ErrEmpty
	}
	for isFirstLine := true; line != nil; line, isFirstLine = s.scanNonBlankLine(), false {
		record, err := parseRecord(line)
		switch {
		case err == nil:
			err = s.emitRecords(record, s.lineNumber)
		case isFirstLine && bytes.HasPrefix(line, []byte(sqliteMagic)):
			return errors.New("a SQLite database can be read only from an uncompressed file")
		default:
			err = s.handleInvalidLine(bytes.Clone(line), err)
		}
		if err != nil {
			return err
		}
		if !s.isFormatKnown && s.corruption.count > maxLeadingCorruptLines {
			break
		}
	}
	switch {
	case s.wrapScanError() != nil:
		return s.wrapScanError()
	case !s.isFormatKnown && s.firstParseErr != nil:
		return fmt.Errorf("%w: %w", ErrUnknownFormat, s.firstParseErr)
	case !s.isFormatKnown:
		return ErrUnknownFormat
	}
	return nil
}

// handleInvalidLine processes a line that is not a JSON value: either the start of an indented value, or a corrupt
// line.
func (s *recordScanner) handleInvalidLine(line []byte, parseErr error) error {
	nextLines, isIncomplete := s.peekLines(2), errors.Is(parseErr, io.ErrUnexpectedEOF)
	// Inside one JSON value, two complete objects cannot be adjacent without a comma.
	isTornWrite := len(nextLines) == 2 && isObject(nextLines[0]) && isObject(nextLines[1])
	switch {
	case s.wrapScanError() != nil:
		return s.wrapScanError()
	case isIncomplete && !s.isFormatKnown && !isTornWrite:
		return s.readIndentedJSON(line)
	case isIncomplete && len(nextLines) == 0:
		s.isTruncated = true
		return nil
	}
	s.skipLine(s.lineNumber, parseErr)
	for _, record := range recoverTrailingRecords(line) {
		if err := s.emitRecords(record, s.lineNumber); err != nil {
			return err
		}
	}
	return nil
}

func isObject(line jsontext.Value) bool {
	return line.Kind() == '{' && line.IsValid(allowInvalidUTF8, allowDuplicateNames)
}

func (s *recordScanner) skipLine(lineNumber int, parseErr error) {
	if s.corruption.addLocation(lineNumber); s.firstParseErr == nil {
		s.firstParseErr = fmt.Errorf("line %d: %w", lineNumber, parseErr)
	}
}

// readIndentedJSON parses the remainder of the log as JSON values that span lines.
func (s *recordScanner) readIndentedJSON(firstLine []byte) error {
	lineNumber, remainder := s.lineNumber, bytes.Clone(firstLine)
	for nextLine, ok := s.scanLine(); ok; nextLine, ok = s.scanLine() {
		if remainder = append(append(remainder, '\n'), nextLine...); len(remainder) > MaxRecordBytes {
			return fmt.Errorf("indented JSON starting at line %d: %w", lineNumber, errRecordTooLarge)
		}
	}
	if err := s.wrapScanError(); err != nil {
		return err
	}
	countedBytes := int64(0)
	findLineNumber := func(offset int64) int {
		lineNumber, countedBytes = lineNumber+bytes.Count(remainder[countedBytes:offset], []byte{'\n'}), offset
		return lineNumber
	}
	for decoder := jsontext.NewDecoder(bytes.NewBuffer(remainder), allowInvalidUTF8, allowDuplicateNames); ; {
		value, err := decoder.ReadValue()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if syntaxErr, ok := errors.AsType[*jsontext.SyntacticError](err); ok {
			return fmt.Errorf("line %d: %w", findLineNumber(syntaxErr.ByteOffset), wrapSyntaxError(err))
		}
		startLine := findLineNumber(decoder.InputOffset() - int64(len(value)))
		record, err := parseRecord(bytes.Clone(value))
		if err != nil {
			return fmt.Errorf("line %d: %w", startLine, err)
		}
		if err := s.emitRecords(record, startLine); err != nil {
			return err
		}
	}
}

func (s *recordScanner) emitRecords(record gjson.Result, lineNumber int) (err error) {
	visitItem := func(_, item gjson.Result) bool {
		if !item.IsObject() {
			s.skipLine(lineNumber, errNotObject)
		} else if s.isFormatKnown, err = s.visitRecord(item); err != nil {
			err = fmt.Errorf("line %d: %w", lineNumber, err)
		}
		return err == nil
	}
	if record.IsArray() {
		record.ForEach(visitItem)
	} else {
		visitItem(record, record)
	}
	return err
}

// parseRecord validates value and removes its whitespace in place, so that the file's formatting does not affect the
// messages.
func parseRecord(value jsontext.Value) (gjson.Result, error) {
	if err := value.Compact(allowInvalidUTF8, allowDuplicateNames); err != nil {
		return gjson.Result{}, wrapSyntaxError(err)
	}
	return gjson.ParseBytes(value), nil
}

// wrapSyntaxError removes the JSON pointer from a syntax error, because the pointer quotes log content.
func wrapSyntaxError(err error) error {
	if syntaxErr, ok := errors.AsType[*jsontext.SyntacticError](err); ok {
		err = syntaxErr.Err
	}
	return fmt.Errorf("not valid JSON: %w", err)
}
