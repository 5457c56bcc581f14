"""Evidence of work that passes no dispatch mode. Such work is counted where a formula is known, or else named."""
