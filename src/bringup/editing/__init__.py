"""Looking at and editing one model: `inspect`, `extract`, `convert` and `rewrite`."""
