"""The subcommands of `cleanrl`, one module each, and the helpers that they share."""
