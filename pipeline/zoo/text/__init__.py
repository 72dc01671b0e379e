"""From YAML files to a tree of values that remember their lines."""
