"""The contract that every method fulfils. The trainer, evaluator, planner and decoder know nothing else of a drafter.

A method is one network with two views:

- `unroll` is teacher-forced, and covers any set of anchors at every depth in one pass. Training and replay use it.
- `start`, `extend` and `propose` draft round by round, as an engine does. Decoding uses them.

Both must draft the same tokens, and tests/models/drafters/test_base.py holds that for every method. A method must
write the abstract methods. All others have defaults, and `AutoregressiveDrafter` writes the second view for a network
that drafts one depth at a time.

Depths are counted from 1 in prose. A `depth_index` is a depth minus 1, the index into tensors.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from drafthead.configs.sections.drafter import DrafterSettings
from drafthead.configs.sections.train import TrainSettings
from drafthead.models.batch import Batch, Features
from drafthead.models.costs.activations import ActivationLoad, decoder_layer_bytes
from drafthead.models.costs.sizes import multiplied_weights
from drafthead.models.costs.text import Text, attention_flops
from drafthead.models.decoding.kv_cache import KVCache
from drafthead.models.decoding.tree import Tree
from drafthead.models.drafters.config import DrafterConfig
from drafthead.models.parts import Part

# A deeper draft counts only when those before it are accepted, so it weighs less in the loss.
DEPTH_DECAY = 0.8

# Takes logits [nodes, draft vocabulary] and a count, and returns that many draft ids for each node, the best first.
ChooseDrafts = Callable[[Tensor, int], Tensor]


class AuxLoss(NamedTuple):
    """A loss of the method's own, which is added to the loss on its logits."""

    weight: float
    losses: Tensor  # [anchors, depth]; the entries that are not valid are ignored


class LogitBias(NamedTuple):
    """What is added to the logits of n drafts: `codes @ table.T`. Training never forms all of that at once."""

    codes: Tensor  # [n, rank]
    table: Tensor  # [draft vocabulary, rank]


class Predictions(NamedTuple):
    """What the loss has found in the logits of each [anchors, depth], for a method's own losses. None has a gradient.

    Where the written token is not taught, the loss, the acceptance and the candidates' probabilities are 0.
    """

    losses: Tensor
    acceptance: Tensor  # the chance that a draft sampled from them is accepted; 0 without `learns_acceptance`
    candidates: Tensor  # [anchors, depth, num_candidates]: the draft ids with the highest logits
    candidate_logits: Tensor
    candidate_probs: Tensor  # with which they are taught
    logit_scale: float  # by which the loss multiplies the drafter's logits


class SideStep(NamedTuple):
    """Work of a pass beside its layers and its head. It is a kernel or a few, and waits for the work before it."""

    num_weights: int  # that it reads
    num_tokens: int  # of one sequence, that go through those weights
    is_sharded: bool = False  # tensor parallelism splits the weights; otherwise each device does all the work


class DraftPass(NamedTuple):
    """One forward pass of a drafter in a round, for one sequence."""

    depth_index: int  # of the first drafts that it gives
    num_tokens: int  # that go through the layers
    num_scored: int  # that go through the head
    is_own_launch: bool = True  # False if it waits for no earlier draft, so that an engine runs it with the pass before
    num_rows: int = 0  # verified rows that are read beside `num_tokens`, and give the layers only keys and values
    side_steps: tuple[SideStep, ...] = ()


