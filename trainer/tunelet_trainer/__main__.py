"""The command of the container `trainer`."""

from tunelet_trainer.stopping import listen

if __name__ == "__main__":
    listen()
    from tunelet_trainer.launcher import main

    main()
