"""What single commands do: builtins, tests, simple programs and those that start others."""
