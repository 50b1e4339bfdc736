"""Training against a game that speaks the protocol of the Godot RL Agents plugin."""
