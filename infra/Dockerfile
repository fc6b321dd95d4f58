# One image for Dagster's services and Ray's nodes, with or without a GPU. From the repository's root:
#   docker build --file infra/Dockerfile --tag splatlabel:0.4.0 .

# The toolkit must have the major CUDA version that PyTorch's wheels were built for. Only the build needs it.
FROM nvidia/cuda:13.0.1-devel-ubuntu24.04 AS toolkit

FROM python:3.14-bookworm AS build
COPY --from=toolkit /usr/local/cuda-13.0 /usr/local/cuda
ENV PATH=/opt/venv/bin:/usr/local/cuda/bin:$PATH CUDA_HOME=/usr/local/cuda
COPY infra/constraints.txt /source/constraints.txt
RUN python -m venv /opt/venv \
    && pip install --no-cache-dir --constraint /source/constraints.txt torch torchvision numpy ninja setuptools

# gsplat's published wheel compiles itself on first use, in every new container, so it is built from source here.
# Its setup.py asks nvcc for C++17, which PyTorch's headers refuse; the flag that comes last counts.
ARG TORCH_CUDA_ARCH_LIST="7.5;8.0;8.6;8.9;9.0;10.0;12.0+PTX"
ARG MAX_JOBS=4
RUN NVCC_APPEND_FLAGS=-std=c++20 pip install --no-cache-dir --constraint /source/constraints.txt \
    --no-build-isolation --no-deps --no-binary gsplat gsplat

COPY . /source
RUN pip install --no-cache-dir --constraint /source/constraints.txt "/source[deploy,gpu]" \
    && pip install --no-cache-dir --no-deps --group /source/pyproject.toml:devkit

FROM python:3.14-slim-bookworm
# Triton, under some of PyTorch's operators, calls a C compiler.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 splatlabel \
    && install --directory --owner splatlabel /opt/dagster/dagster_home
COPY --from=build /opt/venv /opt/venv
USER 1000
WORKDIR /home/splatlabel
ENV PATH=/opt/venv/bin:$PATH \
    HOME=/home/splatlabel \
    NUMBA_CACHE_DIR=/home/splatlabel/.cache/numba \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    DAGSTER_DISABLE_TELEMETRY=1 \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9
# Without the first file, Ray asks the metadata addresses of three clouds where it runs. The import fails the build
# unless the compiled kernels load. The detector is kept in the image, so that no worker downloads it.
RUN echo '{}' >ray_bootstrap_config.yaml \
    && python -c 'import torch, gsplat.csrc' \
    && splatlabel prefetch
CMD ["splatlabel", "--help"]
