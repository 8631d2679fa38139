"""Rewrites a plain checkpoint in other programs' formats, packed here by other means than the readers use."""

import base64
import json
import shutil

import numpy as np
import torch
from safetensors.torch import load_file

from support.models import edit_json, edit_tensors

E4M3 = torch.float8_e4m3fn
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def export(source, target, pack, config, extras=()):
    """`pack(module, weight)` gives a module's tensors and the weight that they stand for, or None to leave it.

    Returns a folder of those weights in float32, for transformers to load.
    """
    torch.manual_seed(0)
    reference = shutil.copytree(source, target.with_name(f"{target.name}-reference"))
    shutil.copytree(source, target)
    changes, values = dict(extras), {}
    for name, weight in load_file(source / "model.safetensors").items():
        module, is_layer = name.removesuffix(".weight"), ".layers." in name or ".h." in name
        if weight.dim() == 2 and is_layer and (packed := pack(module, weight.float())):
            changes |= {name: None} | {f"{module}.{key}": tensor for key, tensor in packed[0].items()}
            values[name] = packed[1]
    edit_tensors(target, changes)
    edit_tensors(reference, values)
    edit_json(target / "config.json", quantization_config=config)
    return reference


def _by_tile(grid, tile, shape):
    return grid.repeat_interleave(tile[0], 0).repeat_interleave(tile[1], 1)[: shape[0], : shape[1]]


def _peaks(weight, tile):
    return torch.tensor([[part.abs().max() for part in rows.split(tile[1], 1)] for rows in weight.split(tile[0])])


def fp8(tile, name="weight_scale", shape=lambda grid: grid, dtype=E4M3, powers_of_two=False, **others):
    """`tile` is the rows and columns that share a scale, with 0 for all."""

    def pack(module, weight):
        sides = [side or size for side, size in zip(tile, weight.shape, strict=True)]
        grid = _peaks(weight, sides) / torch.finfo(dtype).max
        grid = 2 ** grid.log2().ceil() if powers_of_two else grid
        scales = _by_tile(grid, sides, weight.shape)
        codes = (weight / scales).clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)
        return {"weight": codes, name: shape(grid), **others}, codes.float() * scales

    return pack


def words(fields, bits):
    """Unsigned fields along the last axis, low bits first. Negative ones borrow from their neighbours."""
    per_word = 32 // bits
    padded = np.pad(fields.numpy().astype(np.int64), ((0, 0), (0, -fields.shape[1] % per_word)))
    total = (padded.reshape(len(padded), -1, per_word) * 2 ** (bits * np.arange(per_word))).sum(2)
    return torch.from_numpy(total.astype(np.uint32).view(np.int32))


def _integers(weight, bits, group, symmetric, shuffled):
    rows, columns = weight.shape
    group, middle = group if group > 0 else columns, 2 ** (bits - 1)
    groups = torch.arange(columns) // group
    groups = groups[torch.randperm(columns)] if shuffled else groups
    count = int(groups.max()) + 1
    scales = torch.stack([weight[:, groups == each].abs().amax(1) for each in range(count)], 1).div(middle).half()
    zeros = torch.full((rows, count), middle) if symmetric else torch.randint(middle - 2, middle + 2, (rows, count))
    if not symmetric:
        zeros[0, 0], zeros[1, 0] = 0, 2 * middle - 1
    codes = ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, 2 * middle - 1).long()
    return codes, zeros, scales, groups, (codes - zeros[:, groups]) * scales[:, groups].float()


def gptq(bits=4, group=32, symmetric=False, desc_act=False, less=1):
    def pack(module, weight):
        codes, zeros, scales, groups, values = _integers(weight, bits, group, symmetric, desc_act)
        packed = {"qweight": words(codes, bits).t(), "qzeros": words(zeros.t() - less, bits)}
        return packed | {"scales": scales.t(), "g_idx": groups.int()}, values

    return pack


def awq(group=32):
    def interleaved(fields):
        padded = torch.nn.functional.pad(fields, (0, -fields.shape[1] % 8))
        return words(padded.reshape(len(padded), -1, 8)[:, :, AWQ_ORDER].flatten(1), 4)

    def pack(module, weight):
        codes, zeros, scales, _, values = _integers(weight, 4, group, False, False)
        return {"qweight": interleaved(codes.t()), "qzeros": interleaved(zeros.t()), "scales": scales.t()}, values

    return pack


def packed(bits=4, group=32, symmetric=True, actorder=False):
    """compressed-tensors' words, by that library's own packer."""
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

    def pack(module, weight):
        codes, zeros, scales, groups, values = _integers(weight, bits, group, symmetric, actorder)
        codes, zeros = ((each - 2 ** (bits - 1)).to(torch.int8) for each in (codes, zeros))
        tensors = {"weight_packed": pack_to_int32(codes, bits), "weight_shape": torch.tensor(weight.shape)}
        tensors |= {} if symmetric else {"weight_zero_point": pack_to_int32(zeros, bits, packed_dim=0)}
        return tensors | {"weight_scale": scales} | ({"weight_g_idx": groups.int()} if actorder else {}), values

    return pack


def int8(symmetric=True, uncompressed=False):
    def pack(module, weight):
        codes, zeros, scales, _, values = _integers(weight, 8, -1, symmetric, False)
        tensors = {"weight": values + 0.3 * scales if uncompressed else (codes - 128).to(torch.int8)}
        tensors |= {} if symmetric else {"weight_zero_point": (zeros - 128).to(torch.int8)}
        return tensors | {"weight_scale": scales, "input_scale": torch.tensor([0.1])}, values

    return pack


