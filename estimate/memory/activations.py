"""The activations of one micro batch on one GPU, in bytes. Nothing here is calibrated.

Each term counts the tensors that verl and transformers hold at once: 2 bytes an element in bf16,
4 in fp32. docs/torch.md says how the terms are checked against torch's own count.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from ..metadata.families import Family, family_of
from ..metadata.model_metadata import ModelMetadata

Division = Literal["none", "copy", "in_place"]

_USUAL_EXPERTS = 8  # for each token, where the metadata does not say
_FUSED_CHUNK_TOKENS = 512
_ENTROPY_CHUNK_TOKENS = 2048
# The peak bytes for each logit in an update, by how verl divides the logits by the temperature.
# If it divides a view of them in place, autograd makes two copies.
_UPDATE_LOGIT_BYTES = {"none": 2, "copy": 4, "in_place": 8}


@dataclass(frozen=True)
class PassOptions:
    """The settings of verl that change what a pass allocates."""

    lora: bool = False
    gradient_checkpointing: bool = True
    activation_offload: bool = False
    fused_kernels: bool = False
    liger: bool = False
    entropy_in_loss: bool = False
    entropy_chunking: bool = False
    value_head: bool = False
    compiled_entropy: bool = True  # use_torch_compile
    flash_cross_entropy: bool = True  # flash-attn can be imported
    temperature_division: Division = "copy"
    padded: bool = False  # without remove-padding
    # The responses' share of the tokens, where verl cuts them out of padded logits (before 0.8).
    response_share: float | None = None
    encoder_bytes: float = 0  # what a vision or audio encoder keeps, for each token of the batch
    unused_logits: bool = False  # a value head beside the vocabulary's, whose logits go to fp32


class UpdateActivations(NamedTuple):
    """The bytes at each point where a forward and backward pass can peak, in their order."""

    logits: float  # the loss is worked out, or its gradient
    scaling: float  # the gradient passes through the model's own scaling of the logits, if any
    head: float  # the gradient passes through the output head
    final_norm: float
    between_layers: float  # what the forward pass kept, and the gradient that goes down
    mlp: float  # the top layer has run again, and the gradient enters its MLP
    mlp_inputs: float  # the gradient has reached the MLP's first projections
    freed_by_layers: float  # how much less the bottom layer finds than the top one


class ForwardActivations(NamedTuple):
    """The same for a pass with no gradients, which gives log-probabilities or values."""

    between_layers: float
    mlp: float
    head: float
    logits: float


def update_activations(
    model: ModelMetadata, options: PassOptions, tokens: float
) -> UpdateActivations:
    hidden, layers = model.hidden_size, model.num_hidden_layers
    saved, routed = _saved_by_a_layer(model, options), _routed_width(model)
    if options.gradient_checkpointing:  # each layer keeps its input, and is run again
        each, run_again = 2 * hidden, saved
        kept = each * (min(layers, 3) if options.activation_offload else layers)
    else:  # offload fetches one layer while it works on another
        each, run_again = saved, 0
        kept = each * (min(layers, 2) if options.activation_offload else layers)
    held = kept + options.encoder_bytes
    before_head = held + _saved_by_a_norm(model, options)
    in_layer = held + run_again + 2 * hidden
    mlp_gradients = max((2 if options.liger else 4) * model.token_mlp_width, 6 * routed)
    # Of the MLP, only the gradients of gate and up are left, and those of the routed inputs.
    mlp_left = 4 * model.token_mlp_width + 4 * routed if routed else 2 * model.token_mlp_width
    in_logits, in_head = _head_in_update(model, options, tokens)
    scaling = 6 if model.capped_logits else 4 if _family(model).scaled_logits else 0
    is_scaled = scaling and in_logits
    return UpdateActivations(
        logits=tokens * before_head + in_logits,
        scaling=tokens * (before_head + scaling * model.vocab_size) if is_scaled else 0,
        head=tokens * (before_head + 2 * hidden) + in_head,
        # A norm's backward pass works on several fp32 copies of its input.
        final_norm=tokens * (before_head + (4 if options.liger else 16) * hidden),
        between_layers=tokens * (held + 2 * hidden),
        mlp=tokens * (in_layer + mlp_gradients),
        mlp_inputs=tokens * (in_layer - _saved_by_an_mlp(model, options) + mlp_left + 4 * hidden),
        freed_by_layers=tokens * (kept - each),
    )


def forward_activations(
    model: ModelMetadata, options: PassOptions, tokens: float, with_entropy: bool
) -> ForwardActivations:
    hidden, width = model.hidden_size, model.token_mlp_width
    # The MLP holds its gate and up projections and their product. LoRA adds an output of its own.
    mlp: float = (8 if options.lora else 6) * width
    if _family(model).fused_mlp:
        mlp = (12 if options.lora else 8) * width
    if routed := _routed_width(model):
        # A shared expert is done, but for its output, when the routed ones begin.
        visited = expert_width(model) * (model.experts_per_token or 0) or width
        mlp = max(8 * visited + 2 * routed, 8 * routed, 6 * (width - visited))
    in_logits, in_head = _head_in_inference(model, options, tokens, with_entropy)
    return ForwardActivations(
        between_layers=tokens * 4 * hidden,
        mlp=tokens * (8 * hidden + max(mlp, 8 * hidden)),
        head=tokens * 2 * hidden + in_head,
        logits=in_logits,
    )


def expert_width(model: ModelMetadata) -> float:
    """One routed expert's width, from the size of those that a token skips. 0 if unknown."""
    count, visited = model.num_experts or 0, model.experts_per_token or 0
    if not 0 < visited < count:
        return 0
    heads = model.num_attention_heads + model.num_key_value_heads
    in_use = model.hidden_size * (2 * heads * model.head_dim + 3 * model.token_mlp_width)
    skipped = max(0, model.largest_transformer_layer_elements - in_use)
    return skipped / (3 * model.hidden_size * (count - visited))


