"""What a device is, how fast it can be by its datasheet and by measurement, and what it reports of itself."""
