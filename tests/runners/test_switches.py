"""The list of torch's switches against the torch that is installed."""

import operator
import re

import pytest
import torch

from tune_sgd.training.switches import GETTER_OF, Switches

#: Setters that `GETTER_OF` lacks, by the reason. Each word is a pattern for a whole name.
EXCUSED = {
    "restored by code of their own, which test_warm.py tries": """
        _set_fp32_precision_setter set_autocast_dtype set_autocast_enabled set_anomaly_enabled
        _set_deterministic_algorithms set_default_device set_flush_denormal
    """,
    "other ways to set a switch that is restored": """
        _set_default_dtype _set_float32_matmul_precision _set_grad_enabled _set_warnAlways
        _?set_default_tensor_type set_deterministic_debug_mode set_autocast_(cpu|gpu)_.*
    """,
    "change only what is printed": """
        set_printoptions set_vital _set_backcompat_.*_warn _set_warn_(on|deprecated)_.*
        _set_print_stack_traces_on_fatal_signal
    """,
    "for devices on which no replica trains": "set_autocast_(ipu|xla)_.*",
    "torch lets a process set it only once": "set_num_interop_threads",
    "every run seeds the generators": "set_rng_state",
    "has no getter, and acts only while a CUDA graph is captured": """
        _set_override_stale_capture_stream
    """,
    "act on one tensor, storage, thread or loader": """
        _set_conj _set_neg _set_tensor_metadata _set_throw_on_mutable_data_ptr _set_storage_.*
        _set_thread_name _set_worker_.*
    """,
    "private, or set by a context manager that resets them": """
        _set_cached_tensors_enabled _set_default_mobile_cpu_allocator _set_dispatch_mode
        _set_dtensor_allow_implicit_replication _set_fwd_grad_enabled _set_generator_metaclass
        _set_graph_exec_group _set_meta_in_tls_dispatch_include _set_only_lift_cpu_tensors
        _set_should_use_format_with_string_table _set_skip_next_torch_function
        _set_torch_function_state _set_tracing_state _set_value_trace
    """,
}


#: A second value for the listed switches that are no flags.
OTHER_VALUE = {
    "set_default_dtype": torch.float64,
    "set_float32_matmul_precision": "medium",
    "set_num_threads": torch.get_num_threads() + 1,
    "_C._set_autograd_fallback_mode": "nothing",
    "_C._set_cudnn_depthwise_kernel": "native",
    "_C._cuda_set_cudnn_benchmark_limit": 3,
}
#: Their other values need certain hardware, or differ between versions of torch.
NOT_FLIPPED = re.compile(
    "preferred_backend|cpu_allow_fp16|onednn_allow_tf32|qengine|priority_order|sm_carveout"
)


def found(name):
    try:
        return operator.attrgetter(name)(torch)
    except AttributeError:
        return None


def test_every_setter_of_torchs_is_listed_or_excused():
    listed = {name.rpartition(".")[2] for name in GETTER_OF}
    excused = re.compile("|".join(" ".join(EXCUSED.values()).split()))
    owners = torch, torch._C, torch.backends.mha, torch.__future__
    setters = {name for owner in owners for name in dir(owner) if re.match("_?set_", name)}
    assert "_set_cudnn_benchmark" in setters
    assert {name for name in setters - listed if not excused.fullmatch(name)} == set()


def test_every_listed_setter_that_this_torch_has_comes_with_its_getter():
    assert [name for name, getter in GETTER_OF.items() if found(name) and not found(getter)] == []


@pytest.mark.parametrize(
    "setter", [name for name in GETTER_OF if found(name) and not NOT_FLIPPED.search(name)]
)
def test_a_listed_switch_is_put_back(setter):
    get = found(GETTER_OF[setter])
    before = get()
    flags = before if isinstance(before, tuple) else [before]
    others = [OTHER_VALUE[setter]] if setter in OTHER_VALUE else [not flag for flag in flags]
    switches = Switches()
    try:
        found(setter)(*others)
        changed = get()
    finally:
        switches.restore()
    assert changed != before
    assert get() == before
