"""Grid expansion, and local and Ray executors for sweeps."""
