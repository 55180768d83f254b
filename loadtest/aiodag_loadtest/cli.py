"""This is the `aiodag-loadtest` command."""

import contextlib
import dataclasses
import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from aiodag_loadtest.plan import Load, Objectives, Plan, UsageError
from aiodag_loadtest.scenarios import read_scenario
from aiodag_loadtest.targets import check_reachable, make_target

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)

_DEFAULT_RATE = 10.0
_DEFAULT_ATTAINMENT = 0.99
_MISSED, _UNUSABLE, _BROKEN = 1, 2, 3


@contextlib.contextmanager
def _errors_as_messages() -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(_UNUSABLE) from None


def _positive(value: float | None) -> float | None:
    if value is not None and not 0 < value < math.inf:
        raise typer.BadParameter(f"{value:g} is not a number above 0")
    return value


def _not_negative(value: float) -> float:
    if not 0 <= value < math.inf:
        raise typer.BadParameter(f"{value:g} is not a number of 0 or more")
    return value


def _share(value: float | None) -> float | None:
    if value is not None and not 0 <= value <= 1:
        raise typer.BadParameter(f"{value:g} is not a share from 0 to 1")
    return value


def _writable(path: Path | None) -> Path | None:
    """This is checked first, or an hour's results would be lost at the end."""
    if path is not None:
        usable = os.access(path, os.W_OK) if path.exists() else path.parent.is_dir() and os.access(path.parent, os.W_OK)
        if path.is_dir() or not usable:
            raise typer.BadParameter(f"cannot write {path}")
    return path


def _load_scenario(context: typer.Context, path: Path | None) -> Path | None:
    if path is not None:
        names = {each.opts[0].removeprefix("--"): each.name or "" for each in context.command.params}
        del names["scenario"]
        with _errors_as_messages():
            context.default_map = {names[flag]: value for flag, value in read_scenario(path, names).items()}
    return path


def _flag(panel: str, name: str, description: str, check: Any = None, **more: Any) -> Any:
    return typer.Option(*name.split(), help=description, callback=check, rich_help_panel=panel, **more)


def _limit(name: str, description: str) -> Any:
    return _flag("Objectives", f"--max-{name}-ms", description, _positive)


@app.command(no_args_is_help=True)
def main(
    context: typer.Context,
    url: Annotated[str, typer.Argument(metavar="URL", help="What to load, such as http://127.0.0.1:8000/graphs/NAME.")],
    scenario: Annotated[
        Path | None,
        _flag("Load", "--scenario", "A TOML file of these flags. Those given here win.", _load_scenario, is_eager=True),
    ] = None,
    body: Annotated[
        str | None,
        _flag("Requests", "--body", "The JSON body, or else {}. With --inputs, its fields are set in every line."),
    ] = None,
    inputs: Annotated[Path | None, _flag("Requests", "--inputs", "A JSON Lines file of bodies, sent in turn.")] = None,
    method: Annotated[str, _flag("Requests", "--method", "The HTTP method.")] = "POST",
    header: Annotated[
        list[str] | None, _flag("Requests", "--header -H", "A header, as 'Name: value'. Repeat it for more.")
    ] = None,
    api_key: Annotated[
        str | None, _flag("Requests", "--api-key", "A key to send as a bearer token.", envvar="AIODAG_API_KEY")
    ] = None,
    timeout: Annotated[
        float, _flag("Requests", "--timeout", "Seconds from when a request is due until it has failed.", _positive)
    ] = 60,
    end_marker: Annotated[
        bool | None,
        _flag("Requests", "--end-marker/--no-end-marker", "Whether events must close with `event: end` or DONE."),
    ] = None,
    rate: Annotated[
        float | None,
        _flag("Load", "--rate", "Requests a second, whatever the server does.", _positive, show_default="10"),
    ] = None,
    arrivals: Annotated[
        Literal["constant", "poisson"],
        _flag("Load", "--arrivals", "Whether requests are evenly spaced, or come at random."),
    ] = "constant",
    shape: Annotated[
        str, _flag("Load", "--shape", "Multiples of the rate for equal parts of the duration: 1,5,1 is a spike.")
    ] = "1",
    concurrency: Annotated[
        int | None,
        _flag("Load", "--concurrency", "How many clients each wait for their reply. It replaces --rate.", min=1),
    ] = None,
    duration: Annotated[float, _flag("Load", "--duration", "Seconds of load.", _positive)] = 10,
    warmup: Annotated[float, _flag("Load", "--warmup", "Seconds of unmeasured load first.", _not_negative)] = 0,
    disconnect: Annotated[
        float, _flag("Load", "--disconnect", "The share of clients that hang up, from 0 to 1.", _share)
    ] = 0,
    disconnect_after: Annotated[
        float,
        _flag(
            "Load",
            "--disconnect-after",
            "Seconds until such a client hangs up, unless an item comes sooner.",
            _positive,
        ),
    ] = 0.1,
    processes: Annotated[int, _flag("Load", "--processes", "Processes that share the load.", min=1, max=256)] = 1,
    seed: Annotated[int, _flag("Load", "--seed", "The seed for Poisson arrivals, and for who hangs up.")] = 0,
    max_latency_ms: Annotated[float | None, _limit("latency", "The most that a request may take.")] = None,
    max_ttft_ms: Annotated[float | None, _limit("ttft", "The longest wait for a stream's first item.")] = None,
    max_tpot_ms: Annotated[float | None, _limit("tpot", "The most time per item after the first.")] = None,
    max_gap_ms: Annotated[float | None, _limit("gap", "The longest gap between two items.")] = None,
    attainment: Annotated[
        float | None,
        _flag(
            "Objectives", "--attainment", "The share that must succeed within the limits. The default is 0.99.", _share
        ),
    ] = None,
    sweep: Annotated[
        bool, _flag("Objectives", "--sweep", "Find the highest rate that meets the objectives, starting at --rate.")
    ] = False,
    sweep_steps: Annotated[int, _flag("Objectives", "--sweep-steps", "The most runs of a sweep.", min=1)] = 16,
    max_rate: Annotated[
        float | None, _flag("Objectives", "--max-rate", "A rate that the sweep never exceeds.", _positive)
    ] = None,
    json_path: Annotated[Path | None, _flag("Reports", "--json", "Write the report as JSON.", _writable)] = None,
    html_path: Annotated[
        Path | None, _flag("Reports", "--html", "Write the report as a page with plots.", _writable)
    ] = None,
    quiet: Annotated[bool, _flag("Reports", "--quiet", "Show no progress.")] = False,
    file: Annotated[
        list[str] | None,
        _flag(
            "Requests", "--file", "NAME=PATH sends a form with this file. PATH alone is a raw body. Repeat it for more."
        ),
    ] = None,
    priority: Annotated[
        int | None, _flag("Requests", "--priority", "The Request-Priority to send. A lower number goes first.")
    ] = None,
) -> None:
    """Put an HTTP server under load, and report its latency, goodput and failures."""
    with _errors_as_messages():
        given = {"latency": max_latency_ms, "ttft": max_ttft_ms, "tpot": max_tpot_ms, "gap": max_gap_ms}
        limits = {name: limit / 1e3 for name, limit in given.items() if limit is not None}
        objectives = Objectives(limits, _DEFAULT_ATTAINMENT if limits and attainment is None else attainment)
        rate, concurrency = _choose_pace(context, rate, concurrency)
        load = Load(
            rate=rate,
            concurrency=concurrency,
            arrivals=arrivals,
            shape=_parse_shape(shape),
            duration=duration,
            warmup=warmup,
            timeout=timeout,
            disconnect=disconnect,
            disconnect_after=disconnect_after,
            processes=processes,
            seed=seed,
        )
        _check_together(load, objectives, sweep, max_rate)
        headers = [*(header or []), *([] if priority is None else [f"Request-Priority: {priority}"])]
        plan = Plan(make_target(url, method, headers, api_key, body, inputs, end_marker, file or []), load, objectives)
        check_reachable(plan.target)
        status = _test(plan, sweep_steps if sweep else None, max_rate or math.inf, json_path, html_path, quiet)
    raise typer.Exit(status)


