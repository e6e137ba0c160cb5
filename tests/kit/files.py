"""This module damages a checkpoint's files, and reads them without our own reader."""

from safetensors.numpy import load_file


def flip_bit(path, position, bit=0):
    data = bytearray(path.read_bytes())
    data[position] ^= 1 << bit
    path.write_bytes(data)


def saved_tensors(checkpoint):
    """Read all tensors with the safetensors library. None may be there twice, but for each node's weights."""
    files = [*checkpoint.glob("model-*"), *checkpoint.glob("optimizer-*")]
    pairs = [pair for file in files for pair in load_file(file).items()]
    spare = list(checkpoint.glob("model-*"))[1:] if list(checkpoint.glob("manifest-*")) else []
    assert len(pairs) == len(dict(pairs)) + sum(len(load_file(file)) for file in spare)
    return dict(pairs)
