"""The live viewer: a local page that runs a family in its environment."""
