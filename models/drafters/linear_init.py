"""Fit a new EAGLE-3 to its data by least squares, before the first step.

The target's next final state is a dense label, from which a linear map learns more than gradient steps do from as many
tokens. The fit takes two passes over a sample:

1. It finds the tokens' codes, and how to read them from the taps. With those, attention becomes a lookup.
2. It predicts each depth's final state from the taps and from what the lookup has drawn, which gives `fc` and `o_proj`.

The residual stream has a basis of its own, and the head is the target's rows in that basis. The lookup's codes take the
first dimensions, in the place of the directions that change the target's logits least.
"""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from drafthead.models.batch import Batch
from drafthead.models.drafters.induction_init import Lookup
from drafthead.models.drafters.regression import Regression, matrix_power, principal_axes
from drafthead.models.drafters.token_codes import thinned, token_encoder

if TYPE_CHECKING:
    from drafthead.models.drafters.eagle3 import Eagle3

Batches = Callable[[int], Iterator[Batch]]

TOKENS_PER_INPUT = 10  # of the sample's replies, for each input of the regression
OUTSIZED = 10  # times the median norm of the taps. A text's first token has such, and in some targets its first mark.
ANCHOR_STRIDES = (1, 3, 9)  # each depth is fitted at one anchor in so many, which is its weight
CONSTANT_RIDGE = 0.001
CODE_RIDGE = 0.005
STATE_RIDGE = 0.02
# Least squares hedges, but a draft is the single likeliest token.
COPY_GAIN = 2.0
LOGIT_GAIN = 1.3
# A step of the optimizer has a fixed size. These sizes make it gentle on what is fitted, and strong on the MLP.
PREDICTION_RMS = 2.5
CODE_RMS = 1.75
ATTENTION_INPUT_RMS = 0.3
MLP_INPUT_RMS = 2.5
HEAD_INPUT_RMS = 3.0


class _FirstPass(NamedTuple):
    """What the first pass has found. All moments are mean outer products."""

    encoder: Tensor  # [code size, hidden]: from a normed embedding to its code
    to_constant: Tensor  # [1, hidden]: from a normed embedding to about 1
    codes_from_taps: Tensor  # [match size, inputs of `fc`]
    final_from_taps: Tensor  # [hidden, inputs of `fc`]: a first prediction of the next final state
    tap_moments: Tensor
    final_moments: Tensor


def sample_tokens(drafter: "Eagle3") -> int:
    """Return how many reply tokens the fit is worth, or 0 if the layer is too small for it."""
    return TOKENS_PER_INPUT * _num_inputs(drafter) if Lookup(drafter.self_attn).fits else 0


def peak_bytes(drafter: "Eagle3", num_rows: int) -> int:
    """Return the most memory that the fit takes: while it solves, or while it reads a batch of so many rows."""
    num_inputs = _num_inputs(drafter)
    system = num_inputs * (num_inputs + drafter.config.hidden_size)
    solving = 2 * 8 * system  # in float64, with the solver's own copy
    reading = 6 * 4 * num_rows * num_inputs  # about six float32 copies of the inputs
    return 4 * (system + drafter.fc.in_features**2) + max(solving, reading)


