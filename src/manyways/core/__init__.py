"""The types that every other layer shares: environments, transitions, methods, spaces, latents and errors."""
