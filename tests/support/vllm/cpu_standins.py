"""A vLLM plugin for the tests alone, which lets the official CUDA wheel run on a CPU.

That wheel lacks the compiled CPU operators. These stand in for the few that a causal model
needs. The model runner, scheduler and front end stay vLLM's own.
"""

import sys
import weakref

import torch
from torch.nn.functional import scaled_dot_product_attention, silu


def write_cache(keys, values, key_pages, value_pages, slots, *_, **__):
    real = slots >= 0
    page, place = slots[real] // key_pages.shape[2], slots[real] % key_pages.shape[2]
    for new, pages in ((keys, key_pages), (values, value_pages)):
        pages[page, :, place] = new[: len(slots)][real]


def attend(
    query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, **options
):
    assert options["causal"]
    assert not options["softcap"]
    assert options["alibi_slopes"] is options["s_aux"] is None
    starts = query_start_loc.tolist()
    for start, end, length, pages in zip(
        starts, starts[1:], seq_lens.tolist(), block_table, strict=False
    ):
        if start < end:
            used = pages[: (length - 1) // key_cache.shape[2] + 1].long()
            keys, values = (
                torch.cat(cache[used].unbind(), dim=1)[None, :, :length]
                for cache in (key_cache, value_cache)
            )
            back = torch.arange(length - (end - start), length)[:, None] - torch.arange(length)
            window = length if options["sliding_window"] == -1 else options["sliding_window"]
            visible = (back >= 0) & (back < window)
            queries = query[None, start:end].transpose(1, 2)
            output[start:end] = scaled_dot_product_attention(
                queries, keys, values, visible, scale=options["scale"], enable_gqa=True
            )[0].transpose(0, 1)


def mix_experts(output, states, gate_up, down, bias, down_bias, weights, ids, activation, *_):
    assert (bias, down_bias, activation) == (None, None, "silu")
    gate, up = torch.einsum("nd,nkfd->nkf", states, gate_up[ids.long()]).chunk(2, -1)
    output[:] = torch.einsum("nkf,nkdf,nk->nd", silu(gate) * up, down[ids.long()], weights)


def accept_integer_masks():
    """Some of vLLM's Triton kernels make masks that the interpreter does not take for booleans."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle, tl

    for name, place in (("create_masked_load", 2), ("create_masked_store", 3)):
        original = getattr(InterpreterBuilder, name)

        def with_boolean_mask(*args, original=original, place=place, **kwargs):
            mask = TensorHandle(args[place].data != 0, tl.int1)
            return original(*args[:place], mask, *args[place + 1 :], **kwargs)

        setattr(InterpreterBuilder, name, with_boolean_mask)


def count_live_requests():
    """A gauge of the request states that the front end has not freed."""
    from prometheus_client import Gauge
    from vllm.v1.engine.output_processor import RequestState

    live, construct = weakref.WeakSet(), RequestState.__init__

    def counted(self, *args, **kwargs):
        live.add(self)
        construct(self, *args, **kwargs)

    RequestState.__init__ = counted
    Gauge("test_live_requests", count_live_requests.__doc__).set_function(lambda: len(live))


def allow_async_scheduling():
    """It is the default on a GPU, and the CPU platform turns it off even when it is asked for."""
    from vllm.platforms.cpu import CpuPlatform

    update = CpuPlatform.check_and_update_config

    def keeping_async(config):
        update(config)
        config.scheduler_config.async_scheduling = True

    if "--async-scheduling" in sys.argv:
        CpuPlatform.check_and_update_config = staticmethod(keeping_async)


def cut_tail(logits, k, p, **_):
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

    return logits.copy_(apply_top_k_top_p_pytorch(logits, k, p))


def register():
    from vllm import _cpu_ops
    from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding
    from vllm.v1.sample.ops import topk_topp_sampler

    torch.ops._C.init_cpu_memory_env = lambda _: None
    _cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    _cpu_ops.cpu_attn_reshape_and_cache = write_cache
    _cpu_ops.cpu_attention_with_kv_cache = attend
    _cpu_ops.cpu_topk_topp_exact = cut_tail
    topk_topp_sampler.apply_top_k_top_p_triton = cut_tail  # 0.35's, which no interpreter can run
    _cpu_ops.cpu_prepack_moe_weight = lambda weight, _: weight
    _cpu_ops.cpu_fused_moe = mix_experts
    RotaryEmbedding.forward_cpu = RotaryEmbedding.forward_native
    accept_integer_masks()
    allow_async_scheduling()
    count_live_requests()
