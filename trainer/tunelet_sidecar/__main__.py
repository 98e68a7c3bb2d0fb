"""The entry point of the `stage`, `sidecar` and `export` containers, which pass their name as its argument."""

import sys
from importlib import import_module

from tunelet_pod.malloc import limit_arenas
from tunelet_pod.signals import listen

if __name__ == "__main__":
    limit_arenas()
    listen()
    import_module(f"tunelet_sidecar.{sys.argv[1]}.program").main()
