"""This is the `aiodag` command.

Each subcommand imports what it needs when it runs, so that the others start quickly.
"""

import contextlib
import os
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import aiodag
from aiodag import mistakes, native
from aiodag_server.errors import UsageError, report_of
from aiodag_server.running.targets import Target
from aiodag_server.settings import Settings

app = typer.Typer(
    help="Serve, draw, call and scale graphs of actors.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(f"aiodag {version('aiodag-serve')}, {native.describe()}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool,
        typer.Option(
            "--version", callback=_show_version, is_eager=True, help="Show the version, and whether it is compiled."
        ),
    ] = False,
) -> None:
    """Only `--version` comes before a subcommand."""


def _flag(name: str, description: str, **more: Any) -> Any:
    variable = "AIODAG_" + name.upper().replace("-", "_")
    return typer.Option(f"--{name}", envvar=variable, help=description, **more)


TargetName = Annotated[
    str | None,
    typer.Argument(
        envvar="AIODAG_TARGET",
        help="What to load, as module:name or file.py:name.",
    ),
]
Keywords = Annotated[
    list[str] | None, _flag("set", "A keyword for a TARGET that is a function, as key=value. Repeat it for more.")
]
Model = Annotated[
    list[str] | None,
    _flag("model", "The name or the folder of a Hugging Face model. Repeat it for more."),
]
Stages = Annotated[int, _flag("stages", "How many actors share a language model's layers.", min=1)]
Replicas = Annotated[int, _flag("replicas", "How many copies of each model share the requests.", min=1, max=1024)]
Ranks = Annotated[int, _flag("ranks", "How many processes share each layer of a language model.", min=1)]
Threads = Annotated[
    int | None,
    _flag("threads", "torch's threads in each process of a model. The default is its share of the cores.", min=1),
]
Device = Annotated[Literal["auto", "cpu", "cuda"], _flag("device", "Where models run. auto takes any GPUs.")]
Task = Annotated[str | None, _flag("task", "A model's transformers task, if it is not the one that its class names.")]
Dtype = Annotated[
    Literal["auto", "float32", "bfloat16", "float16"],
    _flag("dtype", "The model's number type. auto is float32 on a CPU and the model's own on a GPU."),
]


@contextlib.contextmanager
def _errors_as_messages(*kinds: type[Exception]) -> Iterator[None]:
    kinds += (UsageError, aiodag.AiodagError)
    try:
        yield
    except kinds as error:
        is_in_users_code = isinstance(error, aiodag.GraphError) and mistakes.users_traceback(error)
        typer.echo(report_of(error) if is_in_users_code else f"error: {error}", err=True)
        raise typer.Exit(1) from None
    except BrokenPipeError:
        raise  # Typer ends quietly then.
    except Exception as error:
        typer.echo(report_of(error), err=True)
        raise typer.Exit(1) from None


