package engine

import (
	"reflect"

	"github.com/secateur/secateur/internal/settings/configfile"
	"github.com/secateur/secateur/internal/wire"
)

// untypedConfigRequest is a pre-request whose config has not been interpreted yet.
type untypedConfigRequest struct {
	Config       wire.RawValue `json:"config"`
	wire.Request `msgpack:",inline"`
}

// DecodeRequest decodes the body of a pre-request, and returns warnings for the keys that have no effect.
// Its config may have any shape that a settings file can. The messages may point into data.
func DecodeRequest(encoding wire.Encoding, data []byte) (request wire.Request, warnings []string, err error) {
	// The usual request has only known keys, which implies the plain shape, and is decoded once.
	if encoding.UnmarshalStrict(data, &request) == nil {
		return request, nil, nil
	}
	var untypedRequest untypedConfigRequest
	if err := encoding.Unmarshal(data, &untypedRequest); err != nil {
		return wire.Request{}, nil, err
	}
	request = untypedRequest.Request
	if len(untypedRequest.Config) > 0 {
		if request.Config, warnings, err = configfile.ReadInline(encoding, untypedRequest.Config); err != nil {
			return wire.Request{}, nil, err
		}
	}
	return request, append(warnings, encoding.DescribeUnknownKeys(data, reflect.TypeOf(untypedRequest), "")...), nil
}
