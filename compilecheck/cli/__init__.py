"""Defines the `compilecheck` command. It never imports torch or the user's code."""

import gc
import signal
import sys
from typing import Annotated, NoReturn

import typer

from .. import __version__
from ..model.errors import UsageError
from .bench import bench
from .env import env
from .explain import explain
from .fix import fix
from .options import default_map
from .run import run
from .survey import survey
from .trace import trace

app = typer.Typer(
    name="compilecheck",
    help="Name every cause that stops a kernel from compiling under torch.compile.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # plain help starts twice as fast, and leaves brackets such as f32[4,8] alone
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110, "default_map": default_map()},
)
app.command()(env)
app.command()(trace)
app.command()(survey)
app.command()(fix)
app.command()(bench)
app.command(context_settings={"allow_interspersed_args": False})(run)
app.command()(explain)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"compilecheck {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit."),
    ] = False,
) -> None:
    pass


def main() -> None:
    gc.set_threshold(200_000)  # a short run is mostly imports, which make many objects and no garbage
    # Unwinding, rather than dying on the spot, is what removes the workers' folders.
    if signal.getsignal(signal.SIGTERM) is not signal.SIG_IGN:
        signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        app(prog_name="compilecheck")
    except (UsageError, OSError) as error:  # such as a full disk, or a working directory that is gone
        _give_up(str(error))
    except Exception as error:  # Python's own exit status would be 1, which means findings
        _give_up(f"compilecheck itself failed, with {type(error).__name__}: {error}. Please report this.")
    finally:
        gc.freeze()  # nor need they be searched on the way out


def _give_up(message: str) -> NoReturn:
    from ..render.literal import literal

    print(f"error: {literal(message)}", file=sys.stderr)
    sys.exit(2)
