"""``serve``: the model runs on the caller's thread, and HTTP on another."""

import asyncio
import contextlib
import dataclasses
import importlib.util
import resource
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from mlx_mlm import keywords
from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.keywords import Unpack
from mlx_mlm.ops import device
from mlx_mlm.pretrained.loading import Pretrained, load_for, settings_and_model
from mlx_mlm.pretrained.model_names import is_folder
from mlx_mlm.serving.batching import Batcher
from mlx_mlm.serving.settings import ServeSettings

_MOST_FILES = 10_240  # on macOS


@dataclass(frozen=True, kw_only=True)
class Server:
    """A running server. Any thread may call ``stop``; ``serve`` then answers what it has accepted, and returns."""

    url: str
    model: str
    routes: list[str]
    stop: Callable[[], None]


def serve(*, ready: Callable[[Server], object] | None = None, **options: Unpack[keywords.Serve]) -> None:
    """Answer HTTP requests with one model, until SIGTERM, Ctrl-C or ``Server.stop``.

    The options are the flags of ``mlx-mlm serve``, with underscores. ``model`` is a Hub id, a folder, or a loaded
    model. ``ready`` is called once, before the first request is run.
    """
    settings, loaded = settings_and_model(ServeSettings, options)
    if not all(map(importlib.util.find_spec, ("aiohttp", "orjson", "uvloop"))):
        raise MlxMlmError("serve needs an HTTP server. Install it with: pip install 'mlx-mlm[serve]'")
    import uvloop

    from mlx_mlm.serving.access import Access
    from mlx_mlm.serving.handling import Handler
    from mlx_mlm.serving.routes import Routes

    access, batcher = Access(settings), Batcher()
    _allow_connections(1024 + 2 * settings.max_requests)
    with access.listen() as listener, device.working_memory():
        pretrained = _without_path(loaded or load_for(settings.locate(settings.model), None))
        routes = Routes(pretrained, settings, batcher)
        handler = Handler(routes, access, settings)
        host, port = listener.getsockname()[:2]
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        with contextlib.closing(uvloop.new_event_loop()) as loop, ThreadPoolExecutor(1, "mlx-mlm-http") as thread:

            def stop() -> None:
                with contextlib.suppress(RuntimeError):  # The loop has closed.
                    loop.call_soon_threadsafe(handler.stopping.set)

            http = thread.submit(loop.run_until_complete, handler.run(listener))
            http.add_done_callback(lambda _: batcher.close())
            try:
                with _stopping_on_signals(stop):
                    if ready:
                        ready(Server(url=url, model=pretrained.name, routes=list(routes.posts), stop=stop))
                    batcher.run()
            except BaseException:
                loop.call_soon_threadsafe(_cancel_tasks)
                raise
            http.result()


def _cancel_tasks() -> None:
    """No pass will run again, so no request may wait for one."""
    for task in asyncio.all_tasks():
        task.cancel()


def _allow_connections(count: int) -> None:
    """Each is an open file, and macOS starts a program with a limit of 256."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # The system allows no more.
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, count, _MOST_FILES)), hard))


def _without_path(pretrained: Pretrained) -> Pretrained:
    """Clients see the model's name, in answers and in errors."""
    is_local = is_folder(pretrained.name)
    return dataclasses.replace(pretrained, name=pretrained.folder.resolve().name) if is_local else pretrained


@contextlib.contextmanager
def _stopping_on_signals(stop: Callable[[], None]) -> Iterator[None]:
    """The first signal calls ``stop``. The next does what it did before, which ends the program at once."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, handler)

    def on_signal(*_: object) -> None:
        restore()
        stop()

    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    for number in before:
        signal.signal(number, on_signal)
    try:
        yield
    finally:
        restore()