def fit_linearly(drafter: "Eagle3", head: Tensor, batches: Batches) -> None:
    """Set the drafter's weights. `head` [draft vocabulary, hidden] has the target's rows."""
    lookup = Lookup(drafter.self_attn)
    found = _first_pass(drafter, lookup, batches)
    to_stream, from_stream = _stream_basis(head, found.final_moments, lookup.match_size)

    def set_prediction(from_taps: Tensor, from_drawn: Tensor) -> float:
        """Set `fc` and the attention to this prediction beside the codes, and return the hidden state's RMS."""
        drafter.fc.weight.copy_(from_taps)
        drafter.fc.weight[: lookup.match_size] = CODE_RMS * found.codes_from_taps
        lookup.set_outputs(from_drawn + CODE_RMS * lookup.code_update())
        hidden_rms = _output_rms(drafter.fc.weight, found.tap_moments)  # which the norm before attention divides by
        lookup.wire(found.encoder, found.to_constant, code_scale=CODE_RMS / hidden_rms)
        return hidden_rms

    set_prediction(to_stream @ found.final_from_taps, head.new_zeros(lookup.hidden_size, lookup.drawn_size))
    regression = _second_pass(drafter, lookup, batches, to_stream)
    weight = regression.solve(STATE_RIDGE * _scarcity(regression))
    from_taps, from_drawn = weight.split([drafter.fc.in_features, lookup.drawn_size], dim=1)
    from_drawn[:, : lookup.code_size] *= COPY_GAIN
    hidden_rms = set_prediction(from_taps, from_drawn)

    # The codes count towards the size of the layer's output too.
    weight[: lookup.match_size, : drafter.fc.in_features] = drafter.fc.weight[: lookup.match_size]
    output_rms = _output_rms(weight, regression.mean_moments())  # which the norm before the head divides by
    drafter.head(0).copy_(from_stream * (LOGIT_GAIN * output_rms / HEAD_INPUT_RMS))
    drafter.norm.weight.fill_(HEAD_INPUT_RMS)
    drafter.post_attention_layernorm.weight.fill_(MLP_INPUT_RMS)
    _scale_attention_inputs(drafter, hidden_rms)


def _scale_attention_inputs(drafter: "Eagle3", hidden_rms: float) -> None:
    """Set the weights of the two norms before attention, without changing what it computes."""
    # A skip connection that carries the normed state must get it at the size that it was fitted at.
    hidden_scale = hidden_rms if "norm_before_residual" in drafter.config.switches else ATTENTION_INPUT_RMS
    drafter.input_layernorm.weight.fill_(ATTENTION_INPUT_RMS)
    drafter.hidden_norm.weight.fill_(hidden_scale)
    scales = torch.cat([drafter.input_layernorm.weight, drafter.hidden_norm.weight])
    for projection in (drafter.self_attn.q_proj, drafter.self_attn.k_proj, drafter.self_attn.v_proj):
        projection.weight.div_(scales)


def _num_inputs(drafter: "Eagle3") -> int:
    """Return the width of the second pass's inputs: the taps, and what the lookup draws."""
    return drafter.fc.in_features + Lookup(drafter.self_attn).drawn_size


def _scarcity(regression: Regression) -> float:
    """Return the factor on a ridge that suits a whole sample, if the regression has fewer rows than that."""
    return max(1, TOKENS_PER_INPUT * len(regression.moments) / max(1, regression.num_rows))


def _first_pass(drafter: "Eagle3", lookup: Lookup, batches: Batches) -> _FirstPass:
    """Fit the token codes. Their first dimensions are those that the taps predict best for the previous token."""
    encoder = token_encoder(drafter.normed_embedding(thinned(drafter.vocabulary)), lookup.code_size)
    code_size, hidden_size = encoder.shape
    regression = Regression(drafter.fc.in_features, 2 * code_size + hidden_size, encoder.device)
    constant = Regression(hidden_size, 1, encoder.device)
    final_moments = encoder.new_zeros(hidden_size, hidden_size)
    earlier_tokens = encoder.new_zeros(0, dtype=torch.long)
    for batch in batches(1):
        taps = drafter.fc_input(batch.features)
        rows = (_is_usual(taps) & _is_distinct(batch, earlier_tokens)).nonzero()[:, 0]
        earlier_tokens = batch.tokens[batch.spans[-1].rows]
        embedded = drafter.normed_embedding(batch.tokens)
        codes = embedded @ encoder.T
        next_final = batch.features.final[rows + 1].float()
        regression.add(taps[rows], torch.cat([codes[rows], codes[rows - 1], next_final], 1))
        constant.add(embedded[rows], torch.ones_like(embedded[rows, :1]))
        final_moments.addmm_(next_final.T, next_final)
    read_own, read_earlier, read_final = regression.solve(CODE_RIDGE).split([code_size, code_size, hidden_size])

    # These are the canonical axes between the taps and the code of the token before.
    code_moments = encoder @ constant.mean_moments() @ encoder.T
    whitening = matrix_power(code_moments, -0.5, floor=0.01)
    whitened = whitening @ read_earlier
    axes = principal_axes(whitened @ regression.moments @ whitened.T) @ whitening
    axes /= _output_rms(axes, code_moments)
    return _FirstPass(
        encoder=axes @ encoder,
        to_constant=constant.solve(CONSTANT_RIDGE),
        codes_from_taps=torch.cat([axes[: lookup.own_size] @ read_own, axes[: lookup.earlier_size] @ read_earlier]),
        final_from_taps=read_final,
        tap_moments=regression.mean_moments(),
        final_moments=final_moments / max(1, regression.num_rows),
    )


