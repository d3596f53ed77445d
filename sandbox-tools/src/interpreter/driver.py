"""Runs cells inside the sandbox. It needs only the standard library of Python 3.8 or later.

A request is one line of JSON on the original standard input. For each, this writes one line of JSON to
the original standard error, and a marker to standard output. The marker tells the host that it has all
of the cell's output. Cells get both of their outputs on standard output, and an empty input. Where a request
keeps `sys.stderr` apart, each write to that is a line of JSON before the result.
"""

from __future__ import annotations

import sys

# A file of the workspace must not take the place of a module that this needs.
SEARCH_PATH = sys.path[:]
sys.path[:] = [entry for entry in sys.path if entry]

import ast
import base64
import builtins
import contextlib
import importlib
import inspect
import io
import json
import linecache
import math
import os
import re
import signal
import site
import threading
import traceback
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any

LONGEST_TEXT = 1 << 20
LONGEST_FIELD = 1000
MOST_ROWS = 100
MOST_COLUMNS = 50
MOST_TABLES = 8
MOST_IMAGES = 8
LARGEST_IMAGE = 3 << 20
NOTEBOOK_LINE = re.compile(r"^([ \t]*)(!|%(?=pip |matplotlib ))(.*)$", re.MULTILINE)


def shorten(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]}[{len(text) - 2 * half} characters omitted]{text[-half:]}"


def field(value: object) -> object:
    """Returns a table's field as a value that any reader of JSON takes."""
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int) and abs(value) < 1 << 63:
        return value
    if isinstance(value, float) and math.isfinite(value):
        return value
    return shorten(str(value), LONGEST_FIELD)


def table_of(value: Any) -> dict[str, object] | None:
    """Converts a frame or a series of pandas or Polars. A cell that has one has imported its library."""
    pandas = sys.modules.get("pandas")
    polars = sys.modules.get("polars")
    if pandas and isinstance(value, (pandas.DataFrame, pandas.Series)):
        top = pandas.DataFrame(value.head(MOST_ROWS))
        columns = list(top.columns)
        rows = list(top.itertuples(index=False, name=None))
        if not isinstance(value.index, pandas.RangeIndex):
            columns.insert(0, ", ".join(str(name) for name in top.index.names if name is not None))
            rows = list(top.itertuples(name=None))
    elif polars and isinstance(value, (polars.DataFrame, polars.Series)):
        top = polars.DataFrame(value.head(MOST_ROWS))
        columns = top.columns
        rows = top.rows()
    else:
        return None
    return {
        "columns": [shorten(str(name), LONGEST_FIELD) for name in columns[:MOST_COLUMNS]],
        "rows": [[field(item) for item in row[:MOST_COLUMNS]] for row in rows],
        "row_count": len(value),
        "column_count": len(columns),
    }


def as_python(line: re.Match[str]) -> str:
    """Turns a notebook's `!command` or `%pip` into Python. Figures are always returned, so `%matplotlib` does nothing."""
    indentation, sign, command = line.groups()
    if sign == "%" and command.startswith("matplotlib"):
        return f"{indentation}pass"
    if sign == "%":
        command = f"python3 -m {command}"
    return f"{indentation}_exit_code = __import__('subprocess').call({command!r}, shell=True)"


def parse(source: str, name: str) -> ast.Module:
    try:
        return ast.parse(source, name)
    except SyntaxError:
        # In valid Python, such a line can only be part of a string.
        if not NOTEBOOK_LINE.search(source):
            raise
    return ast.parse(NOTEBOOK_LINE.sub(as_python, source), name)


def find_new_packages() -> None:
    """Python passes over the user's own packages if it had no directory for them at its start."""
    own = site.getusersitepackages()
    if site.ENABLE_USER_SITE and own not in sys.path and os.path.isdir(own):
        site.addsitedir(own)
    importlib.invalidate_caches()


@contextlib.contextmanager
def variables(own: dict[str, str]) -> Iterator[None]:
    earlier = {name: os.environ[name] for name in own if name in os.environ}
    os.environ.update(own)
    yield
    for name in own:
        os.environ.pop(name, None)
    os.environ.update(earlier)


class Messages:
    """The way to the host, which a cell's threads share."""

    def __init__(self) -> None:
        self.file = os.fdopen(os.dup(2), "wb")
        self.turn = threading.RLock()

    def send(self, message: dict[str, Any]) -> None:
        with self.turn:
            self.file.write(json.dumps(message, ensure_ascii=False).encode(errors="replace") + b"\n")
            self.file.flush()


class Stderr(io.RawIOBase):
    """What `sys.stderr` writes to. A logger holds on to that, so it stays the same for all cells."""

    def __init__(self, messages: Messages) -> None:
        self.messages = messages
        self.is_apart = False

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return 2

    def write(self, data: Any) -> int:
        if not self.is_apart:
            return os.write(2, data)
        self.messages.send({"stderr": bytes(data).decode(errors="replace")})
        return len(data)


