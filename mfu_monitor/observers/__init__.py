"""Optional readings beside the meter's own. Each file holds one `core.protocols.Observer`."""
