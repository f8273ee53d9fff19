"""Writes GGUF files with the `gguf` package."""

import gguf


def write_gguf(path, tensors, prepare=lambda writer: None, **options):
    """A tensor is an array, or bytes and the name of their format."""
    writer = gguf.GGUFWriter(path, "test", **options)
    prepare(writer)
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=kind and gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
