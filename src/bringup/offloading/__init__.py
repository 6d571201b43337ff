"""`offload`: how much of a model an accelerator takes, and why not the rest."""
