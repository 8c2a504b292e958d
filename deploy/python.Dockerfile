# The image with Python, which jobs need to fetch from the Hub, to calibrate and to evaluate.
# ./bazelw run //tools:wheel && docker build --file deploy/python.Dockerfile --tag quantd:0.3.0-python dist
ARG IMAGE=quantd:0.3.0
FROM ${IMAGE}

USER root
COPY quantd-*.whl /tmp/
RUN apt-get update && apt-get install --yes --no-install-recommends python3-venv ca-certificates \
    && python3 -m venv /opt/python \
    && /opt/python/bin/pip install --no-cache-dir "$(echo /tmp/quantd-*.whl)[calibrate]" \
    && rm -r /tmp/quantd-*.whl /var/lib/apt/lists/*
ENV PATH=/opt/python/bin:$PATH
USER 65532:65532
