"""What each of our processes does first."""

import gc


def speed_up_imports() -> None:
    """Imports make very many objects and little garbage. Looking for it is a fifth of their time."""
    gc.set_threshold(200_000)
