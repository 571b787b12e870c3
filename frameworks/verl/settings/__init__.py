"""Read verl's settings from overrides and YAML files, as values, columns and a stack."""
