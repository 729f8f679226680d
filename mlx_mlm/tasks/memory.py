"""The memory that a run may use, and the refusal of a new model that cannot fit, before it is built."""

import dataclasses

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.units import format_size, parse_size
from mlx_mlm.models.config import EncoderConfig
from mlx_mlm.ops import device
from mlx_mlm.pretrained.families import FAMILIES
from mlx_mlm.pretrained.loading import named_parameters
from mlx_mlm.pretrained.new_models import config_of_layers
from mlx_mlm.tasks.settings import RunSettings

BYTES_PER_PARAMETER = 16  # in float32: the weight, its gradient and the optimizer's two moments


def memory_limit(settings: RunSettings) -> int:
    return parse_size(settings.max_memory) if settings.max_memory else device.usable_memory()


def allowance(settings: RunSettings, limit: int) -> str:
    """The limit, as words for a message."""
    return f"--max-memory is {settings.max_memory}" if settings.max_memory else f"{format_size(limit)} can be spared"


def check_new_model_fits(config: EncoderConfig, settings: RunSettings) -> None:
    """This counts only the parameters. The memory plan judges the rest, once there is a model and a batch."""
    parameters = parameter_count(config)
    need, limit = BYTES_PER_PARAMETER * parameters, memory_limit(settings)
    if need <= min(limit, device.total_memory()):
        return
    has = allowance(settings, limit)
    advice = "Choose a smaller --from-scratch, or a smaller vocabulary"
    if need > device.total_memory():
        has = f"this machine has {format_size(device.total_memory())}"
    elif settings.max_memory and need < device.usable_memory():
        advice += "; or leave out --max-memory, and add --dry-run to see what the run needs"
    raise MlxMlmError(
        f"Training {settings.origin}, with {parameters:,} parameters or more, needs over {format_size(need)} of "
        f"memory, and {has}. {advice}."
    )


def parameter_count(config: EncoderConfig) -> int:
    """From models of one and two layers, whose arrays are never computed. Even empty layers are slow to make."""

    def count(layers: int, decoder_layers: int = 1) -> int:
        small = config_of_layers(config, range(layers))
        if decoder_depth:
            small = dataclasses.replace(small, num_decoder_layers=decoder_layers)  # type: ignore[call-arg]
        if shared_depth:
            small = dataclasses.replace(small, num_hidden_groups=layers)  # type: ignore[call-arg]
        arrays = named_parameters(FAMILIES[config.model_type].model(small))
        return sum(array.size for array in arrays.values())

    decoder_depth = getattr(config, "num_decoder_layers", 0)
    shared_depth = getattr(config, "num_hidden_groups", 0)
    depth = shared_depth or config.num_hidden_layers
    total = shallow = count(1)
    if depth > 1:
        total += (depth - 1) * (count(2) - shallow)
    if decoder_depth > 1:
        total += (decoder_depth - 1) * (count(1, 2) - shallow)
    return total
