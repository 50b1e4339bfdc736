"""Diversity methods, and the loss and reward terms that they share."""
