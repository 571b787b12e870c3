"""The memory model: what verl, FSDP and vLLM hold on one GPU."""
