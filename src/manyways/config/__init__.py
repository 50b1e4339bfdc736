"""The config schema, recipes, overrides and defaults."""
