# The config of docker-compose.yml. `--scale` decides the number of workers.
model: HuggingFaceTB/SmolLM2-135M-Instruct
hardware: cpu
host: 0.0.0.0
allow_no_keys: true  # Compose publishes the port on loopback only. Set api_keys before you change that.
secrets_file: ~/secrets.yaml
worker_addresses: ["prefill:7000", "decode:7000"]
