"""The part of ggml's C interface that we use: its structures, and one table of its functions."""

import ctypes
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from typing import Any

# ggml calls this after each operation, and ends the graph if it returns true.
AbortCallback = ctypes.CFUNCTYPE(c_bool, c_void_p)
# ggml calls this to upload a weight, with the back end, the weight, its copy and the graph.
CopyCallback = ctypes.CFUNCTYPE(c_bool, c_void_p, c_void_p, c_void_p, c_void_p, c_void_p)


class TensorHeader(ctypes.Structure):
    """The first fields of `ggml_tensor`, for which ggml has no accessors."""

    _fields_ = (
        ("type", c_int),
        ("buffer", c_void_p),
        ("ne", c_int64 * 4),
        ("nb", c_size_t * 4),
        ("op", c_int),
        ("op_params", c_int * 16),
        ("flags", c_int),
        ("src", c_void_p * 10),
    )


class InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


class GgufParams(ctypes.Structure):
    _fields_ = (("no_alloc", c_bool), ("ctx", c_void_p))


class DeviceProperties(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("description", c_char_p),
        ("memory_free", c_size_t),
        ("memory_total", c_size_t),
        ("type", c_int),
        ("device_id", c_char_p),
        ("caps", c_bool * 16),
    )


C_TYPES: dict[str, Any] = {
    "-": None,
    "p": c_void_p,
    "s": c_char_p,
    "b": c_bool,
    "i": c_int,
    "l": c_int64,
    "z": c_size_t,
    "f": c_float,
    "L": POINTER(c_int64),
    "I": InitParams,
    "G": GgufParams,
}

# A signature is "result:arguments", in the letters above.
GGML_FUNCTIONS = {
    "init": "p:I",
    "free": "-:p",
    "get_mem_buffer": "p:p",
    "used_mem": "z:p",
    "tensor_overhead": "z:",
    "graph_overhead_custom": "z:zb",
    "new_graph_custom": "p:pzb",
    "build_forward_expand": "-:pp",
    "graph_n_nodes": "i:p",
    "graph_node": "p:pi",
    "new_tensor_4d": "p:pillll",
    "nbytes": "z:p",
    "get_data": "p:p",
    "is_quantized": "b:i",
    "op_desc": "s:p",
    "set_abort_callback": "p:p",
    "type_name": "s:i",
    "set_input": "-:p",
    "set_output": "-:p",
    "prec_set_acc": "b:pi",
    **dict.fromkeys(("argmax", "cont", "cumsum", "exp", "geglu", "log", "relu"), "p:pp"),
    **dict.fromkeys(("sigmoid", "step", "sum_rows", "tanh", "transpose"), "p:pp"),
    **dict.fromkeys(("add", "sub", "mul", "div", "cpy", "get_rows", "mul_mat"), "p:ppp"),
    **dict.fromkeys(("geglu_split", "swiglu_split"), "p:ppp"),
    "argsort": "p:ppi",
    "cast": "p:ppi",
    "clamp": "p:ppff",
    "concat": "p:pppi",
    "custom_4d": "p:pillllpipip",
    "flash_attn_ext": "p:pppppfff",
    "mul_mat_id": "p:pppp",
    "permute": "p:ppiiii",
    "pool_2d": "p:ppiiiiiff",
    "repeat_4d": "p:ppllll",
    "reshape_4d": "p:ppllll",
    "rms_norm": "p:ppf",
    "rope_ext": "p:ppppiiiffffff",
    "scale": "p:ppf",
    "set_rows": "p:pppp",
    "soft_max_ext": "p:pppff",
    "top_k": "p:ppi",
    "view_2d": "p:ppllzz",
    "view_4d": "p:ppllllzzzz",
    "backend_load": "p:s",
    "backend_load_all_from_path": "-:s",
    "backend_register": "-:p",
    "backend_reg_by_name": "p:s",
    "backend_reg_get_proc_address": "p:ps",
    "backend_reg_name": "s:p",
    "backend_dev_count": "z:",
    "backend_dev_get": "p:z",
    "backend_dev_name": "s:p",
    "backend_dev_type": "i:p",
    "backend_dev_get_props": "-:pp",
    "backend_dev_backend_reg": "p:p",
    "backend_dev_buffer_type": "p:p",
    "backend_dev_host_buffer_type": "p:p",
    "backend_dev_init": "p:ps",
    "backend_dev_supports_op": "b:pp",
    "backend_graph_compute": "i:pp",
    "backend_synchronize": "-:p",
    "backend_free": "-:p",
    "backend_buft_name": "s:p",
    "backend_buft_alloc_buffer": "p:pz",
    "backend_buft_get_alloc_size": "z:pp",
    "backend_alloc_ctx_tensors_from_buft": "p:pp",
    "backend_cpu_buffer_from_ptr": "p:pz",
    "backend_buffer_clear": "-:pi",
    "backend_buffer_free": "-:p",
    "backend_buffer_set_usage": "-:pi",
    "backend_view_init": "i:p",
    "backend_tensor_alloc": "i:ppp",
    "backend_tensor_copy": "-:pp",
    "backend_tensor_copy_async": "-:pppp",
    "backend_tensor_get": "-:ppzz",
    "backend_tensor_get_async": "-:pppzz",
    "backend_tensor_memset": "-:pizz",
    "backend_tensor_set": "-:ppzz",
    "backend_tensor_set_async": "-:pppzz",
    "backend_sched_new": "p:ppizbb",
    "backend_sched_free": "-:p",
    "backend_sched_reset": "-:p",
    "backend_sched_reserve": "b:pp",
    "backend_sched_reserve_size": "-:ppp",
    "backend_sched_alloc_graph": "b:pp",
    "backend_sched_graph_compute_async": "i:pp",
    "backend_sched_synchronize": "-:p",
    "backend_sched_get_tensor_backend": "p:pp",
    "backend_sched_set_copy_callback": "-:ppp",
    "backend_sched_set_tensor_backend": "-:ppp",
}
GGUF_FUNCTIONS = {
    "init_from_file": "p:sG",
    "free": "-:p",
    "get_data_offset": "z:p",
    "get_n_kv": "l:p",
    "get_key": "s:pl",
    "get_kv_type": "i:pl",
    "get_val_data": "p:pl",
    "get_val_str": "s:pl",
    "get_arr_type": "i:pl",
    "get_arr_n": "z:pl",
    "get_arr_data": "p:pl",
    "get_n_tensors": "l:p",
    "get_tensor_name": "s:pl",
    "get_tensor_ne": "L:pl",
    "get_tensor_offset": "z:pl",
    "get_tensor_size": "z:pl",
    "get_tensor_type": "i:pl",
}
