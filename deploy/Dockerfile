# Build from the top of the repository: docker build -f deploy/Dockerfile -t ringway .
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY Cargo.toml Cargo.lock README.md ./
COPY console console
COPY migrations migrations
COPY src src
COPY benches benches
COPY examples examples
COPY tests tests
RUN cargo install --locked --path . --root /built

FROM debian:bookworm-slim
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /built/bin/ringway /usr/local/bin/
RUN useradd --uid 10001 --create-home --home-dir /var/lib/ringway ringway
USER 10001
WORKDIR /var/lib/ringway
ENTRYPOINT ["ringway"]
