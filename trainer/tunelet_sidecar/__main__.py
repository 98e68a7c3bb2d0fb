"""The command of the containers `stage` and `sidecar`, which give their name as its argument."""

import sys
from importlib import import_module

from tunelet_trainer.stopping import listen

if __name__ == "__main__":
    listen()
    from tunelet_trainer.process import do_without_bitsandbytes

    do_without_bitsandbytes()
    import_module(f"tunelet_sidecar.{sys.argv[1]}").main()