class Result:
    """What one cell has produced, beside its output."""

    def __init__(self) -> None:
        self.value: str | None = None
        self.error: dict[str, str] | None = None
        self.tables: list[dict[str, object]] = []
        self.images: list[dict[str, str]] = []

    def add_image(self, mime_type: str, data: bytes) -> None:
        if len(data) > LARGEST_IMAGE or len(self.images) == MOST_IMAGES:
            print(f"[A picture was left out. A cell returns up to {MOST_IMAGES}, of {LARGEST_IMAGE >> 20} MiB each.]")
            return
        self.images.append({"mime_type": mime_type, "data": base64.b64encode(data).decode()})

    def add_figure(self, figure: Any) -> None:
        picture = io.BytesIO()
        try:
            figure.savefig(picture, format="png", bbox_inches="tight")
        finally:
            # A figure that cannot be drawn would otherwise fail every later cell.
            if "matplotlib.pyplot" in sys.modules:
                sys.modules["matplotlib.pyplot"].close(figure)
        self.add_image("image/png", picture.getvalue())

    def add_open_figures(self) -> None:
        pyplot = sys.modules.get("matplotlib.pyplot")
        if pyplot:
            for number in pyplot.get_fignums():
                self.add_figure(pyplot.figure(number))

    def add(self, value: Any) -> bool:
        """Takes a table or a picture, and says whether the value was one."""
        table = table_of(value)
        if table and len(self.tables) < MOST_TABLES:
            self.tables.append(table)
            return True
        figures = sys.modules.get("matplotlib.figure")
        if figures and isinstance(value, figures.Figure):
            self.add_figure(value)
            return True
        for kind in ("png", "jpeg"):
            draw = getattr(type(value), f"_repr_{kind}_", None)
            data = draw(value) if draw else None
            if isinstance(data, bytes):
                self.add_image(f"image/{kind}", data)
                return True
        return False

    def fail(self, error: BaseException) -> None:
        frames = error.__traceback__
        while frames and not frames.tb_frame.f_code.co_filename.startswith("<cell "):
            frames = frames.tb_next
        described = traceback.TracebackException(type(error), error, frames)
        # The last frame of an interrupt is our own handler's.
        if isinstance(error, KeyboardInterrupt) and described.stack and described.stack[-1].name == "on_interrupt":
            described.stack.pop()
        self.error = {
            "name": type(error).__name__,
            "message": shorten(str(described), LONGEST_TEXT),
            "traceback": shorten("".join(described.format()), LONGEST_TEXT),
        }


class Session:
    def __init__(self) -> None:
        # Pickle and multiprocessing look for a cell's classes in the main module.
        self.module = sys.modules["__main__"] = types.ModuleType("__main__")
        self.result = Result()
        self.count = 0
        self.is_running = False
        self.loop: Any = None
        vars(builtins)["display"] = self.display

    def on_interrupt(self, _number: int, _frame: object) -> None:
        if self.is_running:
            raise KeyboardInterrupt

    def display(self, *values: object) -> None:
        """Returns tables and pictures from the middle of a cell, and prints anything else."""
        for value in values:
            if not self.result.add(value):
                print(repr(value))

    def evaluate(self, tree: ast.Module | ast.Expression, name: str) -> object:
        mode = "exec" if isinstance(tree, ast.Module) else "eval"
        code = compile(tree, name, mode, ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
        value = eval(code, vars(self.module))
        if not code.co_flags & inspect.CO_COROUTINE:
            return value
        import asyncio

        self.loop = self.loop or asyncio.new_event_loop()
        task = self.loop.create_task(value)
        try:
            return self.loop.run_until_complete(task)
        finally:
            # An interrupted cell must not go on during a later one.
            task.cancel()

    def execute(self, source: str) -> None:
        self.count += 1
        name = f"<cell {self.count}>"
        linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
        tree = parse(source, name)
        find_new_packages()
        last = tree.body[-1] if tree.body else None
        if not isinstance(last, ast.Expr):
            self.evaluate(tree, name)
            return
        tree.body.pop()
        self.evaluate(tree, name)
        value = self.evaluate(ast.Expression(last.value), name)
        if value is not None:
            vars(self.module)["_"] = value
            if not self.result.add(value):
                self.result.value = shorten(repr(value), LONGEST_TEXT)

    def run(self, source: str) -> None:
        self.result = Result()
        steps: list[Callable[[], None]] = [lambda: self.execute(source), self.result.add_open_figures]
        for step in steps:
            try:
                try:
                    self.is_running = True
                    step()
                finally:
                    self.is_running = False
                    # The cell may have set a handler of its own.
                    signal.signal(signal.SIGINT, self.on_interrupt)
            except BaseException as error:  # noqa: BLE001
                if self.result.error is None:
                    self.result.fail(error)


def main() -> None:
    marker = sys.argv.pop().encode()
    own_process = os.getpid()
    requests = os.fdopen(os.dup(0), "rb")
    output = os.dup(1)
    messages = Messages()
    stderr = Stderr(messages)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(1, 2)
    sys.stderr = io.TextIOWrapper(stderr, "utf-8", "backslashreplace", write_through=True)
    os.environ.setdefault("MPLBACKEND", "agg")
    warnings.filterwarnings("ignore", message=".*(non-interactive|non-GUI backend).*")
    sys.path[:] = SEARCH_PATH

    session = Session()
    signal.signal(signal.SIGINT, session.on_interrupt)
    # The first result is empty, and says that the session is ready.
    while os.getpid() == own_process:
        messages.send(vars(session.result))
        os.write(output, marker)
        line = requests.readline()
        if not line:
            break
        request = json.loads(line)
        stderr.is_apart = request["keeps_stderr_apart"]
        with variables(request["env"]):
            session.run(request["code"])
    # A process that a cell has forked ends here too, and no thread of a cell holds the exit up.
    os._exit(0)


main()