def _family(model: ModelMetadata) -> Family:
    """Find the model's family. If the metadata names none, its sizes still show what is fused."""
    fused = model.has_fused_projections
    named = family_of(model.model_type) if model.model_type else None
    return named or Family(fused_attention=fused, fused_mlp=fused)


def _routed_width(model: ModelMetadata) -> int:
    """The elements that routing copies for one token: its hidden state, once for each expert."""
    return (
        model.hidden_size * (model.experts_per_token or _USUAL_EXPERTS) if model.has_experts else 0
    )


def _saved_by_a_norm(model: ModelMetadata, options: PassOptions) -> int:
    """A norm keeps its fp32 input and its output, and the normalised input if it is trained."""
    return model.hidden_size * (4 if options.liger else 6 if options.lora else 8)


def _saved_by_a_layer(model: ModelMetadata, options: PassOptions) -> int:
    """What autograd keeps of one layer, for one token."""
    family = _family(model)
    query = model.num_attention_heads * model.head_dim
    key = model.num_key_value_heads * model.head_dim
    attention = 4 * query + 4 * key  # queries, keys, values and the result
    if family.attention_norms != "none":
        attention += (2 if options.liger else 4 if options.lora else 6) * (query + key)
    if family.fused_attention:  # the values are a view, which keeps the whole projection
        attention += 2 * query + 2 * key
    norms = family.layer_norms * _saved_by_a_norm(model, options)
    return norms + attention + _saved_by_an_mlp(model, options)


def _saved_by_an_mlp(model: ModelMetadata, options: PassOptions) -> int:
    """Gate, up, activation and product. Liger recomputes the activation instead."""
    return (6 if options.liger else 8) * model.token_mlp_width + 4 * _routed_width(model)


def _head_in_update(
    model: ModelMetadata, options: PassOptions, tokens: float
) -> tuple[float, float]:
    """The bytes while the loss is worked out, and while the head's gradient is."""
    if options.value_head:
        return _unused_logits(model, options, tokens), 0
    if options.fused_kernels:
        return 0, _fused_head_in_update(model, options, tokens)
    logit: float = _UPDATE_LOGIT_BYTES[options.temperature_division]
    if options.padded:  # the gradient is padded again, and the older workers' is also divided
        logit = 6 if options.response_share is None else 4
    if not options.flash_cross_entropy:  # an fp32 log-softmax is kept
        logit = max(logit, 8 if options.temperature_division == "copy" else 6)
    chunk = 0.0
    if options.entropy_in_loss and options.response_share is not None:
        logit = max(logit, 28 * options.response_share)
    elif options.entropy_in_loss and options.entropy_chunking:
        logit = 10  # the logits, and every chunk's fp32 copy and softmax
        chunk = 0 if options.compiled_entropy else 20 * min(tokens, _ENTROPY_CHUNK_TOKENS)
    elif options.entropy_in_loss:  # compiled: the logits, and a gradient for each of their uses
        logit = max(logit, 6) if options.compiled_entropy else 26
    if model.capped_logits:  # the tanh keeps its result
        logit = max(logit, 4) + 2
    return (tokens * logit + chunk) * model.vocab_size, 2 * tokens * model.vocab_size


def _unused_logits(model: ModelMetadata, options: PassOptions, tokens: float) -> float:
    return 6 * tokens * model.vocab_size if options.unused_logits else 0


def _fused_head_in_update(model: ModelMetadata, options: PassOptions, tokens: float) -> float:
    """verl's torch backend gives each chunk's share of the head's gradient as a whole matrix."""
    chunk, matrix = min(tokens, _FUSED_CHUNK_TOKENS), 2 * model.hidden_size
    previous = matrix if tokens > _FUSED_CHUNK_TOKENS else 0
    in_softmax, in_product = (28, 18) if options.entropy_in_loss else (20, 14)
    return model.vocab_size * (previous + max(in_softmax * chunk, in_product * chunk + matrix))


def _head_in_inference(
    model: ModelMetadata, options: PassOptions, tokens: float, with_entropy: bool
) -> tuple[float, float]:
    """The bytes while verl works on the logits, and while the model makes them."""
    if options.value_head:
        return _unused_logits(model, options, tokens), 0
    if options.fused_kernels:  # it always works out the entropy
        return 0, 12 * min(tokens, _FUSED_CHUNK_TOKENS) * model.vocab_size
    held = tokens * (4 if options.temperature_division == "copy" else 2)
    used = tokens * (options.response_share or 1)
    if with_entropy and not options.compiled_entropy:  # it makes three fp32 tensors
        held += 12 * (min(used, _ENTROPY_CHUNK_TOKENS) if options.entropy_chunking else used)
    elif options.padded:  # the tokens that count are copied out
        held += 2 * used
    made = tokens * (4 if model.capped_logits or _family(model).scaled_logits else 2)
    return held * model.vocab_size, made * model.vocab_size
