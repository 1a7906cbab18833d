"""Files from `torch.save`, through PyTorch's restricted loader."""

import argparse
import pickle
import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from eaic_jax.core.errors import EAICError, reading
from eaic_jax.tensors.formats.contents import Contents, Key, nested_items
from eaic_jax.tensors.screening import OPTIMIZER
from eaic_jax.tensors.stored import named_dtype

_SAFE_FROM = "2.10"


def _torch(path: Path) -> Any:
    try:
        import torch
    except ImportError:
        raise EAICError(f"{path} is a PyTorch file. To read it, run: pip install 'torch>={_SAFE_FROM}'") from None
    if torch.__version__ < _SAFE_FROM:  # This type of string compares as a version.
        raise EAICError(
            f"PyTorch {torch.__version__} can be made to run code from a file. Upgrade it to {_SAFE_FROM} or later."
        )
    return torch


def _harmless() -> list[Any]:
    """Plain records that training scripts often save beside the weights, such as arguments and a best loss."""
    numbers = [type(np.dtype(code)) for code in "?ilqILefd"]
    return [argparse.Namespace, np.float64().__reduce__()[0], np.dtype, *numbers]


def _load(torch: Any, path: Path, zipped: bool) -> Any:
    with warnings.catch_warnings(action="ignore"), torch.serialization.safe_globals(_harmless()):
        try:
            with torch.sparse.check_sparse_tensor_invariants():
                if zipped and path.suffix != ".safetensors":  # PyTorch would believe that name.
                    return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
                with path.open("rb") as file:
                    return torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            culprit = re.search(r"GLOBAL (\S+)", str(error))
            raise EAICError(
                f"{path} is a pickle of more than tensors{f' ({culprit[1]})' if culprit else ''}. It could run code, "
                "so it is not read. Save model.state_dict() instead."
            ) from None


def _as_array(torch: Any, key: Key, tensor: Any) -> np.ndarray:
    if tensor.is_quantized:
        raise EAICError(f"{'.'.join(key)!r} is quantized ({tensor.dtype}). Give the weights from before quantization.")
    if tensor.is_meta:
        raise EAICError(f"{'.'.join(key)!r} was saved from the meta device, so the file has none of its values.")
    tensor = tensor.detach().to_dense().resolve_conj().resolve_neg()
    if not tensor.is_floating_point() or tensor.itemsize > 2:
        return tensor.numpy()
    bits = tensor.view(torch.uint8 if tensor.itemsize == 1 else torch.int16)
    return bits.numpy().view(named_dtype(str(tensor.dtype).removeprefix("torch.")))


def read_torch(path: Path, zipped: bool) -> Contents:
    torch, contents = _torch(path), Contents()
    with reading(path, "a PyTorch file"):
        saved = _load(torch, path, zipped)
        optimizers = {key[: key.index("param_groups")] for key, _ in nested_items(saved) if "param_groups" in key}
        for key, tensor in nested_items(saved):
            if isinstance(tensor, torch.Tensor):
                array = contents.tensors[key] = _as_array(torch, key, tensor)
                layout = sorted(pair for pair in zip(array.strides, array.shape, strict=True) if pair[1] > 1)
                contents.storages[key] = (array.ctypes.data, array.dtype, *layout)
                if isinstance(tensor, torch.nn.Parameter):
                    contents.declared.add(key)
                if any(key[: len(owner) + 1] == (*owner, "state") for owner in optimizers):
                    contents.reasons[key] = OPTIMIZER
    return contents
