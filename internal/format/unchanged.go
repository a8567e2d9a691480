package format

import (
	"bytes"
	"slices"
)

// unchangedNoticePrefixes start the notices that Claude Code returns instead of a file that the model has already read.
var unchangedNoticePrefixes = [][]byte{[]byte("File unchanged since last read"), []byte("Wasted call — file unchanged since")}

func isUnchangedNotice(blocks []contentBlock) bool {
	if len(blocks) == 0 || blocks[0].kind != blockText {
		return false
	}
	text := bytes.TrimSpace(bytes.TrimPrefix(blocks[0].text.bytes(), []byte("<system-reminder>")))
	return slices.ContainsFunc(unchangedNoticePrefixes, func(prefix []byte) bool { return bytes.HasPrefix(text, prefix) })
}
