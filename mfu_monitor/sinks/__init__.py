"""Where results go. Each is a `core.protocols.Sink`."""
