"""The examples in each command's help."""

EXAMPLES = {
    "": (
        "quantize Qwen/Qwen3-8B --bpw 3.5,4.5,5.5 -o out",
        "eval out",
        "push out me/Qwen3-8B",
    ),
    "quantize": (
        "quantize Qwen/Qwen3-8B --bpw 4.5 -o out",
        "quantize Qwen/Qwen3-8B --bpw 3.5,4.5,5.5 --effort best -o out",
        "quantize Qwen/Qwen3-8B --runtime llama.cpp --base-gguf llama.cpp --size 4GB -o out",
    ),
    "plan": ("plan Qwen/Qwen3-8B --dry-run", "plan Qwen/Qwen3-8B --bpw 3,4,5 -o plan.json"),
    "imatrix": ("imatrix Qwen/Qwen3-8B --dataset chats.jsonl -o imatrix.gguf",),
    "eval": (
        "eval out",
        "eval out/4.5bpw theirs.gguf --base Qwen/Qwen3-8B -o kl.json",
        "eval out --tasks hellaswag,gsm8k --limit 500",
    ),
    "check": ("check out", "check out --runtime vllm --tensor-parallel 2"),
    "export": ("export out --format compressed-tensors -o out-ct",),
    "inspect": ("inspect out", "inspect theirs.gguf"),
    "push": ("push out me/Qwen3-8B-4.5bpw --private",),
}
