"""What the tests of checkpoints share."""

import json
import struct

import torch

import fluidic_expert_fabric as fef
from fluidic_expert_fabric import fabric_of
from fluidic_expert_fabric._experts import expanded, split_parameters
from tiny_models import tiny_model


def sharded(family="mixtral", **changes):
    return fef.shard(tiny_model(family, **changes), step_timeout=60)


def values_of(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def share_of(model, parameter, whole):
    """The part of `whole` that this rank holds, if it has the layout of `parameter`."""
    if not (split := split_parameters(model).get(parameter)):
        return whole
    by_expert = split.by_expert(whole)[fabric_of(model).local_experts]
    return by_expert.movedim(0, split.axis + 1).flatten(split.axis, split.axis + 2)


def assert_holds_its_share(model, whole):
    ours = model.state_dict(keep_vars=True)
    expected = {name: share_of(model, ours[name], tensor) for name, tensor in whole.state_dict().items()}
    # A packed weight counts with the values that it stands for.
    assert_identical({name: expanded(tensor.detach()) for name, tensor in ours.items()}, expected)


def truncate(path, size=-1):
    with open(path, "r+b") as file:
        file.truncate(size if size >= 0 else file.seek(size, 2))


def edit_metadata(path, **changes):
    data = path.read_bytes()
    (length,) = struct.unpack_from("<Q", data)
    header = json.loads(data[8 : 8 + length])
    header["__metadata__"] |= changes
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data[8 + length :])


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def change_one_value(path, part):
    """In the file itself, as damage does: the last value of the first tensor whose name has `part`."""
    data = bytearray(path.read_bytes())
    (length,) = struct.unpack_from("<Q", data)
    header = json.loads(data[8 : 8 + length])
    data[8 + length + header[min(name for name in header if part in name)]["data_offsets"][1] - 2] ^= 1
    path.write_bytes(data)
