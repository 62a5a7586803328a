# From the repository's root: docker build -f deploy/kubernetes/Dockerfile -t gpuyard .
FROM python:3.12-slim

COPY pyproject.toml README.md LICENSE /src/
COPY src /src/src
RUN pip install --no-cache-dir '/src[kube]' && rm -r /src

# For --stop-services: the host's systemctl, reached through the host's process 1.
RUN printf '#!/bin/sh\nexec nsenter --target 1 --mount -- systemctl "$@"\n' \
      > /usr/local/bin/systemctl && chmod 755 /usr/local/bin/systemctl

# NVIDIA's container runtime adds libnvidia-ml and nvidia-smi.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=utility

ENTRYPOINT ["gpuyard"]
CMD ["kube", "agent"]
