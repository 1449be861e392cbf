"""megaloom report"""

import argparse
from importlib.util import find_spec
from pathlib import Path

from megaloom.cli.common import Commands, add_command, print_as_it_comes
from megaloom.core.errors import UserError
from megaloom.core.paths import local_path, place_of


def add_commands(commands: Commands) -> None:
    add = add_command(commands, "report", _report, "draw runs on one web page").add_argument
    add("runs", nargs="+", metavar="RUN_DIR", help="or the URL in checkpoint.dir; several are overlaid")
    add("-o", "--output", type=Path, metavar="FILE", help="(default: report.html in the first RUN_DIR)")


def _report(args: argparse.Namespace) -> None:
    """Write one self-contained HTML page about one or more runs, finished or not."""
    if find_spec("plotly") is None:
        raise UserError("A report needs plotly. Run pip install plotly, or make it on another machine.")
    from megaloom.data.text_encoding import printable
    from megaloom.tools.report.page import write_report
    from megaloom.training.run.mirror import local_records

    runs = [place_of(run) for run in args.runs]
    output = local_path(
        args.output or (runs[0] if isinstance(runs[0], Path) else Path()) / "report.html", "--output"
    )
    write_report([run if isinstance(run, Path) else local_records(run) for run in runs], output)
    print_as_it_comes([f"Wrote {printable(output)}"])
