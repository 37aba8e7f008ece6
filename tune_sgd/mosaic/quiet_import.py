"""Composer, imported without its signal handlers, which would replace Ray's and Ctrl-C's."""

import logging
import signal
import threading

_handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)}
# Off the main thread it can set none, and logs that.
_log = logging.getLogger("composer.core.engine")
_log.disabled = True
try:
    import composer
finally:
    _log.disabled = False
    if threading.current_thread() is threading.main_thread():
        for _number in (number for number in _handlers if _handlers[number] is not None):
            signal.signal(_number, _handlers[_number])

__all__ = ["composer"]
