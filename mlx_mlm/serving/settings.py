"""The settings of ``serve``. ``--help`` imports this file: keep it light."""

import os
import re
from dataclasses import dataclass
from typing import TypeVar

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.settings import Settings, declarations, redeclared, setting
from mlx_mlm.inference.settings import DEFAULT_EMBEDDER, EmbedSettings, PoolingOptions, PrecisionSettings, model_setting
from mlx_mlm.pretrained.model_names import LocationSettings

S = TypeVar("S", bound=Settings)

KEY_VARIABLE = "MLX_MLM_API_KEY"


def _origin(text: str) -> str:
    if not re.fullmatch(r"[a-z][a-z0-9+.-]*://[\w.:\[\]-]+/?", text, re.ASCII | re.IGNORECASE):
        raise ValueError("it must be a scheme and a host, such as http://localhost:3000")
    return text.removesuffix("/").lower()


@dataclass(frozen=True, kw_only=True)
class AccessOptions(Settings):
    group = "Access"

    host: str = setting(
        "127.0.0.1", "The address to listen on. One that other machines reach needs --api-key.", metavar="ADDRESS"
    )
    port: int = setting(8080, "The port to listen on. 0 takes any free one.", minimum=0, maximum=65535)
    api_key: str | None = setting(
        None, f"Clients must send this bearer token. Default: ${KEY_VARIABLE}, which `ps` does not show.", metavar="KEY"
    )
    allow_no_key: bool = setting(False, "Answer anyone who can reach --host, with no key.")
    allow_origin: tuple[str, ...] = setting(
        (), "Let web pages of this origin call the server. Repeat it for more.", parse=_origin, metavar="URL"
    )

    def key(self) -> str | None:
        key = os.environ.get(KEY_VARIABLE) if self.api_key is None else self.api_key
        if key is not None and not re.fullmatch("[!-~]+", key):
            name = KEY_VARIABLE if self.api_key is None else "--api-key"
            raise MlxMlmError(f"{name} must be one or more ASCII letters, digits or marks, with no spaces.")
        return key


@dataclass(frozen=True, kw_only=True)
class LimitOptions(Settings):
    group = "Limits"

    max_body_bytes: int = setting(2_000_000, "A larger request gets HTTP 413.", aliases=("payload_limit",), minimum=1)
    max_texts: int = setting(
        2048, "A request with more texts gets HTTP 413.", aliases=("max_client_batch_size",), minimum=1
    )
    max_requests: int = setting(
        512,
        "While this many requests wait or run, the next gets HTTP 429.",
        aliases=("max_concurrent_requests",),
        minimum=1,
    )
    auto_truncate: bool = setting(False, "Cut a text that is too long for the model, in place of answering HTTP 413.")


@dataclass(frozen=True, kw_only=True)
class ServeSettings(LocationSettings, PoolingOptions, PrecisionSettings, LimitOptions, AccessOptions):
    main = ("model", "host", "port", "api_key")

    model: str = model_setting(DEFAULT_EMBEDDER)
    normalize: bool | None = redeclared(
        PoolingOptions, "normalize", "Scale vectors to length 1, where a request does not say. Default: on."
    )
    truncate_dim: int | None = redeclared(PoolingOptions, "truncate_dim", "Keep this many numbers of each vector.")
    prompt_name: str | None = redeclared(
        EmbedSettings, "prompt_name", "The model's prompt for requests that name none, such as query.", group="Task"
    )
    max_seq_length: int | None = redeclared(
        EmbedSettings, "max_seq_length", "The most tokens of a text. Default: the model's own length.", group="Limits"
    )

    def embedding_flags(self) -> list[str]:
        """Those that were given, and that mean nothing to a model that gives no vectors."""
        declared, names = declarations(type(self)), (*declarations(PoolingOptions), "prompt_name")
        return [declared[name].flag for name in names if getattr(self, name) != declared[name].default]

    def of(self, kind: type[S]) -> S:
        """The settings of an inference command, with the values of the flags that ``serve`` shares with it."""
        return kind(**{name: getattr(self, name) for name in declarations(kind).keys() & declarations(type(self))})
