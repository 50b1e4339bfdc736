"""Ask-and-tell search over a latent space."""
