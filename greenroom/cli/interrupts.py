"""Ctrl-C, a closed terminal and SIGTERM all stop a command in the same orderly way."""

import signal
from types import FrameType

_SIGNALS = (signal.SIGINT, signal.SIGHUP, signal.SIGTERM)


def interrupt_once() -> None:
    """The first signal raises KeyboardInterrupt. Later ones would cut the clean-up short, and are ignored."""

    def interrupt(number: int, frame: FrameType | None) -> None:
        for each in _SIGNALS:
            signal.signal(each, lambda *_: None)
        raise KeyboardInterrupt

    for number in _SIGNALS:
        # Under nohup, a closed terminal must not stop us.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, interrupt)
