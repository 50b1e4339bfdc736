#!/bin/sh
# Stands in for an exported game: runs this project in headless Godot 3.
exec godot3-server --path "$(dirname "$0")" "$@"
