"""`orthoattn analyze`."""

import argparse

import orthoattn


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="work folders, shown side by side")
    parser.add_argument("--text", help="what the models read; by default a short sentence")
    parser.add_argument("--output", metavar="FILE", help="by default report.html in the first RUN")


def run(arguments: argparse.Namespace) -> None:
    runs = [orthoattn.load(folder) for folder in arguments.runs]
    path = runs[0].workdir / "report.html" if arguments.output is None else arguments.output
    orthoattn.analysis.report(runs, path, text=arguments.text)
    print(path)
