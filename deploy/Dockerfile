# From the repository's root:
#   docker build -f deploy/Dockerfile --target cpu -t ekiden:0.1.0-cpu .
#   docker build -f deploy/Dockerfile --target tpu -t ekiden:0.1.0-tpu .
#
# Ray refuses a node whose Ray or Python differs from the head's, to the patch. So both targets
# have one base, and helm/ekiden/Chart.yaml names both versions.
FROM python:3.12.12-slim-bookworm@sha256:593bd06efe90efa80dc4eee3948be7c0fde4134606dd40d8dd8dbcade98e669c AS base
ENV PYTHONUNBUFFERED=1 RAY_USAGE_STATS_ENABLED=0
RUN useradd --create-home --uid 1000 ekiden
WORKDIR /home/ekiden
EXPOSE 8000
CMD ["ekiden", "--help"]

# No virtual environment: KubeRay starts `ray` from a login shell, which resets PATH.
FROM base AS tpu
RUN --mount=target=/source \
    pip install --no-cache-dir --constraint /source/constraints.txt "/source[tpu]"
USER 1000

FROM base AS cpu
RUN --mount=target=/source \
    pip install --no-cache-dir --constraint /source/constraints.txt /source
USER 1000
