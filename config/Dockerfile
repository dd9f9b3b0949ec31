# From the top of the tree: docker build -f config/Dockerfile -t slacktide .
FROM rust:1.100-bookworm AS build
WORKDIR /source
COPY Cargo.toml Cargo.lock ./
COPY src src
COPY benches benches
RUN cargo build --release --locked

FROM debian:bookworm-slim
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/* \
    && install -d -o 10001 -m 700 /var/lib/slacktide
COPY --from=build /source/target/release/slacktide /usr/local/bin/
USER 10001
ENV SLACKTIDE_STATE_DIR=/var/lib/slacktide
VOLUME /var/lib/slacktide
ENTRYPOINT ["slacktide"]
CMD ["serve"]
