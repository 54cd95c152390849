"""`python -m nnx` lists the backends, with their devices and versions."""

import platform

from nnx.backend import backend_modules, find_backend
from nnx.errors import BackendError
from nnx.version import VERSION


def main() -> None:
    print(f"nnx {VERSION}, Python {platform.python_version()}, {platform.platform()}")
    for name in backend_modules():
        try:
            print(f"{name}: {find_backend(name).describe()}")
        except (BackendError, ImportError) as error:
            print(f"{name}: not available. {str(error).removeprefix('backend: ')}")


if __name__ == "__main__":
    main()
