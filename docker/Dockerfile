# From the root of the clone: docker build -f docker/Dockerfile --target cpu -t aiodag-serve:cpu .
# The other target is cuda. See docs/reference/containers.md.

FROM python:3.11-slim-bookworm AS base


FROM base AS tools
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /src
COPY pyproject.toml constraints.txt ./
# The dependencies get a layer of their own, which a change to the code leaves in the cache.
RUN python -m venv /opt/venv \
 && python -c "import tomllib; p = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
print(*p['dependencies'], *p['optional-dependencies']['hf'], sep='\n')" > requirements.txt


FROM tools AS cpu-dependencies
ARG TORCH_CPU_INDEX=""
# hadolint ignore=DL3013
RUN if [ -n "$TORCH_CPU_INDEX" ]; then \
      /opt/venv/bin/pip install --no-deps --index-url "$TORCH_CPU_INDEX" -c constraints.txt torch; \
    else \
      echo "TORCH_CPU_INDEX is not set, so torch may bring several GB of CUDA libraries" >&2; \
    fi \
 && /opt/venv/bin/pip install -c constraints.txt -r requirements.txt


# torch's default wheel brings CUDA and NCCL with it, and the container runtime brings the driver.
FROM tools AS cuda-dependencies
RUN /opt/venv/bin/pip install -c constraints.txt -r requirements.txt


FROM tools AS package
# hadolint ignore=DL3008
RUN apt-get update \
 && apt-get install -y --no-install-recommends gcc libc6-dev \
 && rm -rf /var/lib/apt/lists/*
COPY README.md hatch_build.py ./
COPY aiodag aiodag
COPY server server
COPY loadtest/aiodag_loadtest loadtest/aiodag_loadtest
# An install that cannot compile still succeeds. An image must not.
RUN /opt/venv/bin/pip install --no-deps --root /staged . \
 && ls /staged/opt/venv/lib/*/site-packages/aiodag/_native/manifest.*


FROM base AS runtime
# The links are for KubeRay's login shell, which resets PATH.
# Unless the home folder has a cluster file, Ray asks cloud metadata addresses where it runs.
# hadolint ignore=DL3008
RUN apt-get update \
 && apt-get install -y --no-install-recommends tini \
 && rm -rf /var/lib/apt/lists/* \
 && groupadd --gid 10001 aiodag \
 && useradd --no-log-init --create-home --uid 10001 --gid 10001 aiodag \
 && install -d -o aiodag -g aiodag /models \
 && ln -s /opt/venv/bin/ray /opt/venv/bin/aiodag /usr/local/bin/ \
 && echo '{}' > /home/aiodag/ray_bootstrap_config.yaml
ENV PATH=/opt/venv/bin:$PATH \
    PYTHONUNBUFFERED=1 \
    AIODAG_HOST=0.0.0.0 \
    HF_HOME=/models \
    HF_HUB_DISABLE_TELEMETRY=1 \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=file:///dev/null
COPY --chmod=755 docker/bin/ /usr/local/bin/
WORKDIR /app
VOLUME /models
EXPOSE 8000
# The start period covers a model's download. It ends at the first success.
HEALTHCHECK --interval=10s --timeout=5s --start-period=15m --retries=3 CMD ["aiodag-ready"]
# With no -g, only the server gets SIGTERM, so its actors outlive the drain.
ENTRYPOINT ["tini", "--"]
CMD ["aiodag", "serve"]


FROM runtime AS cuda
# Triton, which torch uses for some GPU kernels, compiles C at run time.
# hadolint ignore=DL3008
RUN apt-get update \
 && apt-get install -y --no-install-recommends gcc libc6-dev \
 && rm -rf /var/lib/apt/lists/*
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
COPY --from=cuda-dependencies /opt/venv /opt/venv
COPY --from=package /staged/opt/venv /opt/venv
COPY examples /app
USER 10001:10001


FROM runtime AS cpu
COPY --from=cpu-dependencies /opt/venv /opt/venv
COPY --from=package /staged/opt/venv /opt/venv
COPY examples /app
USER 10001:10001
