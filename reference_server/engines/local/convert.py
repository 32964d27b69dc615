"""Converts safetensors checkpoints of Whisper and T5 to CTranslate2 models, without torch."""

import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
from ctranslate2.specs import TransformerSpec, WhisperSpec
from numpy.typing import NDArray
from safetensors.numpy import load_file
from tokenizers import Tokenizer

CHECKPOINT_FILES = ("config.json", "generation_config.json", "tokenizer.json", "model.safetensors")


class _Weights:
    """The tensors whose names begin with one prefix."""

    def __init__(self, tensors: dict[str, NDArray[Any]], prefix: str = "") -> None:
        self._tensors = tensors
        self._prefix = prefix

    def __truediv__(self, name: str) -> _Weights:
        return _Weights(self._tensors, f"{self._prefix}{name}.")

    @property
    def weight(self) -> NDArray[Any]:
        return self._tensors[self._prefix + "weight"]

    @property
    def bias(self) -> NDArray[Any] | None:
        return self._tensors.get(self._prefix + "bias")


def convert_checkpoint(kind: str, source: Path, target: Path) -> None:
    """`kind` is "whisper" or "t5". Precision is preserved; quantisation happens on load."""
    config = json.loads((source / "config.json").read_bytes())
    if config.get("model_type") != kind:
        raise ValueError(f"model_type is {config.get('model_type')!r}, not {kind!r}")
    weights = _Weights(load_file(source / "model.safetensors"))
    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    names = {index: token for token, index in tokenizer.get_vocab().items()}
    tokens = [names.get(i, f"<|unused{i}|>") for i in range(config["vocab_size"])]
    if kind == "whisper":
        generation = json.loads((source / "generation_config.json").read_bytes())
        spec = _build_whisper_spec(config, generation, weights / "model", tokens)
    else:
        spec = _build_t5_spec(config, weights, tokens)
    spec.validate()
    spec.optimize()
    spec.save(str(target))
    shutil.copyfile(source / "tokenizer.json", target / "tokenizer.json")


def _set_linear(spec: Any, *projections: _Weights) -> None:
    """CTranslate2 stacks projections that share an input into one matrix."""
    spec.weight = np.concatenate([projection.weight for projection in projections])
    if any(projection.bias is not None for projection in projections):
        spec.bias = np.concatenate(
            [np.zeros_like(p.weight[:, 0]) if p.bias is None else p.bias for p in projections]
        )


def _set_norm(spec: Any, weights: _Weights) -> None:
    spec.gamma = weights.weight
    if weights.bias is not None:
        spec.beta = weights.bias


def _set_attention(spec: Any, weights: _Weights, names: str, norm: _Weights) -> None:
    query, key, value, output = (weights / name for name in names.split())
    is_cross_attention = len(spec.linear) == 3
    groups = [[query], [key, value]] if is_cross_attention else [[query, key, value]]
    for linear, group in zip(spec.linear, [*groups, [output]], strict=True):
        _set_linear(linear, *group)
    _set_norm(spec.layer_norm, norm)


def _build_whisper_spec(
    config: dict[str, Any], generation: dict[str, Any], model: _Weights, tokens: list[str]
) -> Any:
    spec = WhisperSpec(
        config["encoder_layers"],
        config["encoder_attention_heads"],
        config["decoder_layers"],
        config["decoder_attention_heads"],
    )
    names = "q_proj k_proj v_proj out_proj"
    for stack, weights in ((spec.encoder, model / "encoder"), (spec.decoder, model / "decoder")):
        stack.position_encodings.encodings = (weights / "embed_positions").weight
        _set_norm(stack.layer_norm, weights / "layer_norm")
        for index, layer in enumerate(stack.layer):
            block = weights / f"layers.{index}"
            _set_attention(
                layer.self_attention, block / "self_attn", names, block / "self_attn_layer_norm"
            )
            if stack is spec.decoder:
                cross_norm = block / "encoder_attn_layer_norm"
                _set_attention(layer.attention, block / "encoder_attn", names, cross_norm)
            _set_linear(layer.ffn.linear_0, block / "fc1")
            _set_linear(layer.ffn.linear_1, block / "fc2")
            _set_norm(layer.ffn.layer_norm, block / "final_layer_norm")
    _set_linear(spec.encoder.conv1, model / "encoder.conv1")
    _set_linear(spec.encoder.conv2, model / "encoder.conv2")
    spec.decoder.embeddings.weight = (model / "decoder.embed_tokens").weight
    _set_linear(spec.decoder.projection, model / "decoder.embed_tokens")
    spec.register_vocabulary(tokens)
    spec.config.suppress_ids = generation["suppress_tokens"]
    spec.config.suppress_ids_begin = generation["begin_suppress_tokens"]
    spec.config.lang_ids = sorted(generation.get("lang_to_id", {}).values())
    spec.config.alignment_heads = generation["alignment_heads"]
    return spec


def _build_t5_spec(config: dict[str, Any], model: _Weights, tokens: list[str]) -> Any:
    if config.get("feed_forward_proj", "relu") != "relu":
        raise ValueError("only the original T5 is supported, as in google-t5/t5-small")
    spec = TransformerSpec.from_config(
        (config["num_layers"], config.get("num_decoder_layers", config["num_layers"])),
        config["num_heads"],
        relative_attention_bias=True,
        rms_norm=True,
    )
    for stack, weights in ((spec.encoder, model / "encoder"), (spec.decoder, model / "decoder")):
        stack.scale_embeddings = False
        _set_norm(stack.layer_norm, weights / "final_layer_norm")
        # All layers share the position bias of layer 0.
        bias = (weights / "block.0.layer.0.SelfAttention.relative_attention_bias").weight
        for index, layer in enumerate(stack.layer):
            first, second, third = (weights / f"block.{index}.layer.{i}" for i in range(3))
            attention = layer.self_attention
            _set_attention(attention, first / "SelfAttention", "q k v o", first / "layer_norm")
            attention.queries_scale = 1.0
            attention.relative_attention_bias = bias
            attention.relative_attention_max_distance = np.int32(
                config.get("relative_attention_max_distance", 128)
            )
            last = second
            if stack is spec.decoder:
                cross = layer.attention
                _set_attention(cross, second / "EncDecAttention", "q k v o", second / "layer_norm")
                cross.queries_scale = 1.0
                last = third
            _set_linear(layer.ffn.linear_0, last / "DenseReluDense.wi")
            _set_linear(layer.ffn.linear_1, last / "DenseReluDense.wo")
            _set_norm(layer.ffn.layer_norm, last / "layer_norm")
    spec.encoder.embeddings[0].weight = spec.decoder.embeddings.weight = (model / "shared").weight
    _set_linear(spec.decoder.projection, model / "shared")
    spec.decoder.scale_outputs = config["d_model"] ** -0.5
    spec.register_source_vocabulary(tokens)
    spec.register_target_vocabulary(tokens)
    spec.config.bos_token = spec.config.decoder_start_token = tokens[config["pad_token_id"]]
    spec.config.eos_token = tokens[config["eos_token_id"]]
    return spec
