// Package usageerr marks errors that an invalid flag or argument causes. Packages of any layer create them with
// Errorf, and cli.Main exits with code 2 for an error that Is reports.
package usageerr

import (
	"errors"
	"fmt"
)

type usageError struct{ error }

// Errorf returns a usage error with a formatted message.
func Errorf(format string, args ...any) error {
	return usageError{fmt.Errorf(format, args...)}
}

// Is reports whether err is or wraps a usage error.
func Is(err error) bool {
	_, found := errors.AsType[usageError](err)
	return found
}
