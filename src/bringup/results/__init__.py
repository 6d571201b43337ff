"""What the jobs return: frozen dataclasses, and nothing else. Importing these is cheap."""
