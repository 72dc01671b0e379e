# One image for the head and every worker: docker build -f infra/Dockerfile -t convert-fleet .
FROM python:3.11-slim-bookworm

# KubeRay's probes call wget. Ray's cluster launcher needs the others.
RUN apt-get update \
    && apt-get install -y --no-install-recommends openssh-client procps rsync wget \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 fleet \
    && install --directory --owner fleet --group fleet /home/fleet/.ray

# Add rtx only to an image that stays with you: TensorRT-RTX may not be redistributed.
ARG EXTRAS=hub,metrics,tensorrt
# A plan loads only in the TensorRT that built it. This is the one in Triton 26.08.
ARG TENSORRT_VERSION=11.2.1.2

WORKDIR /app
COPY pyproject.toml constraints.txt README.md ./
COPY --chown=fleet pipeline pipeline
RUN echo "tensorrt==${TENSORRT_VERSION}" > tensorrt.txt \
    && pip install --no-cache-dir --constraint constraints.txt --constraint tensorrt.txt ".[${EXTRAS}]"

# Last, so that a change to the zoo installs nothing again.
COPY --chown=fleet jobs jobs
COPY --chown=fleet configs configs

# The CUDA libraries come as wheels; the container runtime mounts the host's driver, 580 or later.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    RAY_USAGE_STATS_ENABLED=0 \
    HF_HUB_DISABLE_TELEMETRY=1 \
    PYTHONUNBUFFERED=1
# `ray up` mounts the token under the HOME that the image declares, or else under /root.
ENV HOME=/home/fleet
# The number of EC2's `ubuntu`, who owns the token and the key that `ray up` brings.
USER 1000
CMD ["convert-fleet", "--help"]
