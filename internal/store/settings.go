package store

import (
	"context"
	"encoding/json/jsontext"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/wire"
)

const (
	// settingsKeyPrefix starts the metadata key of each settings version. A version is written once and never expires.
	settingsKeyPrefix     = "settings."
	settingsFormatVersion = 1
	// maxSettingsBytes leaves room in one message for the list of changes.
	maxSettingsBytes = 256 << 10
	// maxListedChanges bounds the changes that a settings version lists. Further changes are only counted.
	maxListedChanges = 200
)

// Settings is one version of the pool's settings. The zero value represents a pool without settings.
type Settings struct {
	FormatVersion int `json:"format"`
	wire.SettingsChange
	CreatedAt time.Time `json:"at"`
	// RollbackVersion is the version that a rollback restores.
	RollbackVersion uint64 `json:"before"`
	// Text is raw JSON, so that a command can replace settings that it cannot parse.
	Text jsontext.Value `json:"settings"`
}

// Parse decodes and validates Text. It ignores unknown keys, so that the mode "off" also takes effect on an older
// worker.
func (s *Settings) Parse() (*settings.Defaults, error) {
	defaults := new(settings.Defaults)
	if s.Version == 0 {
		return defaults, nil
	}
	if s.FormatVersion != settingsFormatVersion {
		return defaults, wire.Errorf(wire.CodeUpgrade, "version %d of the pool's settings was written by a newer Secateur; upgrade this worker or command", s.Version)
	}
	err := wire.JSON.Unmarshal(s.Text, defaults)
	if err == nil {
		err = defaults.Validate()
	}
	if err != nil {
		return new(settings.Defaults), fmt.Errorf("version %d of the pool's settings: %w; was it written by a newer Secateur?", s.Version, err)
	}
	return defaults, nil
}

func (s *Store) formatSettingsSubject(version string) string {
	return s.shards[0].formatBlobSubject(metadataToken, settingsKeyPrefix+version)
}

// ReadSettings returns the current version from the stream's leader.
func (s *Store) ReadSettings(ctx context.Context) (Settings, error) {
	message, err := s.readFromLeader(ctx, FormatBlobStreamName(0), getRequest{LastBySubject: s.formatSettingsSubject("*")})
	if err != nil || message.Sequence == 0 {
		return Settings{}, err
	}
	return decodeSettings(message)
}

// ReadSettingsHistory returns every version, oldest first. It reads from any replica, so it needs no leader and may be
// stale.
func (s *Store) ReadSettingsHistory(ctx context.Context) ([]Settings, error) {
	var versions []Settings
	for message, err := range s.scanSubject(ctx, FormatBlobStreamName(0), s.formatSettingsSubject("*"), 1) {
		if err != nil {
			return nil, err
		}
		version, err := decodeSettings(message)
		if err != nil {
			return nil, err
		}
		versions = append(versions, version)
	}
	return versions, nil
}

// ReadSettingsVersion returns the given version, or the zero Settings for version 0.
func (s *Store) ReadSettingsVersion(ctx context.Context, version uint64) (Settings, error) {
	if version == 0 {
		return Settings{}, nil
	}
	message, err := s.readFromLeader(ctx, FormatBlobStreamName(0), getRequest{LastBySubject: s.formatSettingsSubject(strconv.FormatUint(version, 10))})
	if err != nil {
		return Settings{}, err
	}
	if message.Sequence == 0 {
		return Settings{}, fmt.Errorf("the pool's settings have no version %d; `secateur settings history` lists them", version)
	}
	return decodeSettings(message)
}

func decodeSettings(message storedMessage) (version Settings, err error) {
	if err = wire.JSON.Unmarshal(message.Data, &version); err != nil {
		return Settings{}, fmt.Errorf("decode settings at sequence %d of %s: %w", message.Sequence, FormatBlobStreamName(0), err)
	}
	return version, nil
}

// PutSettings stores values as the version after currentVersion. The caller sets the author and RollbackVersion in
// nextVersion, and PutSettings fills in the other fields.
func (s *Store) PutSettings(ctx context.Context, currentVersion, nextVersion *Settings, values *settings.Defaults) (err error) {
	if err := values.Validate(); err != nil {
		return err
	}
	if nextVersion.Text, err = wire.JSON.Marshal(values); err != nil {
		return err
	}
	if len(nextVersion.Text) > maxSettingsBytes {
		return fmt.Errorf("the settings are %d bytes as JSON, above the pool's limit of %d bytes", len(nextVersion.Text), maxSettingsBytes)
	}
	previousValues, _ := currentVersion.Parse() // unparsable settings are compared as unset
	nextVersion.FormatVersion, nextVersion.Version, nextVersion.CreatedAt = settingsFormatVersion, currentVersion.Version+1, time.Now().UTC().Truncate(time.Millisecond)
	if nextVersion.Changes = settings.DescribeChanges(previousValues, values); len(nextVersion.Changes) > maxListedChanges {
		nextVersion.Changes = append(nextVersion.Changes[:maxListedChanges], fmt.Sprintf("and %d more", len(nextVersion.Changes)-maxListedChanges))
	}
	data, err := wire.JSON.Marshal(nextVersion)
	if err != nil {
		return err
	}
	_, err = s.publish(ctx, &nats.Msg{
		Subject: s.formatSettingsSubject(strconv.FormatUint(nextVersion.Version, 10)), Data: data,
		Header: nats.Header{jetstream.ExpectedLastSubjSeqHeader: {"0"}},
	})
	if err == nil {
		return nil
	}
	if err = classifyError("store the settings", err); errors.Is(err, ErrConflict) {
		return fmt.Errorf("cannot store settings version %d: the settings were changed concurrently; check `secateur settings get`, and retry", nextVersion.Version)
	}
	return err
}

// AuditSettings publishes an audit event for a stored version. The event expires, whereas the version is permanent.
func (s *Store) AuditSettings(ctx context.Context, version *Settings) error {
	data, err := wire.JSON.Marshal(&wire.Event{TimestampMs: version.CreatedAt.UnixMilli(), Results: []wire.EventResult{}, Settings: &version.SettingsChange})
	if err != nil {
		return err
	}
	if _, err = s.publish(ctx, &nats.Msg{Subject: s.shards[0].formatAuditSubject(poolToken), Data: data}); err != nil {
		return classifyError("store the audit event", err)
	}
	return nil
}
