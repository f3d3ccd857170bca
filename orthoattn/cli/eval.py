"""`orthoattn eval`."""

import argparse

import orthoattn
from orthoattn.cli.arguments import add_json, add_run, load_run, print_fields, print_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run(parser)
    parser.add_argument("--split", choices=("valid", "test"), default="valid")
    add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    from orthoattn.runs import hosts

    trained = load_run(arguments)
    result = orthoattn.evaluate(trained, split=arguments.split)
    result |= {"split": arguments.split, "step": trained.step}
    if hosts.is_first():
        (print_json if arguments.json else print_fields)(result)
