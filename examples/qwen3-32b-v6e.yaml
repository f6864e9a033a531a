# Qwen3-32B on one TPU v6e host of 8 chips, with KV moved over ICI. Lowered for TPU, not run on one.
model: Qwen/Qwen3-32B
hardware: tpu-v6e
kv_transfer: ici
prefill: {workers: 1, tensor_parallel: 4}
decode: {workers: 1, tensor_parallel: 4}
slo: {ttft_ms: 2000, tpot_ms: 50}
