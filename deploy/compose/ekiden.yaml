# The config of docker-compose.yml. `--scale` decides the number of workers.
model: HuggingFaceTB/SmolLM2-135M-Instruct
hardware: cpu
host: 0.0.0.0
# Compose publishes the port on loopback only. To open it further, set api_keys and cluster_secret instead.
allow_no_keys: true
worker_addresses: ["prefill:7000", "decode:7000"]
