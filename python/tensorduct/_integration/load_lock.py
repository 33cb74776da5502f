"""One `from_pretrained` at a time.

While they load, transformers and diffusers replace methods of their classes and of torch, and set
the default dtype. Two calls at once can leave that in place, and later models are then wrong.
"""

import os
import threading
from contextlib import AbstractContextManager

_lock = threading.RLock()  # a pipeline's call makes those for its models


def load_lock() -> AbstractContextManager[bool]:
    return _lock


def _forget_parent() -> None:
    global _lock
    _lock = threading.RLock()  # a thread that the child lacks may hold it


os.register_at_fork(after_in_child=_forget_parent)
