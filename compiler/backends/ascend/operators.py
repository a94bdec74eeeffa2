"""CANN's fused operators, with their ports and attributes as their prototypes have them."""

from typing import NamedTuple

from lmkiln.artifacts.programs.ascend import PAGE_SIZE, TYPE_CODES
from lmkiln.compiler.backends.ascend.air import Attribute, Tensor
from lmkiln.compiler.backends.ascend.builder import Builder
from lmkiln.compiler.ir.ops.basic import CLAMPED_SLOPE, GLU

_UNBOUNDED = 2**31 - 1
_GIVEN_MASK, _CAUSAL_FROM_THE_END = 0, 3  # values of `sparse_mode`

# The optional inputs that it has had since CANN 8. Later releases add theirs after these.
_ATTENTION_PORTS = """
    pse_shift atten_mask actual_seq_lengths actual_seq_lengths_kv dequant_scale1 quant_scale1 dequant_scale2
    quant_scale2 quant_offset2 antiquant_scale antiquant_offset block_table query_padding_size kv_padding_size
    key_antiquant_scale key_antiquant_offset value_antiquant_scale value_antiquant_offset key_shared_prefix
    value_shared_prefix actual_shared_prefix_len
""".split()  # noqa: SIM905


class Paging(NamedTuple):
    table: Tensor  # int32 [sequences, table_width]
    lengths: Tensor  # int64 [sequences]


class Mask(NamedTuple):
    """True where a query may not look."""

    hidden: Tensor  # [sequences, 1, queries, keys], or the fixed triangle
    is_triangle: bool


