"""A plan: one graph, a decoder or a vision tower, lowered for one target. It names its weights, and holds none."""

import math
from collections.abc import Container
from dataclasses import dataclass, field

import torch

from lmkiln.artifacts.probes import Deviation, MixtureDeviation
from lmkiln.artifacts.sharding import Slice, Span

DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32}

# What a decoder takes and gives. The sequences of a step lie end to end, unpadded.
TOKEN_IDS = "token_ids"  # int32 [tokens]
POSITIONS = "positions"  # int32 [tokens], each token's place in its sequence
QUERY_STARTS = "query_starts"  # int32 [sequences + 1], where each sequence's tokens begin
PAGE_TABLE = "page_table"  # int32 [sequences, table_width]
LOGIT_ROWS = "logit_rows"  # int32 [outputs], the tokens whose logits are wanted
LOGITS = "logits"  # [outputs, vocabulary]

# A step that verifies drafts has at most this many tokens in any sequence. Kernels tell it from other steps by its
# being padded to more sequences than tokens.
VERIFIED_TOKENS = 8
# Where a checkpoint's own layers draft, the decoder also gives its last hidden states. Those layers take them, and
# give their own in turn.
HIDDEN_STATES = "hidden_states"  # [tokens, width], after the final norm
PREVIOUS_STATES = "previous_states"  # [tokens, width], those from which each token was chosen

# What a plan with a `lora_rank` also takes: its rows, in tiles by adapter. A tile is a slot of the pools of factors,
# how many rows it has, and those rows. The last has none, and it is the only one in a step that has no adapter.
ADAPTER_TILES = "adapter_tiles"  # int32 [tiles, 2 + TILE_ROWS]
TILE_ROWS = 16
NO_ADAPTER = -1  # as a slot
ADAPTER_SLOTS = "adapter_slots"  # the name of the first axis of those pools, whose own names end in these:
A_FACTORS = ".lora_a"  # [adapter_slots, modules * rank, inputs]
B_FACTORS = ".lora_b"  # [adapter_slots, outputs, rank]

# What a decoder with recurrent layers also takes: the slot of the state pools that each sequence reads, and the one
# that it writes. Where they differ the first is left as it was, which is all that a snapshot or a rollback needs. A
# sequence that begins at position 0 reads zeros, so no slot is ever cleared. None reads a slot that another writes.
STATE_SLOTS = "state_slots"  # int32 [sequences, 2]
SLOTS = "slots"  # the name of the first axis of a state pool

# What a plan with a `window` also takes. Its windowed layers' pools have pages of their own, which a sequence gives
# back as they leave the window. A row begins at `first_in_window` of its sequence's first position in the step.
WINDOW_TABLE = "window_table"  # int32 [sequences, window_table_width]

# What a vision-language model's decoder also takes.
IMAGE_FEATURES = "image_features"  # [tokens, width], read only where the mask is set
IMAGE_MASK = "image_mask"  # int32 [tokens], 1 where a token stands for part of an image
AXIS_POSITIONS = "axis_positions"  # int32 [tokens, 3]: time, row and column, where the rotary embedding has axes

# What a vision tower takes and gives.
PIXELS = "pixels"  # uint8 [tiles, size, size, 3], RGB
FEATURES = "features"  # [tiles * tokens_per_tile, width]
# At native resolution, `PIXELS` has the squares of whole images, and each patch has `AXIS_POSITIONS`. These pairs are
# the inputs of `GroupAttention`, and the last two those of `AddInterpolated`.
IMAGE_GROUPS, WINDOW_GROUPS = ("image_members", "image_places"), ("window_members", "window_places")
POSITION_TAPS, POSITION_SHARES = "position_taps", "position_shares"

# A plan of standard ops only reads its caches. It gives each one's new rows as an output whose name ends in this,
# [tokens, 2, kv_heads, head_dim], and every sequence of a step must bring the same number of tokens. It gives each
# recurrent state in the same way, as [sequences, ...].
NEW_ROWS = ".new"
# TensorRT lets a plugin write to a cache only if it is also an output, whose name ends in this. Both ends are
# bound to the same memory.
IN_PLACE = ".in_place"

# Steps that the ranks of a plan take together.
ALL_REDUCE = "AllReduce"
ALL_GATHER = "AllGather"

