# The image of the Helm chart. Its context is dist/image, which "make package" fills.
FROM scratch
LABEL org.opencontainers.image.licenses=Apache-2.0
ARG TARGETARCH
COPY ${TARGETARCH}/ /
ENTRYPOINT ["/gpuguard-installer"]
