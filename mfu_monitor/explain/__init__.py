"""Where the rest of the step goes."""
