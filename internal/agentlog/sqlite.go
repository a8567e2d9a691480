package agentlog

import (
	"database/sql"
	"errors"
	"fmt"

	"github.com/klauspost/compress/zstd"
)

// A SQLite log is read in one read transaction, and its columns identify the schema: opencode's table part, or else
// OpenClaw's table transcript_events. For OpenClaw, each session's rows are passed to a piReader in seq order. The
// optional columns event_zstd (compressed events) and session_windows.spawned_by (parent sessions) are used if they
// exist. A row that is not a JSON object is skipped and reported in a note. An event above MaxRecordBytes, or a total
// above MaxLogBytes, fails the read.

var errUnknownSchema = fmt.Errorf("%w: a SQLite database without OpenClaw's table transcript_events or opencode's table part", ErrUnknownFormat)

// storedSession identifies a session in a database and its parent session, if any.
type storedSession struct{ id, parentID string }

const listSessionsQuery = `SELECT session_id, '' FROM transcript_events GROUP BY session_id ORDER BY min(created_at), session_id`

// listSessionsWithParentsQuery also resolves parents. A sub-agent references its parent by session key. A key gets a
// new session after each reset, so the parent is the key's latest session that was not created after the child.
const listSessionsWithParentsQuery = `
SELECT child.session_id, coalesce((
	SELECT parent.session_id FROM session_windows parent
	WHERE parent.session_key = child.spawned_by AND parent.created_at <= child.created_at
	ORDER BY parent.created_at DESC LIMIT 1), '')
FROM session_windows child ORDER BY child.created_at, child.session_id`

func readDatabase(path string) (sessions []Session, err error) {
	err = withReadTransaction(path, func(tx *sql.Tx) (err error) {
		readSessions := readOpenClawDatabase
		if isOpencode, err := isOpencodeDatabase(tx); err != nil {
			return err
		} else if isOpencode {
			readSessions = readOpencodeDatabase
		}
		builders, err := readSessions(tx, path)
		if err == nil {
			sessions, err = buildSessions(builders)
		}
		return err
	})
	return sessions, err
}

// listColumns returns the set of column names of table, which is empty if table does not exist.
func listColumns(tx *sql.Tx, table string) (map[string]bool, error) {
	columns := map[string]bool{}
	return columns, forEachRow(tx, `SELECT name FROM pragma_table_info(?)`, table, func(rows *sql.Rows) error {
		var name string
		err := rows.Scan(&name)
		columns[name] = true
		return err
	})
}

func forEachRow(tx *sql.Tx, query, argument string, visitRow func(*sql.Rows) error) error {
	rows, err := tx.Query(query, argument)
	if err != nil {
		return err
	}
	defer rows.Close()
	for rows.Next() {
		if err := visitRow(rows); err != nil {
			return err
		}
	}
	return rows.Err()
}

func readOpenClawDatabase(tx *sql.Tx, path string) ([]*sessionBuilder, error) {
	columns, err := listColumns(tx, "transcript_events")
	if err != nil {
		return nil, err
	}
	if !columns["event_json"] {
		return nil, errUnknownSchema
	}
	sessions, err := listOpenClawSessions(tx)
	if err != nil {
		return nil, err
	}
	zstdDecoder, err := zstd.NewReader(nil, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxMemory(MaxRecordBytes))
	if err != nil {
		return nil, err
	}
	defer zstdDecoder.Close()
	events := eventTable{tx: tx, zstdDecoder: zstdDecoder, compressedColumn: "NULL", remainingBytes: MaxLogBytes}
	if columns["event_zstd"] {
		events.compressedColumn = "event_zstd"
	}
	var builders []*sessionBuilder
	for _, session := range sessions {
		transcript := newPiReader(formatSessionName(path, session.id), SourceOpenClawSQLite)
		if session.parentID != "" {
			transcript.Parent = formatSessionName(path, session.parentID)
		}
		if err := events.readTranscript(session.id, transcript); err != nil {
			return nil, fmt.Errorf("session %q: %w", session.id, err)
		}
		builders = append(builders, &transcript.sessionBuilder)
	}
	return builders, nil
}

func listOpenClawSessions(tx *sql.Tx) ([]storedSession, error) {
	columns, err := listColumns(tx, "session_windows")
	if err != nil {
		return nil, err
	}
	query := listSessionsQuery
	if columns["spawned_by"] {
		query = listSessionsWithParentsQuery
	}
	return querySessions(tx, query)
}

func querySessions(tx *sql.Tx, query string) (sessions []storedSession, err error) {
	err = forEachRow(tx, query, "", func(rows *sql.Rows) error {
		var session storedSession
		err := rows.Scan(&session.id, &session.parentID)
		sessions = append(sessions, session)
		return err
	})
	return sessions, err
}

// eventTable reads the rows of transcript_events. Large rows are zstd-compressed.
type eventTable struct {
	tx               *sql.Tx
	zstdDecoder      *zstd.Decoder
	compressedColumn string
	remainingBytes   int
}

func (t *eventTable) readTranscript(sessionID string, transcript *piReader) error {
	query := `SELECT seq, event_json, ` + t.compressedColumn + ` FROM transcript_events WHERE session_id = ? ORDER BY seq`
	corruption := corruptionReport{unit: "row"}
	defer corruption.addNoteTo(&transcript.sessionBuilder)
	return forEachRow(t.tx, query, sessionID, func(rows *sql.Rows) error {
		var seq int
		var plainEvent, compressedEvent []byte
		if err := rows.Scan(&seq, &plainEvent, &compressedEvent); err != nil {
			return err
		}
		if err := t.addEvent(transcript, plainEvent, compressedEvent); errors.Is(err, errNotObject) {
			corruption.addLocation(seq)
		} else if err != nil {
			return fmt.Errorf("row %d: %w", seq, err)
		}
		return nil
	})
}

func (t *eventTable) addEvent(transcript *piReader, event, compressedEvent []byte) (err error) {
	if event == nil {
		event, err = t.zstdDecoder.DecodeAll(compressedEvent, nil)
	}
	switch t.remainingBytes -= len(event); {
	case errors.Is(err, zstd.ErrDecoderSizeExceeded) || len(event) > MaxRecordBytes:
		return errRecordTooLarge
	case err != nil:
		return fmt.Errorf("decompress zstd event: %w", err)
	case t.remainingBytes < 0:
		return errLogTooLarge
	}
	record, err := parseRecord(event)
	if err != nil || !record.IsObject() {
		return errNotObject
	}
	return transcript.addRecord(record, record.Map())
}
