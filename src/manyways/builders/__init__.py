"""Builds tasks and run specifications from configs and user code."""