class Drafter(nn.Module, ABC):
    """A network that drafts tokens for a target."""

    config_class: ClassVar[type[DrafterConfig]] = DrafterConfig

    vocabulary: Tensor  # [draft vocabulary]: the target's id of each draft token, ascending
    embedding: Tensor  # borrowed from the target, like its head: neither trained nor saved
    target_head: Tensor

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        self.config = config
        self.register_buffer("vocabulary", torch.arange(config.draft_vocab_size))
        if "own_embedding" in config.switches:
            self.register_buffer("own_embedding", torch.empty(config.vocab_size, config.hidden_size))

    # Making a drafter.

    @classmethod
    def architecture(cls, settings: DrafterSettings, target: PreTrainedConfig) -> dict[str, Any]:
        """Return the config's fields that follow from the method's own recipe keys and from the target's layers."""
        method_settings = settings.method_settings
        return method_settings.model_dump() | {"switches": method_settings.switches}

    def tie_to_target(self, embedding: Tensor, head: Tensor) -> Self:
        """Move to the device of the target's embedding and head, and use them where the drafter has none of its own."""
        self.to(embedding.device)
        self.embedding = getattr(self, "own_embedding", embedding.detach())
        self.target_head = head.detach()
        return self

    def initialize(self, head: Tensor, sample: Batch) -> None:
        """Set new weights for training, from the target's head rows [draft vocabulary, hidden] and some data."""

    @property
    def fitting_tokens(self) -> int:
        """How many reply tokens of the training data `fit` can use, or 0 if it does nothing."""
        return 0

    def fit(self, head: Tensor, batches: Callable[[int], Iterator[Batch]]) -> None:
        """Improve the weights of `initialize` without gradient steps. `batches(depth)` is one pass over a sample."""

    def prepare_warm_start(self, sample: Batch) -> None:
        """Get trained weights ready for more training on such data, without changing what they compute."""

    def without_copy(self, name: str) -> Self:
        """Return a drafter that borrows the target's tensor in place of its frozen `own_embedding` or `own_head`."""
        config = self.config
        if name not in config.switches:
            return self
        changes = {
            "switches": tuple(switch for switch in config.switches if switch != name),
            "borrows_head": config.borrows_head or name == "own_head",
        }
        drafter = type(self)(config.model_copy(update=changes))
        drafter.load_state_dict({key: tensor for key, tensor in self.state_dict().items() if key != name})
        return drafter.eval()

    def vocabulary_weight_names(self) -> list[str]:
        """Return the names of the weights with a row for each draft token. Without any, the vocabulary is fixed.

        By default these are the heads. A method must add any other, such as a table of its `logit_bias`, or a warm
        start with a rebuilt vocabulary leaves that table's rows with the wrong tokens.
        """
        if self.config.borrows_head:
            return []
        heads = set(self.heads_of_all_depths())
        return [name for name, weight in self.named_parameters() if weight in heads]

    def identifying_weights(self) -> list[Tensor]:
        """Return all trained weights, in a form that an export does not change. The fingerprint is made from them."""
        return list(self.parameters())

    # From states to logits, in both views.

    @abstractmethod
    def head(self, depth_index: int) -> Tensor:
        """Return the weight [draft vocabulary, hidden] that turns this depth's states into logits."""

    def borrowed_head_scale(self, target_scale: float) -> float:
        """Return the factor that makes its logits from the target's head comparable to the target's own.

        By default that is the target's factor, so that a drafter which predicts the target's state has the least loss.
        """
        return target_scale

    def heads_of_all_depths(self) -> list[Tensor]:
        """Return the heads of all depths, each only once."""
        return list(dict.fromkeys(self.head(depth_index) for depth_index in range(self.config.depth)))

    def logit_bias(self, previous_tokens: Tensor) -> LogitBias | None:
        """Return what is added to the logits of the drafts that follow these n target tokens.

        Keep its tables in `nn.Embedding`s, which Muon leaves to AdamW and `body_weights` leaves out.
        """
        return None

    @property
    def bias_rank(self) -> int:
        """The width of the factors of `logit_bias`, or 0 without one."""
        bias = self.logit_bias(self.vocabulary[:0])
        return bias.table.shape[1] if bias else 0

    def logits(self, states: Tensor, depth_index: int, previous_tokens: Tensor | None = None) -> Tensor:
        """Return the logits [n, draft vocabulary] of n states. Without `previous_tokens`, they are the head's alone.

        Replay and decoding call this. Training does not: it forms the same logits in chunks from `head` and
        `logit_bias`.
        """
        head = self.head(depth_index)
        logits = nn.functional.linear(states.to(head.dtype), head)
        return logits if previous_tokens is None else self.logits_after(previous_tokens, logits, states)

    def logits_after(self, previous_tokens: Tensor, head_logits: Tensor, states: Tensor) -> Tensor:
        """Return the logits of n states once the tokens before them are known. By default that adds `logit_bias`.

        Training does not call this, so an override that ranks the drafts anew must train its weights in `aux_losses`.
        """
        bias = self.logit_bias(previous_tokens)
        return head_logits if bias is None else head_logits + bias.codes @ bias.table.T

    def draft_ids(self, tokens: Tensor) -> Tensor:
        """Return the draft id of each target token, or -1 for a token outside the draft vocabulary."""
        ids = torch.searchsorted(self.vocabulary, tokens.contiguous()).clamp(max=len(self.vocabulary) - 1)
        return ids.where(self.vocabulary[ids] == tokens, -1)

    # The teacher-forced view: training and replay.

    @abstractmethod
    def unroll(self, batch: Batch) -> Tensor:
        """Return the states [anchors, depth, hidden] from which `batch.labels` would be proposed.

        An anchor's states must not depend on which other anchors the batch has, nor on features after its own row.
        Nor may they depend on `batch.depth`, unless the config's `depths_interact` says so: shallower chains are scored
        from slices. Every trained weight must get a gradient even without anchors, as other ranks wait for it.
        """

    def sample_anchors(self, num_anchors: int, rng: np.random.Generator) -> Sequence[int]:
        """Return which of a document's anchors a training step uses, ascending: `config.max_anchors`, at random.

        The result must follow from the arguments alone. It is asked for twice, once on another thread to count labels.
        """
        limit = self.config.max_anchors
        if limit is None or num_anchors <= limit:
            return range(num_anchors)
        return sorted(rng.choice(num_anchors, limit, replace=False).tolist())

    def depth_weights(self, depth: int) -> Tensor:
        """Return the relative weight [depth] of each depth in the loss, on the CPU."""
        weights: Tensor = DEPTH_DECAY ** torch.arange(depth)
        return weights

    @property
    def weighs_predictions(self) -> bool:
        """Whether the loss applies `prediction_weights`. That needs one head for all depths."""
        return False

    def prediction_weights(self, label_probs: Tensor, valid: Tensor) -> Tensor:
        """Return a factor [anchors, depth] on each prediction's losses, given the probability of its label."""
        return torch.ones_like(label_probs)

    @property
    def learns_acceptance(self) -> bool:
        """Whether `aux_losses` reads the predictions' acceptance, which costs a pass over the logits."""
        return False

    @property
    def num_candidates(self) -> int:
        """How many of each prediction's likeliest drafts `aux_losses` reads."""
        return 0

    def aux_losses(
        self, states: Tensor, batch: Batch, predictions: Predictions, settings: TrainSettings
    ) -> list[AuxLoss]:
        """Return the method's own losses, from the `states` of `unroll`. `batch` has the features without noise."""
        return []

    def recomputable(self) -> list[Part]:
        """Return the parts of `unroll` that train.activation_checkpointing recomputes in the backward pass."""
        return []

    def fusable(self) -> list[Part]:
        """Return the parts of `unroll` that train.compile compiles. They take only tensors, so they compile once."""
        return []

    def relative_rates(self) -> dict[Tensor, float]:
        """Return the multiple of train.learning_rate for each weight that needs its own. A warm start ignores these."""
        return {}

    def shardable_layers(self) -> list[nn.Module]:
        """Return the modules that train.shard_drafter gathers one at a time. All other weights are gathered at once.

        Every `unroll` must call each of them exactly once, and nothing else may read their weights.
        """
        return []

    def lora_model(self) -> PreTrainedModel:
        """Return the model that train.lora puts its adapter on. A method that takes that key must override this."""
        raise NotImplementedError(f"{self.config.method} has no model for an adapter.")

    # The round-by-round view: decoding.

    @abstractmethod
    def start(self, capacity: int = 0) -> Any:
        """Return the state of a new sequence, which only `extend` and `propose` look into.

        `capacity` is the number of tokens that the sequence is expected to reach.
        """

    @abstractmethod
    def extend(self, state: Any, tokens: Tensor, features: Features) -> None:
        """Add the n rows that the target has verified since the last round.

        `features` are those of the n rows. `tokens` [n + 1] are the rows' tokens and then the root: the token that the
        target has just written.
        """

    @abstractmethod
    def propose(self, state: Any, tree: Tree, choose: ChooseDrafts) -> list[int]:
        """Return one round's drafts: a target token for each of `tree.paths`. The state is left as it was found.

        Pick them with `draft_children`, once for each depth and in order, so that sampled drafts can be verified.
        """

    def draft_children(
        self, tree: Tree, depth_index: int, states: Tensor, parent_tokens: Tensor, choose: ChooseDrafts
    ) -> list[int]:
        """Return the tokens of a tree's nodes at one depth, given the state and the token of each of their parents."""
        return self.choose_children(tree, depth_index, self.logits(states, depth_index, parent_tokens), choose)

    def choose_children(self, tree: Tree, depth_index: int, logits: Tensor, choose: ChooseDrafts) -> list[int]:
        """Return what `draft_children` does, given the logits of each parent."""
        parent_rows = []
        ranks = []
        for row, parent in enumerate(tree.parents_by_depth[depth_index]):
            for child in tree.children[parent]:
                parent_rows.append(row)
                ranks.append(tree.paths[child - 1][-1])
        draft_ids = choose(logits, max(ranks) + 1)
        return self.vocabulary[draft_ids[parent_rows, ranks]].tolist()

    def require_trees(self) -> None:
        """Raise InputError if `propose` can follow only a chain."""

    # Costs. The defaults suit a network that drafts a whole block in one pass.

    def cached_layers(self) -> PreTrainedConfig | None:
        """Return the config of the attention layers whose keys and values an engine caches, if there are any."""
        return None

    def body_weights(self) -> int:
        """Return the number of weights that a token goes through in one pass, without the head and any embedding."""
        return multiplied_weights(self, self.heads_of_all_depths())

    def passes(self, tree: Tree, num_verified: int) -> list[DraftPass]:
        """Return the forward passes of a round that reads so many verified rows and then drafts this tree."""
        num_parents = sum(map(len, tree.parents_by_depth))
        return [DraftPass(depth_index=0, num_tokens=num_verified + self.config.depth, num_scored=num_parents)]

    def rehearse(
        self, draft_pass: DraftPass, tokens: Tensor, features: Features, context: int, cache: KVCache
    ) -> Callable[[], object]:
        """Return a function that does the work of one of `passes` once, and waits for the device, so as to be timed.

        `tokens` [sequences, num_tokens] are made up, and `features` are those of one row, to be repeated. Each sequence
        has `context` earlier tokens. `cache` is scratch room for keys and values, which the caller keeps between calls.
        """

        def extend_by(num_rows: int) -> None:
            first = tokens.new_zeros(num_rows + 1)
            self.extend(state, tokens[0, first], features[first[1:]])

        def run() -> None:
            for _ in tokens:  # a drafter has no batch, so the sequences take turns
                extend_by(max(1, draft_pass.num_tokens - self.config.depth))
                self.propose(state, chain, lambda logits, count: logits.topk(count).indices)

        chain = Tree.chain(min(draft_pass.num_scored, self.config.max_depth))
        state = self.start(context + tokens.numel())
        extend_by(max(1, context))
        return run

    def training_flops(self, text: Text, depth: int) -> float:
        """Return the arithmetic of `unroll` and its backward pass, without the head and without recomputing.

        A weight costs a token 2 FLOPs forward, 2 for the gradient at its input and, if it is trained, 2 for its own.
        """
        return (6 * self.body_weights() + self.training_attention_flops(text)) * text.anchors * depth

    def training_attention_flops(self, text: Text) -> float:
        """Return what one token's attention costs in all of `cached_layers`, forward and backward."""
        layers = self.cached_layers()
        if layers is None:
            return 0
        return 3 * attention_flops(self.config.hidden_size, layers.num_hidden_layers, text)

    def fitting_bytes(self, num_rows: int) -> float:
        """Return the most memory that `fit` takes, with batches of so many rows."""
        return 0

    def activation_bytes(self, load: ActivationLoad) -> float:
        """Return what autograd keeps of one `unroll`, beside the states that it returns."""
        num_tokens = load.anchors * load.depth
        layers = self.cached_layers()
        if layers is None:
            return num_tokens * self.config.hidden_size * 2 * load.value_bytes
        num_layers: int = layers.num_hidden_layers
        return num_tokens * num_layers * decoder_layer_bytes(layers, load.value_bytes)
