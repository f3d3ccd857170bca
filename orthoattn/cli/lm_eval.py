"""`orthoattn lm-eval`."""

import argparse
import contextlib
import json
import logging
import os
import sys
from typing import Any

from orthoattn.cli.arguments import add_json, add_run, load_run, print_fields
from orthoattn.errors import require

_BOOTSTRAP_SAMPLES = 1000  # lm-eval's 100,000 take minutes, for a standard error's third digit.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run(parser)
    parser.add_argument(
        "--tasks",
        required=True,
        metavar="A,B",
        help="lm-eval's tasks, YAML files, or lambada_local, piqa_local, arc_easy_local and "
        "blimp_local, which read --data",
    )
    parser.add_argument("--data", default="data", metavar="DIR", help="data/ by default")
    parser.add_argument(
        "--include-path", action="append", default=[], metavar="DIR", help="a folder of your tasks"
    )
    parser.add_argument("--limit", type=int, metavar="N", help="each task's first N examples")
    parser.add_argument("--num-fewshot", type=int, metavar="N", help="examples in each prompt")
    parser.add_argument(
        "--apply-chat-template", action="store_true", help="put each prompt as a conversation"
    )
    parser.add_argument("--system-instruction", metavar="TEXT", help="what comes before a prompt")
    parser.add_argument(
        "--batch-tokens", type=int, metavar="N", help="on a device; 8192 on a GPU, else 1024"
    )
    parser.add_argument("--output", metavar="FILE", help="also write all results, with each answer")
    add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    from orthoattn import harness  # It says which extra brings lm_eval.
    from orthoattn.runs import hosts
    from orthoattn.runs.outputs import check_outputs, write_output

    # isort: split
    from lm_eval import simple_evaluate
    from lm_eval.utils import handle_non_serializable

    limit, shots, output = arguments.limit, arguments.num_fewshot, arguments.output
    require(limit is None or limit > 0, f"--limit must be positive, not {limit}")
    require(shots is None or shots >= 0, f"--num-fewshot cannot be negative, but is {shots}")
    names = [name.strip() for name in arguments.tasks.split(",") if name.strip()]
    require(names, "--tasks names no task")
    manager = harness.task_manager(names, data=arguments.data, include=arguments.include_path)
    trained = load_run(arguments)
    if output is not None:
        require(output.endswith(".json"), f"--output must end in .json, unlike {output}")
        with hosts.together():
            check_outputs([output] if hosts.is_first() else [], trained)

    os.environ["DISABLE_MULTIPROC"] = "1"  # Its bootstrap would fork, which can deadlock JAX.
    # Advice on a flag of its own command, which it would repeat for each of BLiMP's 67 files.
    logging.getLogger("lm_eval.api.task").addFilter(lambda x: "--metadata" not in str(x.msg))
    with contextlib.redirect_stdout(sys.stderr):
        results = simple_evaluate(
            model=harness.HarnessModel(trained, batch_tokens=arguments.batch_tokens),
            tasks=names,
            task_manager=manager,
            limit=limit,
            num_fewshot=shots,
            apply_chat_template=arguments.apply_chat_template,
            system_instruction=arguments.system_instruction,
            bootstrap_iters=_BOOTSTRAP_SAMPLES,
            log_samples=output is not None,
        )
    if hosts.is_first():
        if arguments.json:
            print(json.dumps(results["results"], default=handle_non_serializable))
        else:
            print_fields(_fields(results["results"]))
        if output is not None:
            everything = json.dumps(results, indent=2, default=handle_non_serializable)
            write_output(output, everything.encode(), trained)


def _fields(results: dict[str, dict[str, Any]]) -> dict[str, str]:
    """lm-eval names a score `METRIC,FILTER`, and its standard error `METRIC_stderr,FILTER`."""
    fields = {}
    for task, scores in results.items():
        for name, value in scores.items():
            if "," in name and "_stderr," not in name:
                error = scores.get(name.replace(",", "_stderr,", 1), "N/A")
                shown = (f"{x:.4f}" if isinstance(x, float) else str(x) for x in (value, error))
                fields[f"{task} {name.removesuffix(',none')}"] = " ± ".join(shown).removesuffix(
                    " ± N/A"
                )
    return fields
