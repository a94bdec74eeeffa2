"""CANN's operators on the CPU, with their limits on Atlas A2, written from Huawei's documents and not from lmkiln.

Each takes its ports and attributes by name. Sums are float32, and each result is rounded once.
"""

import torch
import torch.nn.functional as F

from tests.support.ascend.prototypes import require

ATTRIBUTE_TYPES = {
    0: torch.float32,
    1: torch.float16,
    2: torch.int8,
    3: torch.int32,
    10: torch.uint64,
    12: torch.bool,
    27: torch.bfloat16,
}
LARGEST = 2**31 - 1


def alike(*tensors):
    """No operator promotes types."""
    require(len({x.dtype for x in tensors if x is not None}) == 1, "the operands' types differ")
    return tensors[0].dtype


def elementwise(function):
    def operator(x1, x2):
        alike(x1, x2)
        return function(x1, x2)

    return operator


def gather(x, indices, axis, batch_dims, is_preprocessed, negative_index_support):
    require(batch_dims == 0 and indices.min() >= 0 and indices.max() < x.shape[axis], "an index is out of range")
    return x[(slice(None),) * int(axis) + (indices.long(),)]


def reshape(x, shape, axis, num_axes):
    require((axis, num_axes) == (0, -1), "only whole shapes are replaced here")
    return x.reshape(shape.tolist())


def slice_(x, offsets, size):
    for axis, (start, count) in enumerate(zip(offsets.tolist(), size.tolist(), strict=True)):
        x = x.narrow(axis, start, x.shape[axis] - start if count == -1 else count)
    return x


def split(x, size_splits, split_dim, num_split):
    require(num_split == len(size_splits), "num_split is wrong")
    return x.split(size_splits.tolist(), int(split_dim))


def concat(concat_dim, N, **parts):
    require(len(parts) == N, "N is wrong")
    alike(*parts.values())
    return torch.cat([parts[f"x{index}"] for index in range(N)], int(concat_dim))


def select(condition, **branches):
    alike(*branches.values())
    return torch.where(condition, branches["then"], branches["else"])


def biased(y, bias):
    require(bias is None or bias.shape == y.shape[1:], "the bias must be [N]")
    return y if bias is None else y + bias.float()


def matmul(x1, x2, transpose_x1, transpose_x2, offset_x, bias=None):
    dtype = alike(x1, x2, bias)
    return biased((x1.T if transpose_x1 else x1).float() @ (x2.T if transpose_x2 else x2).float(), bias).to(dtype)


