"""Saves that end when a test says so, or that fail as if a tensor had changed early."""

import concurrent.futures
import io
import threading

import torch

import tensorduct


class HeldSaves:
    """Stands in for `save_async`. Each file appears once `go` is set."""

    def __init__(self, is_held=False):
        self.go = threading.Event()
        self.errors = {}  # by the number of the call
        self.calls = []  # the path, and whether it was given an optimizer
        self._thread = concurrent.futures.ThreadPoolExecutor(1)
        if not is_held:
            self.go.set()

    def __call__(self, state, path, format=None, optimizer=None, storage_options=None):
        snapshot = io.BytesIO()
        torch.save(state, snapshot)
        snapshot.seek(0)
        error = self.errors.get(len(self.calls))
        self.calls.append((path, optimizer is not None))
        return self._thread.submit(self._write, snapshot, path, error)

    def _write(self, snapshot, path, error):
        assert self.go.wait(60)
        if error:
            raise error
        tensorduct.save(torch.load(snapshot, weights_only=False), path, format="torch")


def changed():
    return tensorduct.TensorChangedError("tensor 'weight' changed")