PAGED_KV = "state:paged_kv"  # a kind of state, as a feature that a plan requires
WINDOWED_KV = "state:windowed_kv"
RECURRENT_STATE = "state:recurrent"
PROFILES = "runs:profiles"  # a run must keep within one of `Plan.profiles`
MIXTURES = "mixtures"  # the feature of a plan that has them, with their probes and their bindings of rows

SMALLEST_TOTAL = 1e-20  # of the weights that a router normalises

PLAN_FILE = "plan.json"
ONNX_FILE = "model.onnx"
ENGINE_FILE = "model.engine"
KERNELS_FILE = "kernels.json"
PROGRAM_FILE = "program.json"
SAMPLER_FILE = "sampler.json"
DRAFT_FOLDER = "draft/"  # within a plan's, for the same files of the graph that drafts


@dataclass(frozen=True)
class PlanKey:
    """What tells an artifact's plans apart. As a string, it names the plan's folder."""

    target: str
    arch: str | None
    tp: int
    dtype: str
    kv_bits: int
    plugins: bool = True  # false only for a TensorRT engine of standard layers
    int8_products: bool = False  # on a CPU, weight-only linears round each group of their input to int8
    act_bits: int = 16  # with 8, 4-bit linears round each token of their input to int8, in steps of many rows
    lora_rank: int = 0  # the most that the adapters named at load may have

    @property
    def kind(self) -> str:
        return self.target if self.plugins else f"{self.target}-noplugins"

    def __str__(self) -> str:
        dtype = self.dtype + "+int8" * self.int8_products + "+a8" * (self.act_bits == 8)
        parts = [self.kind, self.arch, f"tp{self.tp}", dtype, f"kv{self.kv_bits}"]
        return "-".join(filter(None, parts)) + f"-lora{self.lora_rank}" * bool(self.lora_rank)

    def path(self, file: str, rank: int = 0) -> str:
        """Where one of this plan's files lies within the artifact."""
        return f"plans/{self}/rank{rank}/{file}" if rank else f"plans/{self}/{file}"

    def tower_path(self, file: str) -> str:
        """Where a file of its vision tower lies. Plans that differ only in tp or KV precision share one tower."""
        return f"vision/{'-'.join(filter(None, [self.kind, self.arch, self.dtype]))}/{file}"

    def find(self, file: str, rank: int, stored: Container[str]) -> str:
        """The path of a rank's file. A file that equals the previous rank's is stored once."""
        paths = (self.path(file, earlier) for earlier in range(rank, 0, -1))
        return next((path for path in paths if path in stored), self.path(file))


@dataclass(frozen=True)
class Binding:
    """How to make one of a plan's inputs from the artifact's tensors."""

    layout: str  # a name in `LAYOUTS`
    sources: tuple[str, ...]
    rows: Span | None = None  # those that it takes of the rank's part of each source: one expert's, say

    def take(self, source: torch.Tensor) -> torch.Tensor:
        return source if self.rows is None else source[slice(*self.rows)]


@dataclass(frozen=True)
class Cache:
    """One attention layer's state: a pool of pages, [pages, 2, kv_heads, page_size, head_dim], keys then values."""

    kv_heads: int
    head_dim: int  # elements that a token takes in each head, which are fewer where codes are packed
    dtype: str | None = None  # a name in torch, where it is not the plan's
    window: int = 0  # how many of a sequence's last tokens the layer reads; 0 for all

    def element(self, key: PlanKey) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.dtype or key.dtype)
        return dtype


@dataclass(frozen=True)
class RecurrentState:
    """What a recurrent layer keeps of a sequence, whatever its length: one slot of a pool, [slots, *shape]."""

    shape: tuple[int, ...]
    dtype: str | None = None  # a name in torch, where it is not the plan's

    def element(self, key: PlanKey) -> torch.dtype:
        return DTYPES[self.dtype or key.dtype]


@dataclass(frozen=True)
class TensorSpec:
    dtype: str  # a name in torch
    shape: tuple[int | str, ...]  # a name stands for a size that varies from step to step


@dataclass(frozen=True)
class Mixture:
    """One mixture of experts within a plan, by the names of its values. A session can run either half by itself."""

    x: str  # [tokens, width]
    choices: str  # int32 [tokens, top_k], which the router makes from x
    weights: str  # [tokens, top_k], likewise
    output: str  # [tokens, width], which the experts make from those three
    share: str = ""  # `split` or `dealt`, where the output is this rank's part of a sum
    router_x: str = ""  # what the router takes, if not x. Run by itself, it is given x in its place


