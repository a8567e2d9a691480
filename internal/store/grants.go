package store

import (
	"context"
	"fmt"
	"slices"

	"github.com/nats-io/nats.go"

	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/subjects"
)

// grantsToken is the subject token of grants, which are stored in the session's blob stream under <secret
// hash>.<session hash>.<branch>.
const grantsToken subjects.Token = "=grants"

// maxCachedGrants bounds Session.recentGrantHashes, which saves a write per request in a session with several active
// sub-agents.
const maxCachedGrants = 16

// Grant authorizes a secret to search one branch. It does not cover the whole session, because a session ID is not
// secret, whereas a request reaches a branch only by sending that branch's history.
type Grant struct {
	Version int            `json:"v"`
	Token   subjects.Token `json:"token"`
	Tenant  string         `json:"tenant,omitempty"`
	Epoch   int64          `json:"epoch"`
	Branch  uint64         `json:"branch"`
}

// PutGrant records that a request with secret was routed to branch.
func (s *Store) PutGrant(ctx context.Context, session *Session, branch uint64, secret, tenant string) error {
	grant := Grant{indexVersion, session.Token, tenant, session.State.Epoch(), branch}
	subjectSuffix := fmt.Sprintf("%x.%s.%d", hashSecret(secret), hashSessionToken(session.Token), branch)
	grantHash := wire.ComputeDigest(fmt.Append(nil, subjectSuffix, grant))
	if slices.Contains(session.recentGrantHashes, grantHash) {
		return nil
	}
	shard := s.selectShard(session.Token)
	if err := s.putIndexEntry(ctx, shard, shard.formatBlobSubject(grantsToken, subjectSuffix), &grant); err != nil {
		return err
	}
	session.recentGrantHashes = append(session.recentGrantHashes[max(0, len(session.recentGrantHashes)-maxCachedGrants+1):], grantHash)
	return nil
}

// ListGrants returns the latest grants of secret, at most limit per shard. A non-empty tenant restricts the result to
// that tenant's grants.
func (s *Store) ListGrants(ctx context.Context, secret, tenant string, limit int) (allGrants []Grant, _ error) {
	for _, shard := range s.shards {
		var shardGrants []Grant
		for message, err := range s.scanSubject(ctx, shard.blobStream, shard.formatBlobSubject(grantsToken, fmt.Sprintf("%x.>", hashSecret(secret))), 1) {
			if err != nil {
				return nil, err
			}
			// A grant that cannot be decoded is ignored.
			var grant Grant
			isValid := wire.UnmarshalStored(message.Data, &grant) == nil && grant.Version == indexVersion
			matchesTenant := tenant == "" || tenant == grant.Tenant
			if isValid && matchesTenant {
				shardGrants = append(shardGrants, grant)
			}
		}
		allGrants = append(allGrants, shardGrants[max(0, len(shardGrants)-limit):]...)
	}
	return allGrants, nil
}

func (s *Store) putIndexEntry(ctx context.Context, shard streamShard, subject string, entry any) error {
	data, err := wire.Msgpack.Marshal(entry)
	if err != nil {
		return err
	}
	if _, err := s.publish(ctx, &nats.Msg{Subject: subject, Data: data}); err != nil {
		return classifyError("write to "+shard.blobStream, err)
	}
	return nil
}
