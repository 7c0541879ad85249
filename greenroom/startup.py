"""A quicker start for a process that imports its libraries as it goes."""

import gc


def speed_up_imports() -> None:
    """Imports make very many objects and little garbage. Looking for it is a fifth of their time."""
    gc.set_threshold(200_000)
