"""The transformer, written once for every architecture and every back end."""

import functools
from collections.abc import Callable

from llama_wizard.providers.reference.model.binding import Layer, Model
from llama_wizard.providers.reference.model.operations import Attention, Convolution, DeltaRule, Ops, Rows
from llama_wizard.providers.reference.model.weights import Fused


def _project(ops: Ops[Rows], x: Rows, fused: Fused, residual: Rows | None = None) -> Rows:
    if len(fused) > 1:
        assert residual is None, "a branch ends in a single module"
        return functools.reduce(ops.join, [ops.linear(x, part) for part in fused])
    (layer,) = fused
    if layer.before:
        x = ops.communicate(x, layer.before)
    if layer.after:
        return ops.communicate(ops.linear(x, layer), layer.after, residual)
    return ops.linear(x, layer, residual)


def _attention(ops: Ops[Rows], layer: Layer, attention: Attention, x: Rows) -> Rows:
    spec, qkv = attention.spec, _project(ops, x, layer.weights.linears["qkv"])
    if not spec.has_gate:
        return ops.attend(qkv, attention)
    gate = ops.columns(qkv, 0, spec.query_width)
    qkv = ops.columns(qkv, spec.query_width, spec.query_width + 2 * spec.kv_width)
    return ops.gate(ops.attend(qkv, attention), gate, "sigmoid")


def _delta_net(ops: Ops[Rows], layer: Layer, convolution: Convolution, rule: DeltaRule, x: Rows) -> Rows:
    spec, linears = rule.spec, layer.weights.linears
    projected, rates = _project(ops, x, linears["mixer_in"]), _project(ops, x, linears["rates"])
    qkv = ops.convolve(ops.columns(projected, 0, spec.channels), convolution)
    recalled = ops.norm(ops.delta_rule(qkv, rates, rule), layer.weights.norms["state_norm"])
    return ops.gate(recalled, ops.columns(projected, spec.channels, spec.value_width), "silu")


def _short_conv(ops: Ops[Rows], layer: Layer, convolution: Convolution, x: Rows) -> Rows:
    projected, width = _project(ops, x, layer.weights.linears["mixer_in"]), convolution.taps.shape[1]
    input_gate, output_gate, inputs = (ops.columns(projected, third * width, width) for third in range(3))
    return ops.gate(ops.convolve(ops.gate(inputs, input_gate, "identity"), convolution), output_gate, "identity")


def _mix(ops: Ops[Rows], layer: Layer, x: Rows) -> Rows:
    """The mixer, up to its output projection."""
    if layer.attention:
        return _attention(ops, layer, layer.attention, x)
    assert layer.convolution is not None
    if layer.delta_rule:
        return _delta_net(ops, layer, layer.convolution, layer.delta_rule, x)
    return _short_conv(ops, layer, layer.convolution, x)


def _mlp(ops: Ops[Rows], layer: Layer, x: Rows, residual: Rows | None) -> Rows:
    spec, linears, norms = layer.spec.mlp, layer.weights.linears, layer.weights.norms
    assert spec is not None
    hidden = ops.activate(_project(ops, x, linears["up"]), spec.activation, spec.gated)
    if spec.result_gate:  # gating before the down projection equals gating after it
        hidden = ops.gate(hidden, _project(ops, x, linears["mlp_gate"]), "sigmoid")
    if "mlp_result" in norms:
        return ops.norm(_project(ops, hidden, linears["down"]), norms["mlp_result"], residual)
    return _project(ops, hidden, linears["down"], residual)


def _experts(ops: Ops[Rows], layer: Layer, x: Rows, normed: Rows, residual: Rows | None) -> Rows:
    def input_for(role: str) -> Rows:
        return ops.norm(x, norms[role]) if role in norms else normed

    def mix(rows: Rows, added: Rows | None) -> Rows:
        if on_host := layer.weights.host_experts:
            return ops.communicate(ops.join(rows, scores), on_host, added)
        assert layer.experts is not None
        return ops.experts(rows, scores, layer.experts, added)

    norms = layer.weights.norms
    scores = _project(ops, input_for("router_input"), layer.weights.linears["router"])
    if "experts_result" in norms:
        return ops.norm(mix(input_for("experts_input"), None), norms["experts_result"], residual)
    return mix(input_for("experts_input"), residual)