def _e2m1(weight, group, scales_for):
    """Packed by compressed-tensors. Returns the bytes, the scales and the weight that they stand for."""
    from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8

    groups = weight.unflatten(1, (-1, group))
    scales = scales_for(groups.abs().amax(2, keepdim=True) / 6)
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    codes = sizes[((groups / scales).abs()[..., None] - sizes).abs().argmin(-1)] * groups.sign()
    return pack_fp4_to_uint8(codes.flatten(1)), scales[..., 0], (codes * scales).flatten(1)


def nvfp4(modelopt=False):
    def pack(module, weight):
        factor = weight.abs().max() / 6 / 448
        codes, scales, values = _e2m1(weight, 16, lambda ideal: (ideal / factor).to(E4M3).float() * factor)
        if modelopt:
            tensors = {"weight": codes, "weight_scale_2": factor, "input_scale": torch.tensor(0.01)}
        else:
            tensors = {"weight_packed": codes, "weight_global_scale": 1 / factor[None]}
            tensors["input_global_scale"] = torch.tensor([100.0])
        return tensors | {"weight_scale": (scales / factor).to(E4M3)}, values

    return pack


def mxfp4(module, weight):
    codes, scales, values = _e2m1(weight, 32, lambda ideal: 2 ** ideal.log2().ceil())
    return {"weight_packed": codes, "weight_scale": (scales.log2() + 127).to(torch.uint8)}, values


def export_stacks(source, target, store, config, by_column=False):
    """As `export`, for experts that `source` holds fused.

    `store(name, stack)` is given [expert, output, input], and returns whole names with the stack that they stand for.
    """
    torch.manual_seed(0)
    reference = shutil.copytree(source, target.with_name(f"{target.name}-reference"))
    shutil.copytree(source, target)
    changes, values = {}, {}
    for name, stack in load_file(source / "model.safetensors").items():
        if stack.dim() == 3 and "conv" not in name:
            tensors, exact = store(name.removesuffix(".weight"), (stack.mT if by_column else stack).float())
            changes |= {name: None} | tensors
            values[name] = exact.mT if by_column else exact
    edit_tensors(target, changes)
    edit_tensors(reference, values)
    edit_json(target / "config.json", quantization_config=config)
    return reference


def compressed_tensors(*groups, **settings):
    config_groups = {f"group_{index}": {"targets": ["Linear"], "weights": each} for index, each in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "config_groups": config_groups, **settings}


_META_NAMES = {
    "model.embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "model.": "",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{letter}_proj": f"attention.w{letter}" for letter in "qkvo"},
    **{f"mlp.{part}_proj": f"feed_forward.w{number}" for number, part in enumerate(("gate", "down", "up"), 1)},
}


def save_ranks(file, tokens):
    file.write_bytes(b"".join(base64.b64encode(token) + b" %d\n" % rank for rank, token in enumerate(tokens)))


def save_meta_layout(source, target, shards, embedding_axis=0, **params):
    config, tensors = json.loads((source / "config.json").read_text()), load_file(source / "model.safetensors")
    tensors.setdefault("lm_head.weight", tensors["model.embed_tokens.weight"])
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    head_dim, ranks = config["hidden_size"] // heads, [{"rope.freqs": torch.ones(4)} for _ in range(shards)]
    for name, tensor in tensors.items():
        for theirs, metas in _META_NAMES.items():
            name = name.replace(theirs, metas)
        if ".wq." in name or ".wk." in name:
            tensor = tensor.view(-1, 2, head_dim // 2, tensor.shape[1]).transpose(1, 2).reshape(tensor.shape)
        if (".wk." in name or ".wv." in name) and shards > kv_heads:
            tensor = tensor.view(kv_heads, head_dim, -1).repeat_interleave(shards // kv_heads, 0).flatten(0, 1)
        axis = embedding_axis if name.startswith("tok_") else int(".wo." in name or ".w2." in name)
        parts = [tensor] * shards if tensor.dim() == 1 else tensor.tensor_split(shards, axis)
        for rank, part in zip(ranks, parts, strict=True):
            rank[name] = part.clone()
    target.mkdir(parents=True, exist_ok=True)
    for number, rank in enumerate(ranks):
        torch.save(rank, target / f"consolidated.{number:02}.pth")
    written = {
        "dim": config["hidden_size"],
        "n_layers": config["num_hidden_layers"],
        "n_heads": heads,
        "n_kv_heads": kv_heads,
        "vocab_size": config["vocab_size"],
        "multiple_of": 256,
        "norm_eps": config["rms_norm_eps"],
        "rope_theta": config.get("rope_parameters", config)["rope_theta"],
    }
    (target / "params.json").write_text(json.dumps(written | params))
    save_ranks(target / "tokenizer.model", [bytes([byte]) for byte in range(256)])
    return target


def save_pickles(source, target, shards=1, **options):
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = load_file(source / "model.safetensors")
    files = [f"pytorch_model-{number + 1:05}-of-{shards:05}.bin" for number in range(shards)]
    places = {name: files[index % shards] if shards > 1 else "pytorch_model.bin" for index, name in enumerate(tensors)}
    for file in set(places.values()):
        torch.save({name: tensors[name].clone() for name in tensors if places[name] == file}, target / file, **options)
    if shards > 1:
        (target / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    return target
