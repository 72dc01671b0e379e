"""Having a library's model take images of other sizes than its own, by the library's own settings."""

import inspect
from functools import partial
from typing import Any

import numpy as np
from torch import nn

from pipeline.conversion.checkpoint.module.network import Network
from pipeline.conversion.checkpoint.module.user_errors import located
from pipeline.core.errors import ModelError
from pipeline.core.made_up import made_up_inputs
from pipeline.core.signature import SIDES, Signature

_TIMM_SETTINGS = {"dynamic_img_size": True, "dynamic_img_pad": True, "strict_img_size": False}
_TRANSFORMERS_SETTING = "interpolate_pos_encoding"
_ONE_SIZE = "Remove `height` and `width` from its `dims`"


def takes_other_sizes(signature: Signature, own: Any) -> bool:
    """`own` is a configuration's image size: one number or two."""
    shape = signature.inputs[0].shape
    return len(shape) == 4 and own is not None and list(shape[2:]) != np.resize(own, 2).tolist()


def timm_settings(model: nn.Module, own: list[int]) -> dict[str, bool]:
    """Those that its class has. None of them changes what it computes at its own size."""
    makers = (vars(cls)["__init__"] for cls in type(model).__mro__ if "__init__" in vars(cls))
    known = {name for maker in makers for name in inspect.signature(maker).parameters}
    settings = {name: value for name, value in _TIMM_SETTINGS.items() if name in known}
    patch = getattr(getattr(model, "patch_embed", None), "patch_size", 1)
    if settings and np.remainder(own, patch).any():
        raise ModelError(
            f"{type(model).__name__} drops the edge of its {own[0]} x {own[1]} images that fills no patch. "
            "Set to take other sizes, timm would pad that edge, and give other answers",
            f"{_ONE_SIZE}, and `preprocess.image_size`.",
        )
    return settings


def pad_to_patches(model: nn.Module) -> nn.Module:
    """Some classes, such as Swin, do not hand this setting on to the layer that has it."""
    from timm.layers import PatchEmbed

    for layer in model.modules():
        if isinstance(layer, PatchEmbed):
            layer.dynamic_img_pad = True
    return model


def interpolate_positions(model: Any, signature: Signature) -> None:
    """In every part of a transformers model that has the setting, since a tower or a submodule runs alone."""
    config = getattr(model.config, "vision_config", model.config)
    if not takes_other_sizes(signature, getattr(config, "image_size", None)):
        return

    def switch_on(position: int, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if position < len(args):
            return (*args[:position], True, *args[position + 1 :]), kwargs
        return args, {**kwargs, _TRANSFORMERS_SETTING: True}

    for part in model.modules():
        if _TRANSFORMERS_SETTING in (names := list(inspect.signature(part.forward).parameters)):
            hook = partial(switch_on, names.index(_TRANSFORMERS_SETTING))
            part.register_forward_pre_hook(hook, with_kwargs=True)


def require_range(network: Network, signature: Signature) -> None:
    """Tries the smallest image, and an odd one: data may have any size between the corners."""
    profile = signature.profiles[0]
    sides = [side for side in SIDES if side in profile]
    for step in (0, 1) if sides else ():
        sizes = signature.sizes("min") | {s: min(profile[s].min + step, profile[s].max) for s in sides}
        try:
            network.run(made_up_inputs(signature, sizes))
        except ModelError as error:
            if error.__cause__ is None:
                raise
            shown = " and ".join(f"{side} {sizes[side]}" for side in sides)
            raise ModelError(
                f"{type(network.model).__name__} cannot take an image of {shown}: {located(error.__cause__)}",
                f"{_ONE_SIZE} to keep its own size. If it only needs more pixels, raise `min`.",
            ) from error
