"""Many devices: who holds what, and the sum of what they did."""
