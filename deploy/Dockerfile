# One image for every service. Build it from the repository's root: docker build -f deploy/Dockerfile .
ARG PYTHON_IMAGE=python:3.11.16-slim-bookworm
FROM ${PYTHON_IMAGE}

ENV PYTHONUNBUFFERED=1 \
    PIP_NO_CACHE_DIR=1 \
    PIP_DISABLE_PIP_VERSION_CHECK=1 \
    PIP_ROOT_USER_ACTION=ignore \
    POLYBUS_HTTP__HOST=0.0.0.0 \
    POLYBUS_HTTP__PORT=9100 \
    POLYBUS_DATA_DIR=/data \
    POLYBUS_RECORDER__DIRECTORY=/recordings
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s CMD ["python", "-I", "-S", "/opt/healthcheck.py"]
ENTRYPOINT ["polybus"]

# Optional dependencies, separated by commas. `parquet` is left out for its size.
ARG EXTRAS=nkeys
COPY pyproject.toml constraints.txt /source/
# Installing the package while it is still empty leaves its dependencies in a layer that outlasts changes to the code.
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /data polybus \
    && install --directory --owner polybus --group polybus /data /recordings \
    && mkdir -p /source/libs/polybus /source/services/polybus && touch /source/README.md /source/LICENSE \
    && python -m pip install --constraint /source/constraints.txt "/source[${EXTRAS}]"

COPY . /source
# The imports leave bytecode for the standard library, which a read-only container would compile at every start.
RUN python -m pip install --no-deps --force-reinstall /source \
    && install --mode 644 /source/deploy/healthcheck.py /opt \
    && python -c "import polybus.cli.main, polybus.runtime.service, redis.asyncio"
USER 10001:10001