@app.command()
def serve(
    target: TargetName = None,
    model: Model = None,
    stages: Stages = 1,
    dtype: Dtype = "auto",
    kv_cache_tokens: Annotated[
        int | None,
        _flag("kv-cache-tokens", "The size of a language model's KV cache. The default is what fits.", min=2),
    ] = None,
    host: Annotated[str, _flag("host", "The address to listen on. :: takes IPv4 too.")] = "127.0.0.1",
    port: Annotated[int, _flag("port", "The port to listen on. 0 picks a free one.", min=0, max=65535)] = 8000,
    launcher: Annotated[Literal["auto", "ray", "local", "inline"], _flag("launcher", "Where actors run.")] = "auto",
    timeout: Annotated[
        float | None, _flag("timeout", "Seconds that a request may take. A Request-Timeout header can shorten it.")
    ] = Settings.timeout,
    max_inflight: Annotated[
        int, _flag("max-inflight", "How many requests of each graph run at once.", min=1)
    ] = Settings.max_inflight,
    max_queued: Annotated[
        int, _flag("max-queued", "How many requests of each graph may wait. More get a 429.", min=0)
    ] = Settings.max_queued,
    max_body_bytes: Annotated[
        int, _flag("max-body-bytes", "The largest body or WebSocket message. A larger one gets a 413.", min=0)
    ] = Settings.max_body_bytes,
    drain_timeout: Annotated[
        float, _flag("drain-timeout", "Seconds that admitted requests get after SIGTERM or Ctrl-C.", min=0)
    ] = Settings.drain_timeout,
    retries: Annotated[
        int, _flag("retries", "How often a request runs again after an actor's death.", min=0)
    ] = Settings.retries,
    call_timeout: Annotated[
        float | None, _flag("call-timeout", "Seconds that one call may take before its actor is restarted.")
    ] = Settings.call_timeout,
    max_queued_bytes: Annotated[
        int,
        _flag("max-queued-bytes", "The most bytes of large bodies under way. Unread replies get as many.", min=0),
    ] = Settings.max_queued_bytes,
    max_nesting: Annotated[
        int, _flag("max-nesting", "How deeply a body may be nested. A deeper one gets a 400.", min=0)
    ] = Settings.max_nesting,
    max_containers: Annotated[
        int, _flag("max-containers", "How many arrays and objects a body may have. More get a 413.", min=0)
    ] = Settings.max_containers,
    max_tensor_bytes: Annotated[
        int, _flag("max-tensor-bytes", "The largest array or tensor in a request. A larger one gets a 413.", min=0)
    ] = Settings.max_tensor_bytes,
    body_timeout: Annotated[
        float,
        _flag(
            "body-timeout", "Seconds for the headers, the body or a live item to arrive. A slower client gets a 408."
        ),
    ] = Settings.body_timeout,
    stall_timeout: Annotated[
        float, _flag("stall-timeout", "Seconds that a reply may go unread before it is cancelled.")
    ] = Settings.stall_timeout,
    keep_alive_timeout: Annotated[
        float,
        _flag("keep-alive-timeout", "Seconds that an idle connection stays open. Keep it above your proxy's.", min=0),
    ] = 75.0,
    api_key: Annotated[str | None, _flag("api-key", "The key that every request but the probes must carry.")] = None,
    tls_cert: Annotated[Path | None, _flag("tls-cert", "A PEM certificate chain, to serve HTTPS.")] = None,
    tls_key: Annotated[
        Path | None, _flag("tls-key", "The certificate's PEM key, unless its own file holds that.")
    ] = None,
    cors_origin: Annotated[
        list[str] | None, _flag("cors-origin", "An origin whose pages may call the server, or *. Repeat it for more.")
    ] = None,
    metrics: Annotated[bool, typer.Option(envvar="AIODAG_METRICS", help="Count requests, and serve /metrics.")] = True,
    log_format: Annotated[
        Literal["plain", "json"], _flag("log-format", "The format of the log, and of what actors print.")
    ] = "plain",
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"],
        _flag("log-level", "The least level that the server and the actors log.", case_sensitive=False),
    ] = "warning",
    keywords: Keywords = None,
    workers: Annotated[
        int, _flag("workers", "How many front-end processes share the port and the actors.", min=1, max=256)
    ] = 1,
    reload: Annotated[
        bool, _flag("reload", "Update the graphs when a file of the TARGET changes, as SIGHUP does.")
    ] = False,
    admin_key: Annotated[
        str | None, _flag("admin-key", "The key for `aiodag scale`. Without one, the service cannot be scaled.")
    ] = None,
    max_image_pixels: Annotated[
        int, _flag("max-image-pixels", "How many pixels the images of one request may have. More get a 413.", min=0)
    ] = Settings.max_image_pixels,
    replicas: Replicas = 1,
    ranks: Ranks = 1,
    threads: Threads = None,
    device: Device = "auto",
    task: Task = None,
) -> None:
    """Serve graphs, or Hugging Face models, over HTTP.

    TARGET is a graph, a flow, an `aiodag.compile(...)` that is not open, or a dict of those by name. It may also be a
    FastAPI app, or a function that returns any of these.

    A function is called with the keywords of `--set`. Each value is converted by its parameter's annotation, and may be
    JSON.

    A compiled graph keeps its own `max_inflight` and `max_queued`. `--retries` and `--call-timeout` hold for the graphs
    that have none of their own, and an ordered graph gets no retries.
    """
    from aiodag_server.http.server import listening
    from aiodag_server.running.command import run_command
    from aiodag_server.running.listeners import Serving

    os.environ.update(AIODAG_LOG_FORMAT=log_format, AIODAG_LOG_LEVEL=log_level)  # Launchers read them there.
    with _errors_as_messages(ValueError):
        settings = Settings(
            launcher=launcher,
            max_inflight=max_inflight,
            max_queued=max_queued,
            max_body_bytes=max_body_bytes,
            timeout=timeout,
            drain_timeout=drain_timeout,
            retries=retries,
            call_timeout=call_timeout,
            max_queued_bytes=max_queued_bytes,
            max_nesting=max_nesting,
            max_containers=max_containers,
            max_tensor_bytes=max_tensor_bytes,
            body_timeout=body_timeout,
            stall_timeout=stall_timeout,
            # Typer takes an empty variable for an unset one, and a secret that failed to load must not open the server.
            api_key=os.environ.get("AIODAG_API_KEY") if api_key is None else api_key,
            cors_origins=cors_origin or (),
            metrics=metrics,
            admin_key=admin_key or None,
            max_image_pixels=max_image_pixels,
        )
        listening.tls_context(tls_cert, tls_key)  # So that a wrong file is reported before anything slow.
    with _errors_as_messages(), listening.reserve_port(host, port, stall_timeout) as listener:
        if reload and target is None:
            raise UsageError("--reload needs a TARGET, whose files it watches")
        flags = {"replicas": replicas, "ranks": ranks, "threads": threads, "device": device, "task": task}
        wanted = Target(target, keywords or (), model or (), stages, dtype, kv_cache_tokens, launcher, flags)
        run_command(wanted, Serving(settings, keep_alive_timeout, tls_cert, tls_key), listener, workers, reload)