class Operators(Builder):
    """A graph builder that also has the fused operators."""

    def matmul(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """The weight is [outputs, inputs]."""
        inputs = {"x1": x, "x2": weight, "bias": bias, "offset_w": None}
        outputs = {"y": (x.dtype, (x.shape[0], weight.shape[0]))}
        return self.add("MatMulV2", inputs, outputs, transpose_x1=False, transpose_x2=True, offset_x=0)[0]

    def int4_matmul(
        self, x: Tensor, codes: Tensor, scales: Tensor, offsets: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        """The codes are [inputs, outputs]. A group as long as the inputs is illegal, and is spelt 0: per channel."""
        groups = scales.shape[0]
        weight = {"weight": codes, "antiquant_scale": scales, "antiquant_offset": offsets}
        return self.add(
            "WeightQuantBatchMatmulV2",
            {"x": x, **weight, "quant_scale": None, "quant_offset": None, "bias": bias},
            {"y": (x.dtype, (x.shape[0], codes.shape[1]))},
            transpose_x=False,
            transpose_weight=False,
            antiquant_group_size=x.shape[1] // groups if groups > 1 else 0,
            dtype=-1,
            inner_precise=0,
        )[0]

    def round_to_int8(self, x: Tensor) -> list[Tensor]:
        """The codes, then each row's scale."""
        return self.add(
            "DynamicQuant",
            {"x": x, "smooth_scales": None, "group_index": None},
            {"y": ("int8", x.shape), "scale": ("float32", x.shape[:1])},
            dst_type=TYPE_CODES["int8"],
        )

    def int8_matmul(self, x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None = None) -> Tensor:
        """The codes are [outputs, inputs], and x is rounded to int8 token by token."""
        levels, steps = self.round_to_int8(x)
        return self.add(
            "QuantBatchMatmulV3",
            {"x1": levels, "x2": codes, "scale": scales, "offset": None, "bias": bias, "pertoken_scale": steps},
            {"y": (x.dtype, (x.shape[0], codes.shape[0]))},
            dtype=TYPE_CODES[x.dtype],
            transpose_x1=False,
            transpose_x2=True,
        )[0]

    def rms_norm(self, x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
        outputs = {"y": (x.dtype, x.shape), "rstd": ("float32", (*x.shape[:-1], 1))}
        return self.add("RmsNorm", {"x": x, "gamma": gain}, outputs, epsilon=float(epsilon))[0]

    def add_rms_norm(self, x1: Tensor, x2: Tensor, gain: Tensor, epsilon: float) -> list[Tensor]:
        """The normalised sum, then the sum."""
        outputs = {"y": (x1.dtype, x1.shape), "rstd": ("float32", (x1.shape[0], 1)), "x": (x1.dtype, x1.shape)}
        normalised, _, total = self.add(
            "AddRmsNorm", {"x1": x1, "x2": x2, "gamma": gain}, outputs, epsilon=float(epsilon)
        )
        return [normalised, total]

    def layer_norm(self, x: Tensor, gain: Tensor, bias: Tensor, epsilon: float) -> Tensor:
        inputs = {"x": x, "normalized_shape": self.constant(gain.shape), "gamma": gain, "beta": bias}
        statistic = ("float32", (x.shape[0], 1))
        outputs = {"y": (x.dtype, x.shape), "mean": statistic, "rstd": statistic}
        return self.add("LayerNormV4", inputs, outputs, epsilon=float(epsilon))[0]

    def glu(self, kind: GLU, x: Tensor) -> Tensor:
        if kind.limit:
            return self._clamped_swiglu(x, kind.limit)
        if kind.function == "silu":
            return self.add("SwiGlu", {"x": x}, {"y": (x.dtype, (x.shape[0], x.shape[1] // 2))}, dim=-1)[0]
        gate, up = self.split(x, [x.shape[1] // 2] * 2)
        return self.binary("Mul", self.unary("GeluV2", gate, approximate="tanh"), up)

    def _clamped_swiglu(self, x: Tensor, limit: float) -> Tensor:
        """gpt-oss's, in plain operators and in float32."""
        gate, up = self.split(self.cast(x, "float32"), [x.shape[1] // 2] * 2)
        low, high, one = (self.constant(number, "float32") for number in (-limit, limit, 1))
        gate, up = self.binary("Minimum", gate, high), self.binary("Maximum", self.binary("Minimum", up, high), low)
        activated = self.binary("Mul", gate, self.unary("Sigmoid", self.scale(gate, CLAMPED_SLOPE)))
        return self.cast(self.binary("Mul", activated, self.binary("Add", up, one)), x.dtype)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        """In float32, which holds the factor exactly."""
        if factor == 1:
            return x
        return self.cast(self.binary("Mul", self.cast(x, "float32"), self.constant(factor, "float32")), x.dtype)

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """x is [1, tokens, heads, head_dim]. ApplyRotaryPosEmb would turn q and k at once, but only heads of 128."""
        inputs = {"x": x, "cos": cos, "sin": sin, "rotate": None}
        return self.add("RotaryPositionEmbedding", inputs, {"y": (x.dtype, x.shape)}, mode=0)[0]

    def store(self, pool: Tensor, slots: Tensor, rows: Tensor) -> Tensor:
        """In place. Whatever reads the result runs after the write."""
        inputs = {"var": pool, "indices": slots, "updates": rows}
        return self.add("ScatterNdUpdate", inputs, {"var": (pool.dtype, pool.shape)}, use_locking=False)[0]

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        head_dim: int,
        scale: float,
        paging: Paging | None = None,
        mask: Mask | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """q is [sequences, queries, width]. So are k and v, or with `paging` they are pools."""
        sequences, queries, width = q.shape
        heads = width // head_dim
        inputs: dict[str, Tensor | None] = {"query": q, "key0": k, "value0": v, **dict.fromkeys(_ATTENTION_PORTS)}
        if paging:
            inputs |= {"block_table": paging.table, "actual_seq_lengths_kv": paging.lengths}
        if mask:
            inputs["atten_mask"] = mask.hidden
        attributes: dict[str, Attribute] = {
            "num_heads": heads,
            "scale": float(scale),
            "pre_tokens": _UNBOUNDED,
            "next_tokens": _UNBOUNDED,
            "input_layout": "BSH",
            "num_key_value_heads": k.shape[2] // head_dim,
            "sparse_mode": _CAUSAL_FROM_THE_END if mask and mask.is_triangle else _GIVEN_MASK,
            "inner_precise": 0,  # the precise softmax; the default differs between releases
            "block_size": PAGE_SIZE if paging else 0,
            "antiquant_mode": 0,
            "softmax_lse_flag": sinks is not None,
            "key_antiquant_mode": 0,
            "value_antiquant_mode": 0,
        }
        lse_shape = (sequences, heads, queries, 1) if sinks else (1,)
        outputs = {"attention_out": (q.dtype, q.shape), "softmax_lse": ("float32", lse_shape)}
        attended, lse = self.add("FusedInferAttentionScore", inputs, outputs, **attributes)
        return self._with_sinks(attended, lse, sinks) if sinks else attended

    def _with_sinks(self, attended: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
        """A sink adds exp(sink) to its head's softmax denominator, exp(lse), so the keys keep sigmoid(lse - sink).

        The operator's own `learnable_sink` is not among the ports that every release has.
        """
        (sequences, queries, width), [heads] = attended.shape, sinks.shape
        kept = self.unary("Sigmoid", self.binary("Sub", self.transpose(lse, 0, 2, 1, 3), self.reshape(sinks, heads, 1)))
        by_head = self.reshape(self.cast(attended, "float32"), sequences, queries, heads, width // heads)
        return self.reshape(self.cast(self.binary("Mul", by_head, kept), attended.dtype), *attended.shape)