def _is_usual(taps: Tensor) -> Tensor:
    """Return whether each row is of the usual size. A single outsized one would outweigh all others."""
    norms: Tensor = taps.norm(dim=1)
    return norms <= OUTSIZED * norms.median()


def _is_distinct(batch: Batch, earlier_tokens: Tensor) -> Tensor:
    """Return whether each row lies between two others, and past the start that the document before it has too.

    Such a start is mostly a system prompt, whose rows are the same each time.
    """
    is_distinct = torch.zeros_like(batch.tokens, dtype=torch.bool)
    for span in batch.spans:
        tokens = batch.tokens[span.rows]
        is_same = tokens[: len(earlier_tokens)] == earlier_tokens[: len(tokens)]
        is_distinct[span.rows][max(1, int(is_same.cumprod(0).sum())) : -1] = True
        earlier_tokens = tokens
    return is_distinct


def _second_pass(drafter: "Eagle3", lookup: Lookup, batches: Batches, to_stream: Tensor) -> Regression:
    """Return the regression of each depth's final state on the taps, and on what the lookup has drawn up to there."""
    regression = Regression(_num_inputs(drafter), lookup.hidden_size, to_stream.device)
    drawn_by_depth: list[Tensor] = []
    output = drafter.self_attn.o_proj
    with output.register_forward_pre_hook(lambda _, inputs: drawn_by_depth.append(lookup.drawn(inputs[0]))):
        for batch in batches(len(ANCHOR_STRIDES)):
            if not batch.anchor_rows:
                continue
            drawn_by_depth.clear()
            drafter.unroll(batch)
            taps = drafter.fc_input(batch.features[batch.anchors])
            is_usual = _is_usual(taps)
            drawn = torch.zeros_like(drawn_by_depth[0])
            for depth_index, stride in enumerate(ANCHOR_STRIDES):
                drawn += drawn_by_depth[depth_index]  # the stream keeps what each depth has added
                anchors = (batch.valid[:, depth_index] & is_usual).nonzero()[::stride, 0]
                final = batch.features.final[batch.depth_rows[anchors, depth_index]].float()
                regression.add(torch.cat([taps[anchors], drawn[anchors]], dim=1), final @ to_stream.T)
    return regression


def _stream_basis(head: Tensor, final_moments: Tensor, num_reserved: int) -> tuple[Tensor, Tensor]:
    """Return the map [hidden, hidden] from a final state into the stream, and the head that reads the stream.

    A distance in the stream is one between logits, so dropping its smallest components changes those least.
    """
    head = head - head.mean(0)  # which changes no probability
    head_moments = head.T @ head
    to_logit_metric = matrix_power(head_moments, 0.5, floor=0.001)
    axes = principal_axes(to_logit_metric @ final_moments @ to_logit_metric).flip(0)
    axes[:num_reserved] = 0
    to_stream = axes @ to_logit_metric
    scale = PREDICTION_RMS / _output_rms(to_stream, final_moments)
    from_stream = head @ (matrix_power(head_moments, -0.5, floor=0.001) @ axes.T)
    # Rounding decides the axes along which no state of the sample lies, so the head does not read those.
    variances = _mean_squares(to_stream, final_moments).clamp(min=0)
    from_stream *= variances / (variances + 0.001 * variances.mean() + 1e-30)
    return to_stream * scale, from_stream / scale


def _mean_squares(weight: Tensor, moments: Tensor) -> Tensor:
    """Return the mean square of each output of a linear map, given the mean outer product of its inputs."""
    return ((weight @ moments) * weight).sum(1)


def _output_rms(weight: Tensor, moments: Tensor) -> float:
    """Return the RMS over all outputs of that map."""
    rms = _mean_squares(weight, moments).mean().clamp(min=0).sqrt()
    return max(float(rms), 1e-6)