@dataclass(frozen=True)
class AdapterSite:
    """A linear that takes adapters."""

    modules: dict[str, int]  # those of the checkpoint that it stacks, each with its outputs
    inputs: int
    cuts: dict[str, Slice] = field(default_factory=dict)  # this rank's part of a pool, by the end of the pool's name

    def shapes(self, rank: int) -> dict[str, tuple[int, int]]:
        """Of one adapter's whole factors, likewise."""
        return {A_FACTORS: (len(self.modules) * rank, self.inputs), B_FACTORS: (sum(self.modules.values()), rank)}


@dataclass(frozen=True, order=True)
class Profile:
    """The largest run that one of an engine's optimisation profiles takes."""

    tokens: int
    sequences: int
    history: int  # tokens before each sequence's new ones, in whole pages

    def most_sequences(self, queries: int, history: int) -> int:
        """How many sequences of that many new tokens, and that history, it takes at once."""
        return min(self.sequences, self.tokens // queries) if history <= self.history else 0


@dataclass(frozen=True, kw_only=True)
class Plan:
    """`plan.json`: what a runtime must give a lowered graph, and the limits of one step."""

    inputs: dict[str, TensorSpec] = field(default_factory=dict)  # what each run is given
    outputs: dict[str, TensorSpec] = field(default_factory=dict)
    weights: dict[str, Binding]
    caches: dict[str, Cache] = field(default_factory=dict)  # what lasts from one run to the next
    states: dict[str, RecurrentState] = field(default_factory=dict)  # likewise
    window: int = 0  # the longest of its caches', if those that have one take their pages from `WINDOW_TABLE`

    # A decoder's limits.
    page_size: int = 0  # tokens
    max_tokens: int = 0  # in one step
    max_sequences: int = 0  # in one step
    max_pages: int | None = None  # where the target bounds a tensor's size
    profiles: tuple[Profile, ...] = ()  # in the engine's order; with none, a run may reach all the limits at once
    probe_rows: tuple[int, ...] = ()  # row counts that between them reach every kernel variant
    mixtures: dict[str, Mixture] = field(default_factory=dict)
    mixture_tolerance: MixtureDeviation | None = None
    adapter_sites: dict[str, AdapterSite] = field(default_factory=dict)  # by the linear's name
    adapter_tolerance: Deviation | None = None

    # A vision tower's. The decoder's tolerance is in the manifest.
    max_tiles: int = 0  # rows of `PIXELS`, in one run
    max_images: int = 0  # in one run, at native resolution; 0 for any number
    probe_tolerance: Deviation | None = None

    @property
    def features(self) -> set[str]:
        """What a runtime must know to run it, as `PlanEntry.requires` lists them."""
        layouts = {f"layout:{binding.layout}" for binding in self.weights.values()}
        used = {
            PAGED_KV: self.caches,
            WINDOWED_KV: self.window,
            RECURRENT_STATE: self.states,
            MIXTURES: self.mixtures,
            PROFILES: self.profiles,
        }
        return layouts | {f"input:{name}" for name in self.inputs} | {feature for feature in used if used[feature]}

    def pool_shape(self, cache: Cache, pages: int) -> tuple[int, ...]:
        return (pages, 2, cache.kv_heads, self.page_size, cache.head_dim)

    def is_windowed(self, cache: Cache) -> bool:
        return bool(self.window and cache.window)

    def page_bytes(self, key: PlanKey, windowed: bool | None = None) -> int:
        """The size of one page, summed over the layers' pools: all of them, or those that are or are not windowed."""
        caches = (cache for cache in self.caches.values() if windowed in (None, self.is_windowed(cache)))
        return sum(math.prod(self.pool_shape(cache, 1)) * cache.element(key).itemsize for cache in caches)

    def state_bytes(self, key: PlanKey) -> int:
        """The size of one state slot, summed over the layers' pools."""
        return sum(math.prod(state.shape) * state.element(key).itemsize for state in self.states.values())


def pages_for(tokens: int, page_size: int) -> int:
    return -(-tokens // page_size)


def first_in_window(position: int, window: int, page_size: int) -> int:
    """The index, among a sequence's pages, of the first that a token at that position attends to."""
    return max(position - window + 1, 0) // page_size


def window_span(tokens: int, window: int, page_size: int) -> int:
    """The most pages that a chunk of that many tokens attends to."""
    return pages_for(window + tokens, page_size) + 1
