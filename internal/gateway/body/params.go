package body

import (
	"slices"
	"strconv"
	"strings"

	"github.com/secateur/secateur/internal/jsonspan"
)

// betasKey is the parameter that lists betas on Bedrock, which ignores the Anthropic-Beta header.
const betasKey = "anthropic_beta"

// findParam returns a model-specific parameter. Converse nests these parameters under Spec.ParamsKey.
func (b *Body) findParam(name string) jsonspan.Value {
	if key := b.Spec.ParamsKey; key != "" {
		return b.Member(key).Get(name)
	}
	return b.Member(name)
}

// ParseBetas returns the betas that the body requests.
func (b *Body) ParseBetas() (betas []string) {
	for beta := range b.findParam(betasKey).Elements() {
		betas = append(betas, beta.Text())
	}
	return betas
}

// AddBetas appends betas to the caller's list, skipping duplicates. It must be called at most once.
func (r *Rewrite) AddBetas(betas []string) {
	var addedBetas []string
	requestedBetas := r.body.ParseBetas()
	for _, beta := range betas {
		if !slices.Contains(requestedBetas, beta) {
			requestedBetas, addedBetas = append(requestedBetas, beta), append(addedBetas, strconv.Quote(beta))
		}
	}
	switch list := r.body.findParam(betasKey); {
	case addedBetas == nil:
	case list.Kind() == jsonspan.Array:
		r.setValue(jsonspan.Value{}, list.To-1, r.selectSeparator(list), strings.Join(addedBetas, ","))
	case list.Kind() == jsonspan.String:
		r.setParam(betasKey, "["+string(list.Raw())+","+strings.Join(addedBetas, ",")+"]")
	default:
		r.setParam(betasKey, "["+strings.Join(addedBetas, ",")+"]")
	}
}

func (r *Rewrite) setParam(name, value string) {
	switch oldValue := r.body.findParam(name); {
	case r.body.Spec.ParamsKey == "":
		r.setMember(name, value)
	case oldValue.Kind() != jsonspan.Absent:
		r.setValue(oldValue, 0, "", value)
	default:
		r.newParams = append(r.newParams, `"`+name+`":`+value)
	}
}

// flushNewParams inserts newParams in one splice, because their parent object may be empty or absent.
func (r *Rewrite) flushNewParams() {
	members := strings.Join(r.newParams, ",")
	switch object := r.body.Member(r.body.Spec.ParamsKey); {
	case members == "":
	case object.Kind() == jsonspan.Object:
		r.setValue(jsonspan.Value{}, object.To-1, r.selectSeparator(object), members)
	default:
		r.setMember(r.body.Spec.ParamsKey, "{"+members+"}")
	}
	r.newParams = nil
}
