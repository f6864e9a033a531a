# One worker on a CPU: the least memory, and the quickest start.
model: HuggingFaceTB/SmolLM2-135M-Instruct
prefill: {workers: 0}
