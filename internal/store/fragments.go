package store

import (
	"context"
	"errors"
	"slices"
	"strconv"

	"github.com/nats-io/nats.go"

	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/subjects"
)

// ErrFragmentMissing indicates that an earlier fragment of a message is not staged.
var ErrFragmentMissing = errors.New("an earlier fragment is missing")

// formatFragmentSubject returns the subject for a suffix of the form "<digest>.<offset>", or a filter if suffix has
// wildcards.
func formatFragmentSubject(token subjects.Token, suffix string) string {
	return "secateur.fragment." + string(token) + "." + suffix
}

func formatOffsetSubject(token subjects.Token, digest wire.Digest, offset int) string {
	return formatFragmentSubject(token, digest.String()+"."+strconv.Itoa(offset))
}

// StageFragment stores data, the fragment of a message at offset, in the in-memory FragmentStream, where any worker can
// read it.
func (s *Store) StageFragment(ctx context.Context, token subjects.Token, digest wire.Digest, offset int, data []byte) error {
	for chunk := range slices.Chunk(data, s.chunkBytes) {
		subject := formatOffsetSubject(token, digest, offset)
		_, err := s.publish(ctx, &nats.Msg{Subject: subject, Data: chunk})
		if isStreamUnavailable(err) && s.EnsureFragments(ctx) == nil {
			_, err = s.publish(ctx, &nats.Msg{Subject: subject, Data: chunk})
		}
		if err != nil {
			if err = classifyError("write to "+FragmentStream, err); HasCode(err, wire.CodeStorageFull) {
				return wire.Errorf(wire.CodeOverloaded, "stream %s has reached its size limit with uploads of large messages; retry shortly", FragmentStream)
			}
			return err
		}
		offset += len(chunk)
	}
	return nil
}

// ReadFragments returns the staged fragments of a message, up to endOffset.
func (s *Store) ReadFragments(ctx context.Context, token subjects.Token, digest wire.Digest, endOffset int) ([][]byte, error) {
	var fragments [][]byte
	for offset := 0; offset < endOffset; {
		fragment, err := s.readSingleMessage(ctx, FragmentStream, formatOffsetSubject(token, digest, offset))
		if err != nil && !s.isFragmentStreamMissing(ctx) {
			return nil, err
		}
		if len(fragment) == 0 {
			return nil, ErrFragmentMissing
		}
		// An earlier upload attempt may have split the message at other offsets, so the fragment is truncated at
		// endOffset.
		fragments, offset = append(fragments, fragment[:min(len(fragment), endOffset-offset)]), offset+len(fragment)
	}
	return fragments, nil
}

func (s *Store) isFragmentStreamMissing(ctx context.Context) bool {
	info, err := fetchStreamInfo(ctx, s.js, FragmentStream)
	return err == nil && info == nil
}

// DeleteFragments removes the staged fragments of the message with digest.
func (s *Store) DeleteFragments(ctx context.Context, token subjects.Token, digest wire.Digest) error {
	return s.purge(ctx, FragmentStream, formatFragmentSubject(token, digest.String()+".*"))
}
