package wire

import (
	"errors"
	"fmt"

	"github.com/vmihailenco/msgpack/v5/msgpcode"
)

var errTruncated = errors.New("truncated input: a header declares more bytes or elements than remain")

// validateMsgpack checks that data is exactly one complete msgpack value of at most MaxNestingDepth levels. It must run
// before decoding: the decoder allocates from declared lengths and recurses without limit, so a few bytes could exhaust
// the memory or the stack of the process. The scan is iterative, with one counter of unread values per level.
func validateMsgpack(data []byte) error {
	var pendingCountByDepth [MaxNestingDepth + 1]int // number of unread values at each depth
	pendingCountByDepth[0] = 1
	for depth := 0; depth >= 0; {
		if pendingCountByDepth[depth] == 0 {
			depth--
			continue
		}
		pendingCountByDepth[depth]--
		size, childCount, err := parseMsgpackHeader(data)
		if err != nil {
			return err
		}
		if size+childCount > int64(len(data)) {
			return errTruncated
		}
		data = data[size:]
		if childCount > 0 {
			if depth++; depth > MaxNestingDepth {
				return fmt.Errorf("the value nests deeper than the limit of %d levels", MaxNestingDepth)
			}
			pendingCountByDepth[depth] = int(childCount)
		}
	}
	if len(data) > 0 {
		return fmt.Errorf("%d trailing bytes follow the top-level value", len(data))
	}
	return nil
}

// parseMsgpackHeader returns the size in bytes of the first value in data, excluding its children, and the number of
// children.
func parseMsgpackHeader(data []byte) (size, childCount int64, err error) {
	if len(data) == 0 {
		return 0, 0, errTruncated
	}
	code := data[0]
	switch {
	case msgpcode.IsFixedNum(code), code == msgpcode.Nil, code == msgpcode.False, code == msgpcode.True:
		return 1, 0, nil
	case msgpcode.IsFixedMap(code):
		return 1, 2 * int64(code&msgpcode.FixedMapMask), nil
	case msgpcode.IsFixedArray(code):
		return 1, int64(code & msgpcode.FixedArrayMask), nil
	case msgpcode.IsFixedString(code):
		return 1 + int64(code&msgpcode.FixedStrMask), 0, nil
	case code == msgpcode.Float || code == msgpcode.Double:
		return 1 + 4<<(code-msgpcode.Float), 0, nil
	case code >= msgpcode.Uint8 && code <= msgpcode.Int64:
		return 1 + 1<<((code-msgpcode.Uint8)%4), 0, nil
	case code >= msgpcode.FixExt1 && code <= msgpcode.FixExt16:
		return 2 + 1<<(code-msgpcode.FixExt1), 0, nil
	case code >= msgpcode.Bin8 && code <= msgpcode.Bin32:
		size, length, err := readDeclaredLength(data, 1<<(code-msgpcode.Bin8))
		return size + length, 0, err
	case code >= msgpcode.Str8 && code <= msgpcode.Str32:
		size, length, err := readDeclaredLength(data, 1<<(code-msgpcode.Str8))
		return size + length, 0, err
	case code >= msgpcode.Ext8 && code <= msgpcode.Ext32:
		size, length, err := readDeclaredLength(data, 1<<(code-msgpcode.Ext8))
		return size + 1 + length, 0, err
	case code == msgpcode.Array16 || code == msgpcode.Array32:
		return readDeclaredLength(data, 2<<(code-msgpcode.Array16))
	case code == msgpcode.Map16 || code == msgpcode.Map32:
		size, pairCount, err := readDeclaredLength(data, 2<<(code-msgpcode.Map16))
		return size, 2 * pairCount, err
	}
	return 0, 0, fmt.Errorf("unknown type code 0x%x", code)
}

// readDeclaredLength reads the big-endian length of widthBytes bytes that follows the type code in data[0].
func readDeclaredLength(data []byte, widthBytes int) (headerSize, length int64, err error) {
	if len(data) <= widthBytes {
		return 0, 0, errTruncated
	}
	for _, lengthByte := range data[1 : 1+widthBytes] {
		length = length<<8 | int64(lengthByte)
	}
	return int64(1 + widthBytes), length, nil
}
