"""The commands and their flags."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from safeddp.cli.scripts import Script
from safeddp.errors import LaunchError, NeedsLinux
from safeddp.patching import registry
from safeddp.utils import timing

_SECONDS = {
    "timeout": f"that a collective may wait ({timing.TIMEOUT})",
    "warn_after": f"that a rank may keep others waiting, or all may stand still, before a notice ({timing.WARN_AFTER})",
    "join_timeout": f"that the job waits for its nodes to arrive ({timing.JOIN_TIMEOUT})",
    "lost_after": f"for which a node may be unreachable ({timing.LOST_AFTER})",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See {self.prog} --help.\n")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def _count_or_auto(text: str) -> int | str:
    return text if text == "auto" else _count(text)


def _ranks(text: str) -> list[int]:
    if not all(each.strip().isdecimal() for each in text.split(",")):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of ranks, such as 0,4")
    return [int(each) for each in text.split(",")]


def _add_script_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--nprocs",
        type=_count_or_auto,
        metavar="N",
        help="run the script once per rank, as torchrun does; 'auto' is one per GPU. Leave it out if the script spawns",
    )
    parser.add_argument("--backend", choices=["nccl", "gloo"], help="by default NCCL with GPUs, and else gloo")
    parser.add_argument("--log-dir", "--log_dir", metavar="DIR", help="a folder for one log per rank")
    parser.add_argument("--disable", action="append", metavar="NAMES", help="protections to switch off, with commas")
    parser.add_argument("--strict", action="store_true", default=None, help="end the job at a check's first finding")
    parser.add_argument("--profile", action="store_true", default=None, help="print where each rank's time went")
    parser.add_argument("--label-output", action="store_true", default=None, help="begin each line with its rank")
    parser.add_argument("--show-ranks", type=_ranks, metavar="RANKS", help="show only these ranks' prints, as in 0,4")
    for name, text in _SECONDS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=float, metavar="S", help=f"seconds {text}")
    parser.add_argument("-m", dest="is_module", action="store_true", help="the script is a module, as with python -m")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="the script or a command on PATH, and its arguments")


def _parsers() -> tuple[argparse.ArgumentParser, dict[str, Any]]:
    parser = _Parser(prog="safeddp", description="Distributed training for MONAI that names what goes wrong.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="{run,rehearse,doctor}")

    def add(name: str, usage: str, text: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, usage=f"%(prog)s {usage}", help=text, description=text, allow_abbrev=False)

    tail = "[options] script.py [its arguments]"
    _add_script_options(add("run", tail, "Run an unedited script with all protections on."))
    rehearse = add("rehearse", f"--gpus N {tail}", "Find a GPU script's faults on CPU ranks with virtual GPUs.")
    rehearse.add_argument("--gpus", type=_count, required=True, metavar="N", help="virtual GPUs on each node")
    rehearse.add_argument(
        "--nodes",
        type=_count,
        default=1,
        metavar="M",
        help="nodes; {node} in the script's arguments is each one's index",
    )
    rehearse.add_argument("--steps", type=_count, metavar="K", help="cut each pass over a loader to about K batches")
    _add_script_options(rehearse)
    doctor = add("doctor", "[--json]", "Describe this machine and test two ranks on it, for a bug report.")
    doctor.add_argument("--json", action="store_true", help="print the same as JSON")
    return parser, commands.choices


def main(argv: Sequence[str] | None = None) -> NoReturn:
    parser, commands = _parsers()
    args, unknown = parser.parse_known_args(argv)
    if unknown:
        commands[args.command].error(f"unknown option {unknown[0]} (the script's own go after its name)")
    if sys.platform == "win32":
        raise NeedsLinux(f"safeddp {args.command}")
    if args.command == "doctor":
        from safeddp.cli import doctor

        sys.exit(doctor.main(args.json))
    words = args.script[args.script[:1] == ["--"] :]
    if not words:
        commands[args.command].error("no script is named")
    script = Script(words[0], args.is_module, words[1:])
    names = ("backend", "log_dir", "strict", "profile", "label_output", "show_ranks", *_SECONDS)
    options = {name: getattr(args, name) for name in names if getattr(args, name) is not None}
    try:
        script = script.resolved()
        from safeddp.cli import rehearse, run
        from safeddp.session.options import Options
        from safeddp.utils.logging import configure_log

        configure_log()
        os.environ.update(registry.disabling(registry.checked(args.disable or [])))
        Options.of(**options)  # refuses a bad value before the script starts
        if args.command == "rehearse":
            sys.exit(rehearse.main(script, args.nprocs, options, args.gpus, args.nodes, args.steps))
    except LaunchError as error:
        parser.exit(2, f"safeddp {args.command}: {error}\n")
    sys.exit(run.main(script, args.nprocs, options))
