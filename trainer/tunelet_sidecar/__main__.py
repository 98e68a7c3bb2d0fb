"""The entry point of the `stage`, `sidecar` and `export` containers, which pass their name as its argument."""

import sys
from importlib import import_module

from tunelet_pod.signals import listen

if __name__ == "__main__":
    listen()
    import_module(f"tunelet_sidecar.{sys.argv[1]}.program").main()
