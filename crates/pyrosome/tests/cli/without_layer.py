"""without_layer.py FROM TO LAYER: copies a GGUF file without one layer's tensors."""

import sys

import gguf

source, target, layer = sys.argv[1:]
reader = gguf.GGUFReader(source)
writer = gguf.GGUFWriter(target, reader.fields["general.architecture"].contents())
for name, field in reader.fields.items():
    if name != "general.architecture" and not name.startswith("GGUF."):
        writer.add_key_value(name, field.contents(), field.types[0], field.types[-1] if field.types[1:] else None)
for tensor in reader.tensors:
    if not tensor.name.startswith(f"blk.{layer}."):
        writer.add_tensor(tensor.name, tensor.data)
writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
writer.close()
