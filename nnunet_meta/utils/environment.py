"""Context managers for calls into nnU-Net, which reads environment variables and logs with `print`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from io import StringIO


@contextmanager
def override_environment(**values: object) -> Iterator[None]:
    previous_values = {name: os.environ.get(name) for name in values}
    os.environ.update({name: str(value) for name, value in values.items()})
    try:
        yield
    finally:
        for name, value in previous_values.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def suppress_stdout() -> redirect_stdout[StringIO]:
    return redirect_stdout(StringIO())
