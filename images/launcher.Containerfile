# The image of the step that waits for a job. It has no torch. Build it with `make image-launcher`.
ARG BASE=docker.io/library/python:3.11.13-slim-bookworm

FROM ${BASE} AS wheel
COPY . /source
RUN python3 -m pip wheel --no-cache-dir --no-deps --wheel-dir /wheel /source

FROM ${BASE}
COPY images/constraints.txt /opt/install/
COPY --from=wheel /wheel /opt/install/
RUN python3 -m pip install --no-cache-dir --constraint /opt/install/constraints.txt /opt/install/*.whl

# Any uid may run it, as on OpenShift, so all that is written goes under /tmp.
ENV HOME=/tmp USER=kfp-trainjob XDG_CACHE_HOME=/tmp/.cache PYTHONUNBUFFERED=1
# A uid alone would get group 0, which cannot write to a claim that a job's pods have mounted.
USER 1000:1000
WORKDIR /tmp
ENTRYPOINT ["kfp-trainjob"]
CMD ["--help"]
