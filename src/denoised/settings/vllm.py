"""What to write in place of the flags of `vllm serve`, for the message on an unknown flag."""

_ADVICE = {
    "leave it out, as a context grows with its request; -c sets a fixed length": "--max-model-len",
    "use --alias": "--served-model-name",
    "use --max-concurrent": "--max-num-seqs",
    "use --n-ubatch": "--max-num-batched-tokens",
    "use --memory-safety-margin-mb": "--gpu-memory-utilization",
    "use --tensor-split; every GPU is used by default": (
        "-tp -pp --tensor-parallel-size --pipeline-parallel-size"
    ),
    "use --n-cpu-moe or -ngl; what does not fit goes to the host by default": "--cpu-offload-gb",
    "use --kv-events and --kv-events-topic": "--kv-events-config",
    "use --ssl-key-file and --ssl-cert-file": "--ssl-keyfile --ssl-certfile",
    "use --cors-origin": "--allowed-origins",
    "use --api-prefix": "--root-path",
    "use --max-images": "--limit-mm-per-prompt",
    "use --chat-template-kwargs": "--default-chat-template-kwargs",
    "choose the file, as in -hf NAME:Q8_0": "-q --quantization --dtype",
    "leave it out, as that needs no flag here": (
        "--enable-prefix-caching --enable-chunked-prefill --enable-auto-tool-choice "
        "--tool-call-parser --reasoning-parser --trust-remote-code --enforce-eager --tokenizer"
    ),
}


def advice_on(flag: str) -> str | None:
    for advice, flags in _ADVICE.items():
        if flag.replace("_", "-") in flags.split():
            return f"it is vLLM's: {advice}"
    return None
