# Two targets, `router` and `worker`. From the repository's root: `make images`.
# Debian with Python. Ray needs the same patch version of Python in every pod.
ARG BASE_IMAGE=docker.io/library/python:3.11.14-slim-bookworm
# The worker's variant: `cuda` or `cpu`.
ARG DEVICE=cuda

FROM ${BASE_IMAGE} AS base
ENV PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore PYTHONUNBUFFERED=1
# Ray's driver and its libraries look up the user, so it needs a name.
RUN useradd --uid 10001 --user-group --home-dir /tmp --no-create-home splitserve
WORKDIR /build

# A stage of its own, so that only a change of the requirements installs them again.
FROM base AS requirements
COPY pyproject.toml constraints.txt deploy/requirements.py ./
RUN python requirements.py /requirements

FROM base AS package
COPY --from=requirements /requirements ./
RUN pip install -c constraints.txt -r build.txt
COPY . source
RUN pip install --no-deps --no-build-isolation --no-warn-script-location --root /package ./source

FROM base AS common
COPY --from=requirements /requirements ./
RUN pip install -c constraints.txt -r router.txt

# Routers, the controller, Ray's head and the download job. It has no torch.
FROM common AS router
COPY --from=package /package /
USER 10001:10001
WORKDIR /tmp
CMD ["splitserve", "router"]

FROM common AS worker
ARG DEVICE
# Where the CPU variant finds torch. If empty, pip looks where it is configured to.
ARG TORCH_CPU_INDEX=https://download.pytorch.org/whl/cpu
# Triton compiles its launchers with gcc. The copy of prlimit lifts the limit on locked memory.
RUN case "$DEVICE" in \
        cuda) compiler="gcc libc6-dev" ;; \
        cpu) compiler= ;; \
        *) echo "DEVICE is '$DEVICE'; it must be cuda or cpu" >&2; exit 2 ;; \
    esac \
    && apt-get update && apt-get install -y --no-install-recommends libcap2-bin $compiler \
    && rm -r /var/lib/apt/lists \
    && cp /usr/bin/prlimit /usr/local/bin/splitserve-prlimit \
    && setcap cap_sys_resource=ep /usr/local/bin/splitserve-prlimit
# PyPI's torch brings CUDA, and NIXL brings UCX and rdma-core. The machine brings the driver.
RUN if [ "$DEVICE" = cpu ]; then \
        pip install -c constraints.txt --no-deps ${TORCH_CPU_INDEX:+--index-url "$TORCH_CPU_INDEX"} torch; \
    fi \
    && pip install -c constraints.txt -r "worker-$DEVICE.txt"
COPY --from=package /package /
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 10001:10001
WORKDIR /tmp
CMD ["splitserve", "worker"]
