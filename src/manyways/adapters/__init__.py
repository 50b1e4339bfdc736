"""Adapters between other libraries' environment APIs and `Env` or `HostVectorEnv`."""