def _feed_forward(ops: Ops[Rows], layer: Layer, x: Rows, residual: Rows | None) -> Rows:
    normed = ops.norm(x, layer.weights.norms["feed_forward_input"])
    if layer.spec.experts is None:
        return _mlp(ops, layer, normed, residual)
    if layer.spec.mlp:
        residual = _mlp(ops, layer, normed, residual)
    return _experts(ops, layer, x, normed, residual)


def _add_branch(ops: Ops[Rows], layer: Layer, norm_role: str, x: Rows, branch: Callable[[Rows | None], Rows]) -> Rows:
    """x plus a branch's result. `branch` adds the rows that it is given, which saves a pass where that suffices."""
    norm, factor = layer.weights.norms.get(norm_role), layer.spec.branch_scale
    if factor != 1:
        return ops.scale(ops.norm(branch(None), norm) if norm else branch(None), factor, x)
    return ops.norm(branch(None), norm, x) if norm else branch(x)


def decode_layer(ops: Ops[Rows], layer: Layer, x: Rows, inputs: Rows | None = None, selects: bool = False) -> Rows:
    """`inputs` are those of `layer_inputs`. With `selects`, it gives only the rows whose logits are wanted."""
    spec, linears, norms = layer.spec, layer.weights.linears, layer.weights.norms
    mixed = _mix(ops, layer, ops.norm(x, norms["mixer_input"]))
    if selects:  # the KV cache is written, so only the rows that need logits go on
        x, mixed = ops.select(x), ops.select(mixed)
    middle = _add_branch(ops, layer, "mixer_result", x, functools.partial(_project, ops, mixed, linears["output"]))
    feed_forward = functools.partial(_feed_forward, ops, layer, x if spec.parallel_residual else middle)
    x = _add_branch(ops, layer, "feed_forward_result", middle, feed_forward)
    if spec.inputs:
        assert inputs is not None
        own = ops.columns(inputs, layer.index * spec.inputs.width, spec.inputs.width)
        gate = _project(ops, x, linears["input_gate"])
        gated = ops.gate(ops.select(own) if selects else own, gate, spec.inputs.activation)
        x = ops.norm(_project(ops, gated, linears["input_projection"]), norms["input_result"], x)
    return x if layer.output_scale == 1 else ops.scale(x, layer.output_scale)


def layer_inputs(ops: Ops[Rows], model: Model, embedded: Rows) -> Rows:
    """Every layer's per-layer embedding, side by side: a projection of the token's embedding, plus a table's row."""
    outer, settings = model.weights.outer, model.spec.layers[0].inputs
    assert settings is not None
    projected = ops.scale(_project(ops, embedded, outer.linears["inputs"]), model.spec.hidden_size**-0.5)
    looked_up = ops.embed("layer_embedding", settings.width**0.5)
    return ops.scale(ops.norm(projected, outer.norms["inputs_norm"], looked_up), 2**-0.5)


def decode(ops: Ops[Rows], model: Model, x: Rows | None = None) -> Rows:
    """Runs the model's stage, from `x` or else from the tokens' embeddings, to logits or else to hidden states."""
    spec, stage, outer = model.spec, model.weights.stage, model.weights.outer
    inputs = None
    if x is None or spec.layer_inputs_width:
        embedded = ops.embed("embedding", spec.embedding_scale)
        inputs = layer_inputs(ops, model, embedded) if spec.layer_inputs_width else None
        x = embedded if x is None else x
    for layer in model.layers:
        x = decode_layer(ops, layer, x, inputs, selects=stage.has_head and layer is model.layers[-1])
    if not stage.has_head:
        return x
    logits = _project(ops, ops.norm(x if model.layers else ops.select(x), outer.norms["final"]), outer.linears["head"])
    if spec.logit_scale == 1 and not spec.logit_cap:
        return logits
    return ops.scale(logits, spec.logit_scale, cap=spec.logit_cap)
