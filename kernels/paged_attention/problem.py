"""Grouped-query attention for one new token of each sequence, over a paged KV cache."""

import torch
from torch import nn

PAGE = 16  # tokens


class Model(nn.Module):
    def forward(self, q, k_cache, v_cache, block_table, lengths):
        out = torch.zeros_like(q)  # an empty slot of the batch has the length 0
        for sequence, length in enumerate(lengths.tolist()):
            if length:
                pages = block_table[sequence, : (length + PAGE - 1) // PAGE]
                k = k_cache[pages].flatten(0, 1)[:length].transpose(0, 1)
                v = v_cache[pages].flatten(0, 1)[:length].transpose(0, 1)
                groups = q[sequence].unflatten(0, (len(k), -1))  # the query heads of each KV head
                out[sequence] = nn.functional.scaled_dot_product_attention(groups, k, v).flatten(0, 1)
        return out


def get_inputs(batch=16, table=256, pages=8192, heads=32, kv_heads=8, dim=128, dtype=torch.bfloat16):
    """`table` is the most pages of one sequence, and `pages` those of the whole cache."""
    # Most sequences are short and a few are long, in any order. The total is steady from draw to draw.
    shares = ((torch.randperm(batch) + 1) / batch) ** 2
    lengths = ((shares * table * PAGE).long() - torch.randint(PAGE, [batch])).clamp(min=0)
    # Pages lie anywhere in the cache. Where it is too small, sequences share some, as with a common prefix.
    is_used = torch.arange(table) * PAGE < lengths[:, None]
    block_table = torch.randperm(pages)[(is_used.flatten().cumsum(0) % pages).view(batch, table)] * is_used
    caches = [torch.randn(pages, PAGE, kv_heads, dim, dtype=dtype) for _ in range(2)]
    return [torch.randn(batch, heads, dim, dtype=dtype), *caches, block_table.int(), lengths.int()]


def get_init_inputs():
    return []


def get_shapes(device):
    if device == "cpu":
        return [{"batch": 4, "table": 8, "pages": 32, "heads": 8, "kv_heads": 2, "dtype": torch.float32}]
    # The heads are those of Llama 3 8B. The weights give the shapes about equal shares of the time.
    return [
        {"batch": 1, "table": 512, "pages": 1024, "dtype": torch.bfloat16, "weight": 4},
        {"batch": 16, "table": 256, "pages": 2048, "dtype": torch.bfloat16, "weight": 2},
        {"batch": 64, "table": 128, "pages": 4096, "dtype": torch.bfloat16},
    ]


def get_ranges(device):
    if device == "cpu":
        return {"batch": (1, 6), "table": (1, 8), "pages": (1, 32)}
    return {"batch": (1, 128), "table": (1, 512), "pages": (1, 8192)}
