"""The `cleanrl` command. Only the chosen subcommand is imported, so that each starts quickly."""

import argparse
import importlib
import sys

import tyro

from cleanrl.runtime.errors import exit_on_error

COMMANDS = {
    "eval": "evaluate a run's policy",
    "video": "record a video of a run's policy",
    "export": "write a run's policy as ONNX",
    "plot": "draw learning curves",
    "benchmark": "run a script over envs and seeds",
    "report": "tabulate returns and times",
    "bundle": "write a script and its runtime as one file",
}


def main(argv: list[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser("cleanrl", description="Work with the runs that the training scripts write.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    name = parser.parse_args(argv[:1]).command
    with exit_on_error():
        tyro.cli(importlib.import_module(f"cleanrl.tools.{name}").main, args=argv[1:], prog=f"cleanrl {name}")


if __name__ == "__main__":
    main()
