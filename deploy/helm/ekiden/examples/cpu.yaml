# A small model on CPU nodes, to try the chart with no TPU quota.
config:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  hardware: cpu
  prefill: {workers: 1}
  decode: {workers: 2}
