package agentlog

import (
	"database/sql"
	"fmt"

	"github.com/tidwall/gjson"
)

// opencode sessions have two sources, and both pass each message's info and parts to opencodeSession.addMessage. An
// export nests the parts in their message. The database has separate tables, so readRows first groups a session's parts
// by message ID and then reads its messages in creation order. A row that is not a JSON object is skipped and reported
// in a note.

// opencodeExportReader reads the output of `opencode export`, or a top-level array of its messages.
type opencodeExportReader struct {
	name       string
	sessions   []*opencodeSession
	sessionIDs []string
}

func isOpencodeMessage(record jsonObject) bool {
	return record["info"].Get("role").Exists() && record["parts"].IsArray()
}

func isOpencodeExport(record jsonObject) bool {
	return isOpencodeMessage(record) || record["info"].IsObject() && isOpencodeMessage(record["messages"].Get("0").Map())
}

func (e *opencodeExportReader) addRecord(record gjson.Result, fields jsonObject) error {
	messages := listElements(fields["messages"])
	if len(e.sessions) == 0 || messages != nil {
		e.sessions, e.sessionIDs = append(e.sessions, newOpencodeSession(e.name)), append(e.sessionIDs, cloneString(fields["info"].Get("id")))
	}
	for _, messageValue := range append(messages, record) {
		if message := messageValue.Map(); isOpencodeMessage(message) {
			info := message["info"].Map()
			if err := e.sessions[len(e.sessions)-1].addMessage(cloneString(info["id"]), info, message["parts"].Array()); err != nil {
				return err
			}
		}
	}
	return nil
}

func (e *opencodeExportReader) finishBuilders() (builders []*sessionBuilder, _ error) {
	for i, session := range e.sessions {
		if builders = append(builders, &session.sessionBuilder); len(e.sessions) > 1 {
			session.Name = formatSessionName(e.name, e.sessionIDs[i])
		}
	}
	return builders, nil
}

func isOpencodeDatabase(tx *sql.Tx) (bool, error) {
	columns, err := listColumns(tx, "part")
	return columns["message_id"] && columns["session_id"] && columns["data"], err
}

func readOpencodeDatabase(tx *sql.Tx, path string) ([]*sessionBuilder, error) {
	sessionRows, err := querySessions(tx, `SELECT id, coalesce(parent_id, '') FROM session ORDER BY time_created, id`)
	if err != nil {
		return nil, err
	}
	var builders []*sessionBuilder
	for _, sessionRow := range sessionRows {
		session := newOpencodeSession(formatSessionName(path, sessionRow.id))
		if sessionRow.parentID != "" {
			session.Parent = formatSessionName(path, sessionRow.parentID)
		}
		if err := session.readRows(tx, sessionRow.id); err != nil {
			return nil, fmt.Errorf("session %q: %w", sessionRow.id, err)
		}
		builders = append(builders, &session.sessionBuilder)
	}
	return builders, nil
}

func (o *opencodeSession) readRows(tx *sql.Tx, sessionID string) error {
	remainingBytes, partsByMessageID := MaxLogBytes, map[string][]gjson.Result{}
	corruption := corruptionReport{unit: "row"}
	forEachRecord := func(query string, visitRecord func(id string, record gjson.Result) error) error {
		return forEachRow(tx, query, sessionID, func(rows *sql.Rows) error {
			var rowID int
			var id string
			var data []byte
			if err := rows.Scan(&rowID, &id, &data); err != nil {
				return err
			}
			if remainingBytes -= len(data); remainingBytes < 0 {
				return errLogTooLarge
			}
			if record, err := parseRecord(data); err == nil && record.IsObject() {
				return visitRecord(id, record)
			}
			corruption.addLocation(rowID)
			return nil
		})
	}
	err := forEachRecord(`SELECT rowid, message_id, data FROM part WHERE session_id = ? ORDER BY id`, func(id string, part gjson.Result) error {
		partsByMessageID[id] = append(partsByMessageID[id], part)
		return nil
	})
	if err != nil {
		return err
	}
	err = forEachRecord(`SELECT rowid, id, data FROM message WHERE session_id = ? ORDER BY time_created, id`, func(id string, info gjson.Result) error {
		return o.addMessage(id, info.Map(), partsByMessageID[id])
	})
	corruption.addNoteTo(&o.sessionBuilder)
	return err
}
