"""`mfu-monitor explain`."""


def explain() -> None:
    raise NotImplementedError
