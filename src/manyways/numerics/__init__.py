"""Array utilities, running statistics, returns, seeding, optimizers and device placement."""
