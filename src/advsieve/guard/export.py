"""A guard as an ONNX model."""

import json
import logging
import warnings
from dataclasses import asdict

import numpy as np
import torch
from torch import Tensor

from advsieve.errors import InputError
from advsieve.guard.core import Guard
from advsieve.guard.verdict import Flags
from advsieve.nets.behaviour import probe_images
from advsieve.ops.gaussian import blurred

_OPSET, _TOLERANCE = 20, 0.02


def to_onnx(guard: Guard) -> bytes:
    """From `images`, any number of the classifier's float inputs, to `label`, `score` and `flagged`.

    It is refused unless ONNX Runtime then gives the guard's own scores.
    """
    import onnx  # slow to import
    import onnxruntime

    if guard.image_shape is None:
        raise InputError("This guard does not know its image size. Fit it with Guard.fit, or give it one.")
    guard.check_traceable()
    probes = probe_images(guard.image_shape)
    probes = (torch.cat([probes, blurred(probes[1:], 1.5)]) * 255).round() / 255
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        try:
            program = torch.onnx.export(
                guard,
                (probes[:2],),
                input_names=["images"],
                output_names=Flags._fields,
                dynamic_shapes=({0: torch.export.Dim.DYNAMIC},),
                opset_version=_OPSET,
                # Its optimiser breaks a clip of a clip, and ONNX Runtime has its own.
                optimize=False,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).strip().splitlines()[0]
            raise InputError(
                f"torch.onnx cannot follow this guard's networks: {cause.rstrip('.')}. Export your "
                "classifier alone first, to find the step."
            ) from error
    assert program is not None
    about = {
        "preprocessing": guard.preprocessing and asdict(guard.preprocessing),
        "threshold": guard.threshold,
        "class_names": guard.provenance.class_names,
    }
    onnx.helper.set_model_props(
        model := program.model_proto, {key: json.dumps(each) for key, each in about.items()}
    )
    session = onnxruntime.InferenceSession(
        content := model.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    _check_same(guard(probes).score, session.run(["score"], {"images": probes.numpy()})[0])
    return content


def _check_same(ours: Tensor, exported: np.ndarray) -> None:
    if not np.allclose(exported, ours.numpy(), _TOLERANCE, _TOLERANCE, equal_nan=True):
        raise InputError(
            "The exported model gives other scores than the guard, so it was not written. Look for "
            "randomness, or a branch on the pixels, in your classifier."
        )