@app.command()
def plan(
    target: TargetName = None,
    model: Model = None,
    stages: Stages = 1,
    dtype: Dtype = "auto",
    mermaid: Annotated[bool, _flag("mermaid", "Draw a Mermaid flowchart.")] = False,
    keywords: Keywords = None,
    replicas: Replicas = 1,
    ranks: Ranks = 1,
    threads: Threads = None,
    device: Device = "auto",
    task: Task = None,
) -> None:
    """Show what would run, without starting it."""
    flags = {"replicas": replicas, "ranks": ranks, "threads": threads, "device": device, "task": task}
    with _errors_as_messages():
        wanted = Target(target, keywords or (), model or (), stages, dtype, model_flags=flags)
        loaded = wanted.load()
        wanted.warn_of_unused_flags()
        if loaded.app is not None:
            raise UsageError(f"{target} is an app, which has no plan: name one of its graphs")
        plans = {name: aiodag.plan(each) for name, each in loaded.graphs.items()}
    drawings = [each.mermaid() if mermaid else f"{name}: {each}" for name, each in plans.items()]
    typer.echo("\n\n".join(drawings))


@app.command()
def call(
    name: Annotated[str, typer.Argument(help="The graph's name, or its whole URL.")],
    inputs: Annotated[
        list[str] | None,
        typer.Argument(
            help="One JSON body, or key=value pairs. key=@FILE sends a file, and key=@- the standard input."
        ),
    ] = None,
    url: Annotated[str, _flag("url", "The server's address.")] = "http://127.0.0.1:8000",
    api_key: Annotated[str | None, _flag("api-key", "The server's API key.")] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write a result of bytes to this file.")] = None,
    priority: Annotated[int, typer.Option(help="The request's priority. A lower number goes first.")] = 0,
) -> None:
    """Call a served graph, and print its result or its items as they come."""
    from aiodag_server.cli.calling import run_call

    with _errors_as_messages(ConnectionError, PermissionError, TimeoutError):
        aiodag.priority.set(priority)
        run_call(url, name, inputs or [], api_key, output)


# A negative count must reach the check that names it, and not be taken for an option.
@app.command(context_settings={"ignore_unknown_options": True})
def scale(
    name: Annotated[str, typer.Argument(help="The graph's name, or its whole URL.")],
    actor: Annotated[str, typer.Argument(help="The actor's name, as the console shows it.")],
    replicas: Annotated[int, typer.Argument(help="How many replicas it is to have.", min=0)],
    url: Annotated[str, _flag("url", "The server's address.")] = "http://127.0.0.1:8000",
    admin_key: Annotated[str | None, _flag("admin-key", "The server's admin key.")] = None,
) -> None:
    """Set the replicas of a served graph's actor, and wait until they serve or have stopped."""
    from aiodag_server.cli.scaling import run_scale

    with _errors_as_messages():
        typer.echo(run_scale(url, name, actor, replicas, admin_key))
