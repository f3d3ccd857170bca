"""`orthoattn import-hf`."""

import argparse
import shlex

import orthoattn


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a hub name, or a folder with safetensors")
    parser.add_argument("--workdir", metavar="DIR", required=True)


def run(arguments: argparse.Namespace) -> None:
    from orthoattn.training.state import count

    imported = orthoattn.import_hf(arguments.model, arguments.workdir)
    folder = shlex.quote(arguments.workdir)
    print(f"{count(imported.variables):,} parameters are in {imported.workdir}. Try next:")
    print(f'  orthoattn generate {folder} --prompt "The "')
    print(f"  orthoattn train init.run={folder} model.qk=frozen data.path=FILE --workdir DIR")
