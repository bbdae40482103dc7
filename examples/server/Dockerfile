# From the repository's top:  docker build -f examples/server/Dockerfile -t nodeferry:0.1.0 .
# No test builds this image: the tests run the same binary in a BusyBox one.

FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo install --locked --path host/cli --root /usr/local

FROM debian:bookworm-slim
# ssh serves the `ssh` and `ec2` providers, and will not run for a user who has no account.
RUN apt-get update \
 && apt-get install -y --no-install-recommends ca-certificates openssh-client \
 && rm -rf /var/lib/apt/lists/* \
 && useradd --uid 10001 --user-group --create-home --home-dir /var/lib/nodeferry nodeferry
COPY --from=build /usr/local/bin/nodeferry /usr/local/bin/nodeferry
USER 10001:10001
EXPOSE 8470
ENTRYPOINT ["nodeferry"]