def weight_quant_matmul(
    x, weight, antiquant_scale, antiquant_offset, antiquant_group_size, dtype, inner_precise, bias=None, **transposes
):
    (k, n), group = weight.shape, antiquant_group_size
    require(not any(transposes.values()) and dtype == -1, "only the plain form is written here")
    require(max(k, n) <= 65535, "K and N must be at most 65535")
    require(group == 0 or (group % 32 == 0 and 32 <= group < k), "a group must be a multiple of 32 below K")
    require(antiquant_scale.shape == antiquant_offset.shape == (-(-k // (group or k)), n), "the scales are misshapen")
    alike(x, antiquant_scale, antiquant_offset)
    require(bias is None or bias.dtype == (torch.float16 if x.dtype == torch.float16 else torch.float32), "bias type")
    rows = torch.arange(k) // (group or k)
    restored = (weight.to(x.dtype) + antiquant_offset[rows]) * antiquant_scale[rows]
    return biased(x.float() @ restored.float(), bias).to(x.dtype)


def dynamic_quant(x, dst_type):
    require(x.ndim >= 2, "x must have two axes or more")
    scale = x.float().abs().amax(-1) / 127
    return (x.float() / scale[..., None]).round().to(ATTRIBUTE_TYPES[dst_type]), scale


def quant_matmul(x1, x2, scale, pertoken_scale, dtype, transpose_x1, transpose_x2, bias=None):
    require(max(x1.shape[-1], x2.shape[-1]) <= 65535, "a last axis must be at most 65535")
    sums = (x1.T if transpose_x1 else x1).double() @ (x2.T if transpose_x2 else x2).double().contiguous()
    require((pertoken_scale.shape, scale.shape) == (sums.shape[:1], sums.shape[1:]), "the scales are misshapen")
    require(bias is None or bias.dtype in (torch.float32, ATTRIBUTE_TYPES[dtype]), "the bias has the wrong type")
    return biased(sums.float() * scale * pertoken_scale[:, None], bias).to(ATTRIBUTE_TYPES[dtype])


def rms_norm(x, gamma, epsilon):
    require(gamma.shape == x.shape[-1:], "gamma must match the last axis")
    rstd = (x.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (x.float() * rstd * gamma.float()).to(alike(x, gamma)), rstd


def add_rms_norm(x1, x2, gamma, epsilon):
    alike(x1, x2)
    return *rms_norm(x1 + x2, gamma, epsilon), x1 + x2


def layer_norm(x, normalized_shape, gamma, beta, epsilon):
    require(normalized_shape.tolist() == list(gamma.shape) == [x.shape[-1]], "only the last axis is written here")
    variance, mean = torch.var_mean(x.float(), -1, correction=0, keepdim=True)
    rstd = (variance + epsilon).rsqrt()
    return ((x.float() - mean) * rstd * gamma.float() + beta.float()).to(alike(x, gamma, beta)), mean, rstd


def swiglu(x, dim):
    a, b = x.float().chunk(2, dim)
    return (a * a.sigmoid() * b).to(x.dtype)


def rotary(x, cos, sin, mode):
    require(mode == 0 and x.ndim == 4 and x.shape[3] % 2 == 0 and x.shape[3] < 896, "D must be even and below 896")
    require(cos.shape == sin.shape == (1, x.shape[1], 1, x.shape[3]), "cos and sin must be [1, S, 1, D]")
    require(max(x.shape[0], x.shape[2]) < 1000, "B and N must be below 1000")
    first, second = x.float().chunk(2, -1)
    return (x.float() * cos + torch.cat([-second, first], -1) * sin).to(alike(x, cos, sin))


def scatter(var, indices, updates, use_locking):
    alike(var, updates)
    require(updates.shape == indices.shape[:-1] + var.shape[indices.shape[-1] :], "the updates are misshapen")
    require((indices >= 0).all(), "an index is negative")
    var[tuple(indices.long().T)] = updates
    return var


def attention(query, key0, value0, num_heads, num_key_value_heads, scale, block_size, **rest):
    (batch, queries, width), table = query.shape, rest.get("block_table")
    size, kv_heads = width // num_heads, num_key_value_heads or num_heads
    require(rest["input_layout"] == "BSH", "only BSH is written here")
    require(size % 16 == 0 and size <= 512 and num_heads <= 256, "D or N is out of range")
    require(num_heads % kv_heads == 0 and num_heads // kv_heads <= 64, "N / KV_N must be a whole number up to 64")
    require(key0.shape == value0.shape and key0.shape[2] == kv_heads * size <= 65535, "the keys are misshapen")
    lengths, span = [key0.shape[1]] * batch, key0.shape[1]
    if table is not None:
        lengths, span = rest["actual_seq_lengths_kv"].tolist(), table.shape[1] * block_size
        require(key0.shape[1] == block_size <= 512 and block_size % (16 if queries == 1 else 128) == 0, "block_size")
        require(len(table) == len(lengths) == batch and max(lengths) <= span, "the block table is misshapen")
        require(sum(-(-length // block_size) for length in lengths) <= len(key0), "the blocks outnumber the cache's")

    results, lse = [], []
    for index, length in enumerate(lengths):
        blocks = [index] if table is None else table[index, : -(-length // block_size)].long()
        k, v = (x[blocks].reshape(-1, kv_heads, size)[:length].float() for x in (key0, value0))
        scores = torch.einsum("qhgd,khd->hgqk", query[index].float().view(queries, kv_heads, -1, size), k) * scale
        scores = scores.masked_fill(_hidden(rest, (batch, queries, span), index, length), -torch.inf)
        results.append(torch.einsum("hgqk,khd->qhgd", scores.softmax(-1), v))
        lse.append(scores.logsumexp(-1).view(num_heads, queries, 1))
    attended = torch.stack(results).reshape(query.shape).to(alike(query, key0, value0))
    return attended, torch.stack(lse) if rest["softmax_lse_flag"] else torch.zeros(1)


def _hidden(settings, sizes, index, length):
    (batch, queries, span), mask = sizes, settings.get("atten_mask")
    mode = settings["sparse_mode"] if queries > 1 else 0  # one query ignores it
    if mode == 3:
        require(mask is not None and mask.equal(torch.ones(2048, 2048).triu(1).to(mask.dtype)), "not the triangle")
        return torch.arange(length) > torch.arange(length - queries, length)[:, None]
    require(mode == 0 and settings["pre_tokens"] == settings["next_tokens"] == LARGEST, "no band is written here")
    if mask is None:
        return torch.tensor(False)
    require(mask.shape[:3] == (batch, 1, queries) and mask.shape[3] >= span, "the mask must be [B, 1, Q_S, KV_S]")
    return mask[index, 0, :, :length].bool()


def gather_elements(x, index, dim):
    require(index.min() >= 0 and index.max() < x.shape[dim], "an index is out of range")
    return x.gather(dim, index.long())


def gating(x, k, k_group, group_count, group_select_mode, renorm, norm_type, out_flag, bias=None, **scaling):
    size = x.shape[1] // group_count
    require(x.shape[1] % group_count == 0 and size > 2 and -(-size // 32) * 32 * group_count <= 2048, "the groups")
    require(k_group <= group_count and k <= size * k_group and renorm == 0, "k, k_group or renorm is out of range")
    require(group_select_mode == 1 and out_flag, "only this form is written here")
    scores = x.float().sigmoid() if norm_type else x.float().softmax(1)
    keys = (scores if bias is None else scores + bias.to(alike(x, bias))).unflatten(1, (group_count, size))
    best = keys.topk(2).values.sum(2).topk(k_group).indices
    closed = torch.ones(keys.shape[:2], dtype=torch.bool).scatter_(1, best, False)
    experts = keys.masked_fill(closed[..., None], -torch.inf).flatten(1).topk(k).indices
    y = scores.gather(1, experts)
    y = y / (y.sum(1, keepdim=True) + scaling["eps"]) if norm_type else y
    return (y * scaling["routed_scaling_factor"]).to(x.dtype), experts.int(), scores


def init_routing(x, expert_idx, expert_num, active_expert_range, **modes):
    plain = {"active_num": -1, "expert_capacity": -1, "drop_pad_mode": 0, "quant_mode": -1, "row_idx_type": 0}
    counting = {"expert_tokens_num_type": 1, "expert_tokens_num_flag": True}
    require(modes == plain | counting and active_expert_range == [0, expert_num], "only this form is written here")
    require(len(x) == len(expert_idx) and x.ndim == expert_idx.ndim == 2, "the inputs are misshapen")
    require(expert_idx.min() >= 0 and expert_idx.max() < expert_num <= 10240, "an expert is out of range")
    order = expert_idx.flatten().argsort(stable=True)
    counts, undefined = expert_idx.flatten().bincount(minlength=expert_num), torch.full(order.shape, torch.nan)
    return x[order // expert_idx.shape[1]], order.argsort().int(), counts, undefined


def grouped_matmul(x0, weight0, group_list, dtype, bias0, offset0, scale0, per_token_scale=None, **rest):
    scale, offset = rest.pop("antiquant_scale0"), rest.pop("antiquant_offset0")
    plain = {"transpose_weight": False, "transpose_x": False, "act_type": 0, "tuning_config": [0]}
    counts = group_list if (is_counts := rest.pop("group_list_type")) else group_list.diff(prepend=torch.tensor([0]))
    require(rest == plain | {"split_item": 3, "group_type": 0}, "only this form is written here")
    require(not is_counts or len(counts) > 1, "a list of counts must have two or more")
    require(not bias0.numel() and not offset0.numel(), "no bias is written here")
    experts, k, n = weight0.shape
    require(len(counts) == experts <= 1024 and counts.sum() <= len(x0), "the groups do not fit")
    require(x0.shape[1] == k and max(k, n) <= 65535, "K or N is out of range")
    result = x0.dtype
    if x0.dtype == torch.int8:
        result = {0: torch.float16, 1: torch.bfloat16}[dtype]
        require(scale0.dtype == {0: torch.float32, 1: torch.bfloat16}[dtype], "the scales' type is not the result's")
        require(scale0.shape == (experts, n) and not scale.numel(), "the scales are misshapen")
        x0, weight0 = x0 * per_token_scale[:, None], weight0 * scale0[:, None].float()
    elif weight0.dtype == torch.int8:
        groups = scale.shape[1]
        require(scale.shape == offset.shape == (experts, groups, n) and k % groups == 0, "the scales are misshapen")
        require(not offset.any(), "with groups, only symmetric codes are supported")
        weight0 = weight0.to(alike(x0, scale, offset)) * scale.repeat_interleave(k // groups, 1)
    else:
        alike(x0, weight0)
    runs = x0[: counts.sum()].float().split(counts.tolist())
    y = torch.cat([rows @ weight.float() for rows, weight in zip(runs, weight0, strict=True)])
    return F.pad(y, (0, 0, 0, len(x0) - len(y)), value=torch.nan).to(result)  # the other rows are never written


OPERATORS = {
    "Add": elementwise(torch.add),
    "AddRmsNorm": add_rms_norm,
    "Cast": lambda x, dst_type: x.to(ATTRIBUTE_TYPES[dst_type]),
    "ConcatV2": concat,
    "Cos": lambda x: x.cos(),
    "DynamicQuant": dynamic_quant,
    "Equal": elementwise(torch.eq),
    "Fill": lambda dims, value: value.expand(dims.tolist()),
    "FusedInferAttentionScore": attention,
    "GatherElements": gather_elements,
    "GatherV2": gather,
    "GeluV2": lambda x, approximate: F.gelu(x, approximate=approximate),
    "Greater": elementwise(torch.gt),
    "GroupedMatmul": grouped_matmul,
    "LayerNormV4": layer_norm,
    "LessEqual": elementwise(torch.le),
    "LogicalOr": elementwise(torch.logical_or),
    "MatMulV2": matmul,
    "Maximum": elementwise(torch.maximum),
    "Minimum": elementwise(torch.minimum),
    "MoeGatingTopK": gating,
    "MoeInitRoutingV3": init_routing,
    "Mul": elementwise(torch.mul),
    "Pad": lambda x, paddings: F.pad(x, paddings.flip(0).flatten().tolist()),
    "QuantBatchMatmulV3": quant_matmul,
    "RealDiv": elementwise(torch.div),
    "ReduceSum": lambda x, axes, keep_dims: x.sum(axes.tolist(), keepdim=keep_dims),
    "Reshape": reshape,
    "RmsNorm": rms_norm,
    "RotaryPositionEmbedding": rotary,
    "ScatterNdUpdate": scatter,
    "SelectV2": select,
    "Sigmoid": lambda x: x.sigmoid(),
    "Sin": lambda x: x.sin(),
    "Slice": slice_,
    "SplitV": split,
    "Sub": elementwise(torch.sub),
    "SwiGlu": swiglu,
    "Transpose": lambda x, perm: x.permute(perm.tolist()),
    "WeightQuantBatchMatmulV2": weight_quant_matmul,
}
