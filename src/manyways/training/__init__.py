"""The trainer, its executors, the training loop, callbacks and checkpoints."""
