"""Evaluation, member selection and adaptation of a trained family, always on held-out episodes."""
