# A router and both pools on this machine's CPU, with no Ray. The config is deploy/compose/ekiden.yaml.
#   docker compose up --build --scale decode=2
name: ekiden

x-ekiden: &ekiden
  build: {context: ., dockerfile: deploy/Dockerfile, target: cpu}
  init: true
  restart: unless-stopped
  stop_grace_period: 130s  # longer than drain_timeout_s and shutdown_grace_s
  cap_drop: [ALL]
  security_opt: [no-new-privileges]
  volumes:
    - ./deploy/compose:/etc/ekiden:ro  # the folder, so that an editor may replace the file
    - home:/home/ekiden  # the weights, the compile cache, and the cluster secret that is made on first use

services:
  router:
    <<: *ekiden
    command: ekiden router --config /etc/ekiden/ekiden.yaml
    ports: ["127.0.0.1:8000:8000"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/ready')"]
      interval: 5s
      start_period: 10m

  prefill:
    <<: *ekiden
    command: ekiden worker --role prefill --config /etc/ekiden/ekiden.yaml --host 0.0.0.0 --port 7000

  decode:
    <<: *ekiden
    command: ekiden worker --role decode --config /etc/ekiden/ekiden.yaml --host 0.0.0.0 --port 7000

volumes:
  home:
