# The same binary as in the project's image, beside a shell that hands the tokens over.
FROM rust:1-bookworm AS build
WORKDIR /source
COPY . .
RUN target="$(rustc -vV | sed -n 's/^host: //p')" \
 && RUSTFLAGS='-C target-feature=+crt-static' cargo build --locked --release --target "$target" \
 && mkdir -p /out/empty \
 && cp "target/$target/release/outernet" /out/outernet

FROM busybox:stable
COPY --from=build /out/outernet /bin/outernet
# A new volume takes its owner from the image's folder.
COPY --from=build --chown=65532:65532 /out/empty /data
COPY --from=build --chown=65532:65532 /out/empty /tokens
COPY --from=build --chown=65532:65532 /out/empty /tmp
USER 65532:65532
ENV OUTERNET_HOME=/data
