"""`mfu-monitor report`."""


def report() -> None:
    raise NotImplementedError
