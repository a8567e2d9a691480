package configfile

import (
	"bytes"
	"errors"
	"fmt"
	"math"

	"github.com/dop251/goja/ast"
	"github.com/dop251/goja/parser"
	"github.com/dop251/goja/token"
)

// JSON5 is decoded in two steps. A JavaScript parser builds a syntax tree, and convertValue converts the tree to nil,
// bool, string, float64, []any and map[string]any values. Only literals, signed numbers, NaN and Infinity are accepted;
// any other expression is an error that gives the line number.

// parseJSON5 parses text as a JavaScript literal, which is how JSON5 is defined, because each of Go's JSON5 packages
// rejects some valid files. No code is executed.
func parseJSON5(text []byte) (any, error) {
	// The assignment prevents an object literal from being parsed as a block.
	source := scriptSource(append([]byte("_="), text...))
	// A source map comment would otherwise make the parser open a file.
	program, err := parser.ParseFile(nil, "", []byte(source), 0, parser.WithDisableSourceMaps)
	if parseErrors, ok := errors.AsType[parser.ErrorList](err); ok {
		return nil, source.newSyntaxError(parseErrors[0].Offset, parseErrors[0].Message)
	} else if err != nil {
		return nil, err
	}
	if len(program.Body) > 1 {
		return nil, source.newNodeError(program.Body[1], "unexpected content after the top-level value")
	}
	if statement, ok := program.Body[0].(*ast.ExpressionStatement); ok {
		if assignment, ok := statement.Expression.(*ast.AssignExpression); ok {
			return source.convertValue(assignment.Right)
		}
	}
	return nil, source.newNodeError(program.Body[0], "the file must contain one value, with no trailing comma")
}

// scriptSource is the JavaScript source that was parsed, retained to compute line numbers for errors.
type scriptSource []byte

func (s scriptSource) convertValue(expression ast.Expression) (any, error) {
	switch typedExpression := expression.(type) {
	case *ast.NullLiteral:
		return nil, nil
	case *ast.BooleanLiteral:
		return typedExpression.Value, nil
	case *ast.StringLiteral:
		return typedExpression.Value.String(), nil
	case *ast.ObjectLiteral:
		return s.convertObject(typedExpression)
	case *ast.ArrayLiteral:
		return s.convertList(typedExpression)
	}
	if number, ok := convertNumber(expression); ok {
		return number, nil
	}
	return nil, s.newNodeError(expression, "expected a value; a string must be quoted")
}

func (s scriptSource) convertObject(literal *ast.ObjectLiteral) (any, error) {
	object := map[string]any{}
	for _, property := range literal.Value {
		member, ok := property.(*ast.PropertyKeyed)
		if !ok || member.Computed {
			return nil, s.newNodeError(property, "expected a key, a colon and a value")
		}
		key, ok := member.Key.(*ast.StringLiteral)
		if !ok {
			return nil, s.newNodeError(property, "a numeric key must be quoted")
		}
		value, err := s.convertValue(member.Value)
		if err != nil {
			return nil, err
		}
		object[key.Value.String()] = value
	}
	return object, nil
}

func (s scriptSource) convertList(literal *ast.ArrayLiteral) (any, error) {
	list := make([]any, len(literal.Value))
	for i, element := range literal.Value {
		if element == nil {
			return nil, s.newNodeError(literal, "the list has an extra comma")
		}
		var err error
		if list[i], err = s.convertValue(element); err != nil {
			return nil, err
		}
	}
	return list, nil
}

func convertNumber(expression ast.Expression) (float64, bool) {
	switch typedExpression := expression.(type) {
	case *ast.NumberLiteral:
		if integer, ok := typedExpression.Value.(int64); ok {
			return float64(integer), true
		}
		number, ok := typedExpression.Value.(float64)
		return number, ok
	case *ast.Identifier:
		if typedExpression.Name == "NaN" {
			return math.NaN(), true
		}
		return math.Inf(1), typedExpression.Name == "Infinity"
	case *ast.UnaryExpression:
		number, ok := convertNumber(typedExpression.Operand)
		if typedExpression.Operator == token.MINUS {
			return -number, ok
		}
		return number, ok && typedExpression.Operator == token.PLUS
	}
	return 0, false
}

func (s scriptSource) newNodeError(syntaxNode ast.Node, cause string) error {
	return s.newSyntaxError(int(syntaxNode.Idx0())-1, cause)
}

func (s scriptSource) newSyntaxError(offset int, cause string) error {
	precedingText := s[:min(max(offset, 0), len(s))]
	return fmt.Errorf("line %d is not valid JSON5: %s", 1+bytes.Count(precedingText, []byte("\n")), cause)
}
