"""`mfu-monitor dashboard`."""


def dashboard() -> None:
    raise NotImplementedError
