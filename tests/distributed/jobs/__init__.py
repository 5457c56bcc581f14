"""The programs that real ranks run, by subject. Each is a function, and launch.py stores what it returns."""
