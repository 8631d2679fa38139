"""The arguments of single operations, made by hand."""

from llama_wizard.footprint import state_arrays
from llama_wizard.providers.reference.model.operations import Attention
from llama_wizard.providers.reference.model.rope import rotary_tables


def state_for(backend, mixer, format="fp32", entries=12):
    return {each.name: backend.allocate((entries, *each.shape), each.format) for each in state_arrays(mixer, format)}


def attention_for(backend, spec, format, vectors=(), length=128):
    """`vectors` are torch tensors on the CPU, by their fields' names."""
    cos, sin = map(backend.upload, rotary_tables(spec.rope, length))
    vectors = {name: backend.upload(vector.numpy()) for name, vector in dict(vectors).items()}
    return Attention(spec=spec, format=format, cos=cos, sin=sin, **state_for(backend, spec, format), **vectors)
