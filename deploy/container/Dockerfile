# From the top of the repository:
#   docker build -f deploy/container/Dockerfile -t slabserve:cpu .
#   docker build -f deploy/container/Dockerfile -t slabserve:cuda --build-arg CUDA=1 .

FROM rust:1.95-bookworm AS build
RUN apt-get update && apt-get install -y --no-install-recommends patchelf python3-pip
WORKDIR /src
COPY . .
ARG CUDA=0
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/root/.local/share/slabserve,sharing=locked \
    --mount=type=cache,target=/src/target,sharing=locked \
    if [ "$CUDA" = 1 ]; then set -- --cuda; fi \
    && folder=$(deploy/package "$@" --out /out folder) \
    && mv "$folder" /out/slabserve

# CUDA needs no base of its own: its libraries are in the package, and the host lends the driver.
FROM debian:bookworm-slim
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates curl ffmpeg \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --create-home --home-dir /cache slabserve
COPY --from=build /out/slabserve /usr/local
ENV HF_HOME=/cache NVIDIA_DRIVER_CAPABILITIES=compute,utility
# Some hosts, such as GKE's, mount the driver here and leave it to the image to find it.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib
# Change this with --port or --tls-cert.
ENV SLABSERVE_HEALTH_URL=http://127.0.0.1:8080/health
USER 10001:10001
VOLUME /cache
EXPOSE 8080 50051
# A certificate does not name loopback, and a proxy cannot reach it.
HEALTHCHECK --interval=10s --start-period=30m \
    CMD curl --fail --silent --insecure --noproxy '*' "$SLABSERVE_HEALTH_URL"
# It listens on every address, so it starts only with SLABSERVE_API_KEY, --tenants or --no-auth.
ENTRYPOINT ["slabserve", "serve", "--host", "0.0.0.0"]
