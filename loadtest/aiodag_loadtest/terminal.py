"""Shows live progress on standard error, and the final tables on standard output."""

import contextlib
from collections.abc import Callable, Iterator

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Table

from aiodag_loadtest import summary
from aiodag_loadtest.metrics import Metrics
from aiodag_loadtest.plan import Load
from aiodag_loadtest.reports import Report
from aiodag_loadtest.runs import Run

_SECONDS_BETWEEN_LOG_LINES = 10
_COLOURS = {"passed": "green", "warning": "yellow", "missed": "red"}


@contextlib.contextmanager
def progress(load: Load, quiet: bool) -> Iterator[Callable[[Run, Metrics], None]]:
    """Gives the function to call on each tick. A log or a pipe gets a line now and then instead of a bar."""
    console = Console(stderr=True, quiet=quiet, highlight=False)
    # No refreshing thread: generators are forked meanwhile.
    bar = Progress(
        BarColumn(10),
        TextColumn("{task.description}"),
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    task = bar.add_task("starting", total=load.warmup + load.duration)
    next_line = 0.0

    def show(run: Run, latest: Metrics) -> None:
        nonlocal next_line
        if console.is_interactive:
            bar.update(task, completed=load.warmup + run.elapsed, description=_status(run, latest), refresh=True)
        elif run.elapsed >= next_line:
            console.print(_status(run, latest), soft_wrap=True)
            next_line += _SECONDS_BETWEEN_LOG_LINES

    with bar if console.is_interactive else contextlib.nullcontext():
        yield show


def _status(run: Run, latest: Metrics) -> str:
    load, total = run.plan.load, run.total
    pace = f"{load.concurrency} at a time" if load.rate is None else f"{load.rate:g}/s"
    if run.elapsed < 0:
        return f"{pace}  warming up, {-run.elapsed:.0f} s left"
    clock = f"{run.elapsed:.0f}/{load.duration:g} s" if run.elapsed <= load.duration else "finishing"
    p99 = summary.number(latest.durations["latency"].percentiles([99])[0])
    return f"{pace}  {clock}  {total.succeeded:,} ok  {total.failed:,} failed  {total.unfinished:,} open  p99 {p99} ms"


def print_report(report: Report) -> None:
    # Servers' messages are shown as they are.
    console = Console(markup=False, emoji=False, highlight=False)
    console.print(f"{report['method']} {report['url']}", style="bold", soft_wrap=True)
    console.print(summary.describe_load(report))
    for each in summary.tables(report):
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for index, column in enumerate(each.columns):
            is_text = index == 0 or (each.ends_in_text and index == len(each.columns) - 1)
            table.add_column(column, justify="left" if is_text else "right", overflow="fold")
        for row in each.rows:
            table.add_row(*row)
        console.print("", table)
    console.print()
    for warning in summary.warnings(report):
        console.print(warning, style="yellow", soft_wrap=True)
    console.print(summary.verdict(report), style=f"bold {_COLOURS[summary.grade(report)]}", soft_wrap=True)
