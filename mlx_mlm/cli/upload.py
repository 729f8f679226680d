"""``mlx-mlm upload``."""

from typing import Any

import click

import mlx_mlm
from mlx_mlm.cli.options import echo, json_option, print_json, settings_options
from mlx_mlm.common.units import counted, format_size
from mlx_mlm.data.files import listing, printable
from mlx_mlm.uploading.settings import UploadSettings


@click.command("upload")
@click.argument("model")
@click.argument("repo")
@settings_options(UploadSettings)
@json_option
def upload(model: str, repo: str, as_json: bool, **options: Any) -> None:
    """Upload a model to the Hugging Face Hub, as a private repository.

    MODEL is a folder, and REPO is OWNER/NAME. Checkpoints, reports, logs and local paths stay on this machine.
    """
    result = mlx_mlm.upload(model, repo, **options)
    if as_json:
        print_json(result)
        return
    for name in result.files:
        echo(printable(name))
    if result.left_out:
        echo(f"Left out: {listing([printable(name) for name in result.left_out], limit=20)}.")
    files = f"{counted(len(result.files), 'file')} ({format_size(result.bytes)})"
    access = "private" if result.private else "public"
    if result.url:
        echo(f"Uploaded {files} to {result.url}, which is {access}.")
    else:
        echo(f"Would upload {files} to {repo}, as a {access} model. Nothing was sent.")
