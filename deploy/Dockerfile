# ./bazelw run //tools:package && docker build --file deploy/Dockerfile --tag quantd:0.3.0 dist
# The package needs only glibc. NVIDIA's container runtime brings the driver.
ARG BASE=debian:12-slim
FROM scratch AS empty
WORKDIR /empty

FROM ${BASE}

ARG VERSION=0.3.0
ADD quantd-${VERSION}-linux-x86_64.tar.gz /opt/
COPY --from=empty --chown=65532:65532 /empty /var/lib/quantd
# Jobs, their temporary files, and what they fetch from the Hub.
VOLUME /var/lib/quantd

ENV PATH=/opt/quantd/bin:/usr/local/bin:/usr/bin:/bin \
    SSL_CERT_FILE=/opt/quantd/share/cacert.pem \
    HF_HOME=/var/lib/quantd/huggingface \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 65532:65532

# gRPC, metrics and health.
EXPOSE 7470 7471 7472
CMD ["quantd", "--listen=0.0.0.0:7470", "--state-dir=/var/lib/quantd", \
     "--metrics-listen=0.0.0.0:7471", "--health-listen=0.0.0.0:7472", \
     "--tls-cert=/etc/quantd/tls/tls.crt", "--tls-key=/etc/quantd/tls/tls.key", \
     "--tls-client-ca=/etc/quantd/tls/ca.crt"]
