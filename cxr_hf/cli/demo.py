"""The `demo` subcommand, which `app.py` also runs."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..zoo.registry import DEFAULT_MODEL
from .inference import add_model_arguments, load_renamed_backends
from .leaderboard import add_board_argument


def add_demo_arguments(parser: ArgumentParser) -> None:
    model_help = "an image classifier's directory or Hub repository to serve too; repeatable, the first is the default"
    parser.add_argument("--model", action="append", default=[], help=model_help)
    add_model_arguments(parser)
    parser.add_argument("--examples", type=Path, metavar="DIR", help="a directory of example X-rays for every user")
    add_board_argument(parser)
    port_help = "the port to listen on (default: GRADIO_SERVER_PORT, else the first free port from 7860)"
    parser.add_argument("--port", type=int, help=port_help)
    parser.add_argument("--host", help="the address to listen on (default: GRADIO_SERVER_NAME, else 127.0.0.1)")


def run_demo(arguments: Namespace) -> int:
    """Serve the web app."""
    from ..ui.server import serve_app

    backends = load_renamed_backends(arguments.model or [DEFAULT_MODEL], arguments)
    serve_app(backends, arguments.examples, arguments.board.expanduser(), arguments.host, arguments.port)
    return 0
