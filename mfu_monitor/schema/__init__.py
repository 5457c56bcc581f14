"""Records, the table of metrics and the stored formats. Nothing here imports torch."""
