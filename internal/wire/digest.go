package wire

import (
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
)

// Digest is the first eight bytes of a SHA-256. It is only compared within
// one session, where 64 bits make an accidental collision negligible.
type Digest uint64

// ComputeDigest returns the digest of data.
func ComputeDigest(data []byte) Digest {
	sum := sha256.Sum256(data)
	return Digest(binary.BigEndian.Uint64(sum[:]))
}

// Extend returns the digest of the history d with one more message appended. The digest of the empty history is 0.
func (d Digest) Extend(messageDigest Digest) Digest {
	var pair [16]byte
	binary.BigEndian.PutUint64(pair[:], uint64(d))
	binary.BigEndian.PutUint64(pair[8:], uint64(messageDigest))
	return ComputeDigest(pair[:])
}

// String returns the wire form of d: 16 lower-case hex digits.
func (d Digest) String() string {
	var encoded [8]byte
	binary.BigEndian.PutUint64(encoded[:], uint64(d))
	return hex.EncodeToString(encoded[:])
}
