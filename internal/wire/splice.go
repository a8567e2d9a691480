package wire

import "fmt"

// Edit replaces one message of the history by the concatenation of its parts.
type Edit struct {
	Index int `json:"index"`
	// Size is the length in bytes of the original message.
	Size  int    `json:"size"`
	Parts []Part `json:"parts"`
}

// Part is Text followed by the bytes [From, To) of the original message.
type Part struct {
	Text string `json:"text,omitempty"`
	From int    `json:"from,omitempty"`
	To   int    `json:"to,omitempty"`
}

// Apply returns the edited message in a newly allocated slice.
func (e Edit) Apply(message []byte) ([]byte, error) {
	if len(message) != e.Size {
		return nil, fmt.Errorf("apply edit to message %d: the edit is for %d bytes, but the message has %d", e.Index, e.Size, len(message))
	}
	editedBytes := 0
	for _, part := range e.Parts {
		if part.From < 0 || part.From > part.To || part.To > len(message) {
			return nil, fmt.Errorf("apply edit to message %d: invalid range of bytes %d to %d in a message of %d bytes", e.Index, part.From, part.To, len(message))
		}
		editedBytes += len(part.Text) + part.To - part.From
	}
	if editedBytes == 0 || editedBytes > 2*MaxMessageBytes {
		return nil, fmt.Errorf("apply edit to message %d: the result has %d bytes, expected 1 to %d", e.Index, editedBytes, 2*MaxMessageBytes)
	}
	editedMessage := make([]byte, 0, editedBytes)
	for _, part := range e.Parts {
		editedMessage = append(append(editedMessage, part.Text...), message[part.From:part.To]...)
	}
	return editedMessage, nil
}

// ApplyEdits returns the view of history. Unedited messages in the view alias those in history.
func ApplyEdits(history [][]byte, edits []Edit) ([][]byte, error) {
	view := append([][]byte{}, history...)
	for _, edit := range edits {
		if edit.Index < 0 || edit.Index >= len(history) {
			return nil, fmt.Errorf("apply edit to message %d: the index is outside a history of %d messages", edit.Index, len(history))
		}
		editedMessage, err := edit.Apply(history[edit.Index])
		if err != nil {
			return nil, err
		}
		view[edit.Index] = editedMessage
	}
	return view, nil
}
