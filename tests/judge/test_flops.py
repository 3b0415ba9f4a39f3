import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from evolve.fitness.judge.timing import flops

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(("causal", "keys", "scores"), [(False, 4, 16), (True, 4, 10), (True, 2, 7)])
def test_a_causal_attention_counts_only_the_scores_that_it_needs(causal, keys, scores):
    query, key = torch.ones(1, 1, 4, 8), torch.ones(1, 1, keys, 8)

    def call():
        query @ torch.ones(8, 3)
        with sdpa_kernel(SDPBackend.MATH):
            scaled_dot_product_attention(query, key, key, is_causal=causal)

    assert sum(flops.by_operator(call).values()) == 2 * 4 * 8 * 3 + 2 * 2 * 8 * scores


@pytest.mark.parametrize("backend", [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION])
def test_grouped_queries_count_alike_in_a_fused_attention(backend):
    query, key = torch.ones(2, 4, 3, 8), torch.ones(2, 2, 5, 8)
    with sdpa_kernel(backend):
        counts = flops.by_operator(lambda: scaled_dot_product_attention(query, key, key, enable_gqa=True))
    assert sum(counts.values()) == 2 * 2 * (2 * 4 * 3 * 5 * 8)
