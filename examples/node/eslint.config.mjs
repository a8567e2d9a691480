import js from '@eslint/js';

export default [
  js.configs.recommended,
  // tsc checks for undefined names, with Node's type declarations.
  { rules: { 'no-undef': 'off' } },
];