def _choose_pace(
    context: typer.Context, rate: float | None, concurrency: int | None
) -> tuple[float | None, int | None]:
    if concurrency is None:
        return rate or _DEFAULT_RATE, None
    if rate is None:
        return None, concurrency
    from_scenario = (context.default_map or {}).keys() & {"rate", "concurrency"}
    if len(from_scenario) == 1 and context.get_parameter_source("rate") != context.get_parameter_source("concurrency"):
        return (None, concurrency) if "rate" in from_scenario else (rate, None)
    raise UsageError("give --rate (an open loop) or --concurrency (a closed one), not both")


def _parse_shape(text: str) -> tuple[float, ...]:
    with contextlib.suppress(ValueError):
        multiples = tuple(map(float, text.split(",")))
        if all(0 <= each < math.inf for each in multiples) and any(multiples):
            return multiples
    raise UsageError(f"--shape {text!r} must be multiples of the rate, such as 1,5,1")


def _check_together(load: Load, objectives: Objectives, sweep: bool, max_rate: float | None) -> None:
    if load.rate is None and (sweep or load.shape != (1,)):
        raise UsageError(f"{'--sweep' if sweep else '--shape'} varies the rate, so it does not go with --concurrency")
    if sweep and objectives.attainment is None:
        raise UsageError("--sweep needs an objective, such as --max-latency-ms 100")
    if max_rate is not None and not sweep:
        raise UsageError("--max-rate bounds a --sweep; for one run, give --rate")


def _test(
    plan: Plan, sweep_steps: int | None, max_rate: float, json_path: Path | None, html_path: Path | None, quiet: bool
) -> int:
    """Runs, reports, and gives the exit status."""
    # Imported late, so that --help and mistakes are answered at once.
    from aiodag_loadtest import page, reports, runs, summary, sweep, terminal

    interruption = runs.Interruption()

    def run_at(rate: float | None) -> reports.Report:
        load = dataclasses.replace(plan.load, rate=rate)
        with terminal.progress(load, quiet) as show:
            return reports.make_report(runs.perform(dataclasses.replace(plan, load=load), interruption, show))

    with interruption.caught():
        if sweep_steps is None or plan.load.rate is None:
            report = run_at(plan.load.rate)
        else:
            report = sweep.sweep(run_at, min(plan.load.rate, max_rate), sweep_steps, max_rate)
        # The files first, in case standard output is a closed pipe; the tables even if the disk is full.
        try:
            if json_path:
                _write(json_path, json.dumps(report, indent=2) + "\n")
            if html_path:
                _write(html_path, page.render(report))
        finally:
            terminal.print_report(report)
    if interruption.signal is not None:
        return 128 + interruption.signal
    if report["interrupted"]:
        typer.echo("error: a process that generated load died", err=True)
        return _BROKEN
    return 0 if summary.passed(report) else _MISSED


def _write(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
