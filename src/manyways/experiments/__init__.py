"""Reproducible experiments: their training runs, their metrics, and the ADAP and DUPLEX claims that they test."""

from manyways.experiments.runner import catalogue, reproduce

__all__ = ["catalogue", "reproduce"]
