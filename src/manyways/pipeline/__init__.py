"""End-to-end jobs: train, save, select and report; the environment check."""
