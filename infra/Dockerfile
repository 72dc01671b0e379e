# One image for the head and every worker: docker build -f infra/Dockerfile -t convert-fleet .
FROM python:3.11-slim-bookworm

# KubeRay's probes call wget. Ray's cluster launcher needs the others.
RUN apt-get update \
    && apt-get install -y --no-install-recommends openssh-client procps rsync wget \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 fleet

# Add rtx only to an image that stays with you: TensorRT-RTX may not be redistributed.
ARG EXTRAS=hub,tensorrt

WORKDIR /app
COPY pyproject.toml constraints.txt README.md ./
COPY pipeline pipeline
RUN pip install --no-cache-dir --constraint constraints.txt ".[${EXTRAS}]"

# Last, so that a change to the zoo installs nothing again.
COPY jobs jobs
COPY configs configs

# The CUDA libraries come as wheels; the container runtime mounts the host's driver.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    RAY_USAGE_STATS_ENABLED=0 \
    HF_HUB_DISABLE_TELEMETRY=1 \
    PYTHONUNBUFFERED=1
USER 1000
CMD ["convert-fleet", "--help"]
