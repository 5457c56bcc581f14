"""Reads run logs back, and draws them as one HTML page. Nothing here imports torch."""
