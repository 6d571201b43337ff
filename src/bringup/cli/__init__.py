"""The command line. Each command is made from the declaration of its job."""


def start() -> None:
    """The installed command. Ctrl-C may come while `main` is still being imported."""
    try:
        from bringup.cli.main import main

        main()
    except KeyboardInterrupt:
        raise SystemExit(130) from None
